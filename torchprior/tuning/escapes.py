"""Closes the ways by which a network escapes a sparse prior: it shrinks those weights, and lets later layers grow.

The strengths follow that growth at each update. Between updates nothing charges for it, and a deep network then
learns the noise by heart through useless inputs. A decay on the later layers is the charge that is missing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchprior.curvature import scaling
from torchprior.curvature.inspection import signs_like
from torchprior.curvature.objective import Objective
from torchprior.kernels.batch import widened
from torchprior.tuning.candidates import Candidates
from torchprior.tuning.pulls import ROWS

LEAST_POWER = 0.05  # Biases, and weights before a normalisation, have less.
LEAST_ROOM = 0.25  # Even one hidden layer can learn by heart, in a long run on full batches.


class Escapes(NamedTuple):
    powers: dict[Tensor, float]  # The pull on the candidates grows as this power of each such parameter's size.
    room: float  # for learning by heart, from 0 to 1: the other weights' share of them and the observations
    is_network: bool  # The pull depends on some weights, if only on the candidates themselves.

    def decays(self, objective: Objective, penalty: float) -> dict[Tensor, float]:
        """Return the L2 strengths that push on each parameter as hard as its growth would raise ``penalty``."""
        each = [power * penalty / float(widened(p.detach()).square().sum()) for p, power in self.powers.items()]
        strengths = objective.mean(self.room * torch.tensor(each, dtype=torch.float64, device="cpu")).tolist()
        return {param: strength for param, strength in zip(self.powers, strengths, strict=True) if strength > 0}


def find(objective: Objective, candidates: Candidates) -> Escapes:
    """One batch shows them. A linear model has none."""
    weights = [term.param for term in candidates.terms]
    others = list(dict.fromkeys([*weights, *objective.params]))[len(weights) :]
    with scaling.batch_statistics(objective):
        output = objective.forward(next(objective.batches(ROWS)))[0]
    pulls = torch.autograd.grad(output, weights, signs_like(output), create_graph=True, materialize_grads=True)
    size = torch.stack([widened(pull).square().sum().to(output.device) for pull in pulls]).sum().log() / 2
    slopes = torch.zeros(len(others), device="cpu")
    if others and size.requires_grad:
        pairs = zip(torch.autograd.grad(size, others, materialize_grads=True), others, strict=True)
        slopes = torch.stack(
            [(widened(slope.to_dense()) * param.detach()).sum().cpu().float() for slope, param in pairs]
        )
    slopes = objective.mean(slopes.nan_to_num(0, 0, 0).clamp(0, 1))
    powers = {param: power for param, power in zip(others, slopes.tolist(), strict=True) if power > LEAST_POWER}
    count = sum(param.numel() for param in others)
    return Escapes(
        powers, max(count / (count + objective.observations), LEAST_ROOM) if powers else 0.0, size.requires_grad
    )
