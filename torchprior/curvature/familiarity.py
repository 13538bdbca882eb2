"""Whether a classifier is surer of its training rows than of new ones, which are made by mixing pairs of them.

One that has found a rule, such as a parity, is as sure of a mixture. One that has memorised is not. Mixed images or
sentences are strange to any model, so only a "no" proves anything.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torchprior.curvature.batches import take
from torchprior.curvature.likelihood import SHAPE_ERRORS
from torchprior.curvature.objective import Objective
from torchprior.kernels.batch import widened

ROWS, ENOUGH = 256, 200  # Up to so many rows are mixed at a time, until a rank has so many margins.
LEAST_SURE = 0.05  # of the training rows. Their margin is the bar.
BY_CHANCE = 0.12  # No more of the mixtures than this fall below it by chance: three standard errors, on 200 rows.


@torch.no_grad()
def knows_its_rows(objective: Objective) -> bool:
    """The rows must be independent of each other."""
    own, mixed = [], []
    with suppress(AssertionError, *SHAPE_ERRORS):  # A model may refuse a mixture, such as a sentence with no end.
        for batch in objective.batches(ROWS):
            mixed.append(_margins(objective, _mixed(batch)))
            own.append(_margins(objective, batch))
            if sum(map(len, own)) >= ENOUGH:
                break
    below = torch.cat(mixed) < torch.cat(own).quantile(LEAST_SURE) if own else torch.zeros(0)
    count, total = objective.totals(float(below.sum()), len(below))
    return count > BY_CHANCE * total


def _mixed(batch: Any) -> Any:
    """Return rows that have each value from one of two rows, at random."""
    others = take(batch, torch.randperm(len(pytree.tree_leaves(batch)[0]), device="cpu"))

    def either(own: Tensor, other: Tensor) -> Tensor:
        return own.where((torch.rand(own.shape, device="cpu") < 0.5).to(own.device), other)

    return pytree.tree_map(either, batch, others)


def _margins(objective: Objective, batch: Any) -> Tensor:
    """Return by how much each chosen class leads."""
    logits = widened(objective.forward(batch)[0])
    if not objective.likelihood.is_softmax:
        return logits.abs().flatten()
    first, second = logits.topk(2, objective.likelihood.mixed[0]).values.unbind(objective.likelihood.mixed[0])
    return (first - second).flatten()
