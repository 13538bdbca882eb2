"""Chooses at once among the candidates of a small linear model, which needs no training to try a set."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchprior.curvature import scaling
from torchprior.curvature.inspection import signs_like
from torchprior.curvature.linear import LinearModel
from torchprior.curvature.objective import Objective
from torchprior.curvature.products import Jacobian
from torchprior.kernels.batch import widened
from torchprior.tuning import doubts, subsets
from torchprior.tuning.candidates import Candidates, Verdict

LARGEST_JACOBIAN = 1 << 23  # numbers, which take 64 MB
REACH, LEAST_REACH = 3, 1e-3  # Linearity is also tried this many times each weight's size, so that signs change.


class Solution(NamedTuple):
    verdict: Verdict
    moves: dict[Tensor, tuple[Tensor, Tensor]]  # for each parameter, its distance from zero now and in the best fit
    dispersion: float
    fits_noise: bool

    @torch.no_grad()
    def move_there(self) -> None:
        for param, (now, best) in self.moves.items():
            param.sub_(now).add_(best.to(now.dtype).to(now.device).view(now.shape))


def solve(objective: Objective, candidates: Candidates) -> Solution | None:
    """Return nothing unless the model is linear in all that is trained, and small enough to hold."""
    distances: dict[Tensor, Tensor] = {term.param: term.distance().clone() for term in candidates.terms}
    others = {param: widened(param.detach()).clone() for param in objective.params if param not in distances}
    numbers = torch.arange(len(candidates.sizes), device=candidates.sizes.device).masked_fill(candidates.exempt, -1)
    if not _suits(objective, distances | others):
        return None
    pairs = zip(candidates.spread(numbers, -1), distances, strict=True)
    groups = torch.cat([own.expand(param.shape).flatten().cpu() for own, param in pairs])
    groups = torch.cat([groups, groups.new_full([sum(map(Tensor.numel, others))], -1)])
    if (groups < 0).sum() + 1 >= subsets.FULLEST * objective.observations:
        return None  # Only a prior can keep so many free weights from fitting the noise.
    distances |= others
    with scaling.moved(distances, -1):
        model = LinearModel(objective, list(distances))
    verdict, at, is_full = subsets.Search(model, groups, len(numbers), candidates.limits).run()
    best = at.weights.split([param.numel() for param in distances])
    degrees = int(at.weights.count_nonzero())
    return Solution(
        verdict._replace(kept=verdict.kept | candidates.exempt.cpu()),
        dict(zip(distances, zip(distances.values(), best, strict=True), strict=True)),
        at.dispersion / (1 - degrees / objective.observations),
        is_full or at.measured < doubts.EXACT_FIT * at.dispersion,
    )


def _suits(objective: Objective, distances: dict[Tensor, Tensor]) -> bool:
    batch = next(objective.batches(objective.batch_size))
    with torch.no_grad():
        output = objective.forward(batch)[0]
    outputs, diverged = objective.totals(objective.rows * output[0].numel(), not output.isfinite().all())
    if diverged or outputs * sum(param.numel() for param in distances) > LARGEST_JACOBIAN:
        return False
    # The outputs alone would not do: a large bias or a linear shortcut could hide all that bends.
    elsewhere = {param: signs_like(d) * (REACH * d.abs() + LEAST_REACH) for param, d in distances.items()}
    cotangent, gradients = signs_like(widened(output))[None], []
    for directions, step in (distances, -1), (distances, 0), (elsewhere, 1):
        with scaling.moved(directions, step):
            gradients.append(Jacobian(objective.forward(batch)[0], list(distances)).each_transposed(cotangent))
    pairs = (pair for others in gradients[1:] for pair in zip(others, gradients[0], strict=True))
    return not objective.totals(any(not (a - b).norm() <= scaling.STRAIGHT * b.norm() for a, b in pairs))[0]
