"""Makes the zeros rule forget a divergence that has been rolled back, as after a search for the learning rate.

The weights are restored then, but the rule's state is not. Nothing here waits for a device.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchprior.core.term import Term
from torchprior.model import sharding
from torchprior.priors.group_laplace import rows

INTERVAL = 32  # steps between checks, each of which reads the gradients and their averages once
STALE = 4.0  # At a solution the pull is at most the strength, and on the way there about the gradient.
COLLAPSE = 10.0  # A peak this far above every present group would have all of them captured.


def restart_stale_averages(
    terms: Sequence[Term], grads: Sequence[Tensor], multiplier: float, scale: float | Tensor
) -> None:
    """Restart the average of each tensor whose pull is far more than its gradient and its strength can explain."""
    memories = [term.remembered() for term in terms]
    norms = (
        torch._foreach_norm([memory.pull for memory in memories]),
        torch._foreach_norm([*grads], dtype=memories[0].pull.dtype),
    )
    squares = torch.stack([torch.stack(each) for each in norms], 1).square()
    if any(sharding.is_sharded(term.param) for term in terms):
        squares = torch.stack(sharding.totals((term.param, row) for term, row in zip(terms, squares, strict=True)))
    pulls, gradients = squares.sqrt().unbind(1)
    strengths = torch.stack([term.strength_norm() for term in terms])
    stale = pulls > STALE * ((gradients / scale).abs() + multiplier * strengths)
    torch._foreach_mul_([memory.age for memory in memories], (~stale).to(pulls.dtype).unbind())
    for term, is_stale in zip(terms, stale, strict=True):
        if term.grouped:
            lower_peaks(term, is_stale)


def lower_peaks(term: Term, wanted: bool | Tensor = True) -> None:
    """Take the largest present group as the peak of all, where the weights are a fraction of what they were."""
    peak, dim = term.remembered().peak, term.strengths.dim
    if peak is not None and dim is not None and peak.numel():
        largest = rows(term.distance(), dim).norm(dim=1).max()
        collapsed = (peak.max() > COLLAPSE * largest) & (largest > 0) & wanted
        peak.clamp_(max=torch.where(collapsed, largest, math.inf))
