"""A classifier's held-out loss from before training, which bounds the training loss that it should end with.

A trained network's features hold its labels, so an example can look easy in them though it was learned by heart.
Those of the untrained network cannot. So that one is linearised, fitted to most rows, and tried on the others.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torchprior.curvature.objective import Objective, Reading
from torchprior.curvature.products import Curvature, Graph

HELD_OUT = 1 / 3  # of the rows
TRIED_STEPS = (2, 4, 8, 16)  # of conjugate gradients. Stopping early stands in for a prior.
TRIED_FACTORS = (0, 0.5, 1, 2, 3, 5, 8)  # on the logits, which a least-squares fit leaves too small

# The factors in the bounds were chosen by held-out loss.
LEAST, STEEPNESS = 0.4, 4  # The steep power spares clean images, on which learned features do far better.
MOST = 0.9
CLEAR_GAIN = 0.85  # A loss below this share of guessing's is not down to chance.


class Baseline(NamedTuple):
    loss: float
    guess: float  # the loss on the same rows of logits that are all 0

    @property
    def least_loss(self) -> float:
        """A lower training loss is suspect: the network has memorised, or found what no linear fit can."""
        return LEAST * self.guess * (self.loss / self.guess) ** STEEPNESS

    @property
    def most_loss(self) -> float:
        """A higher training loss is a failure to fit, since the linear fit did about as well on new rows."""
        return MOST * self.loss if self.loss < CLEAR_GAIN * self.guess else math.inf


def measure(objective: Objective, reading: Reading) -> Baseline | None:
    """The rows must be independent of each other. Return None if the model has been trained on them, or is broken."""

    def from_zero(batch: Any) -> tuple[Tensor, Tensor]:
        output, target = objective.forward(batch)
        return output - output.detach(), target  # An untrained network's own logits are only noise.

    def held_out_sums(change: Tensor, graph: Graph) -> Tensor:
        """Return the summed loss under each factor, and then the number of rows."""
        rows = (graph.examples.traces == 0).nonzero().flatten()
        logits, target = (each[rows.to(each.device)] for each in (graph.jacobian.times(change), graph.target))
        if not len(rows):
            return logits.new_zeros(len(TRIED_FACTORS) + 1)
        means = torch.stack([objective.likelihood.loss(factor * logits, target) for factor in TRIED_FACTORS])
        return len(rows) * torch.cat([means, means.new_ones(1)])

    sample = [each._replace(traces=each.traces * ~_is_held_out(each.batch)) for each in reading.sample]
    curvature = Curvature(objective.params, sample, from_zero, objective.likelihood, objective.total)
    sums = torch.stack([curvature.sum(partial(held_out_sums, fit), len(TRIED_FACTORS) + 1) for fit in _fits(curvature)])
    means = sums[:, :-1] / sums[:, -1:]
    found = Baseline(float(means.min()), float(means[0, 0]))
    return found if 0 < found.loss < math.inf and reading.loss > CLEAR_GAIN * found.guess else None


def _is_held_out(batch: Any) -> Tensor:
    """Choose rows by a hash of their values, so that copies, as on other ranks, fall on the same side."""
    rows = torch.cat([leaf.detach().cpu().reshape(len(leaf), -1).double() for leaf in pytree.tree_leaves(batch)], 1)
    sums = rows.nan_to_num(0, 0, 0) @ torch.arange(1, rows.shape[1] + 1, dtype=torch.float64, device="cpu").cos()
    return torch.frexp(sums).mantissa.abs().mul(1 << 20).frac() < HELD_OUT


def _fits(curvature: Curvature) -> Iterator[Tensor]:
    """Give the change in the weights after each of the ``TRIED_STEPS``."""
    residual = -curvature.gradient()
    change, direction, square = torch.zeros_like(residual), residual, float(residual @ residual)
    for step in range(1, max(TRIED_STEPS) + 1):
        product = curvature.times(direction)
        bend = float(direction @ product)
        if square > 0 and 0 < bend < math.inf:
            change, residual = change + square / bend * direction, residual - square / bend * product
            earlier, square = square, float(residual @ residual)
            direction = residual + square / earlier * direction
        if step in TRIED_STEPS:
            yield change
