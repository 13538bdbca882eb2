"""Groups made of several slices: a back end reduces each slice, the sums are added up by label, and it applies them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from torchprior.kernels import rules
from torchprior.kernels.batch import Batch, Call, Early, Op, Operands


class Sliced(Protocol):
    """A batch of group priors, whose two passes can be run apart."""

    addressed: list[Tensor]

    def reduce(self, op: Op, call: Call) -> Tensor:
        """Return three sums for each slice: of its weights' squares, of its pull's squares, and its size.

        After a step the first is of its weights times their sides. The pull is updated and summed only before one.
        """

    def apply(self, op: Op, call: Call, sums: Tensor) -> None:
        """Finish ``op``, taking each slice's ``sums`` to be those of its group."""


def added_by_label(values: Tensor, labels: Tensor, count: int) -> Tensor:
    """Add up the rows of ``values`` with each of ``count`` labels. One more row, the last, is for the label -1."""
    sums, rows = values.new_zeros(count + 1, *values.shape[1:]), labels % (count + 1)
    # Each of these adds in a fixed order only on its own device, and the ranks of DDP must round alike.
    return sums.index_add(0, rows, values) if values.is_cpu else sums.index_put((rows,), values, accumulate=True)


class LabelledBatch(Batch):
    """``batches`` cover the tensors, each with its rows. The vectors here have an entry per slice, in their order."""

    def __init__(
        self, weights: Sequence[Tensor], items: Sequence[Operands], batches: list[tuple[Sliced, list[int]]]
    ) -> None:
        super().__init__(weights, items)
        self._batches, self._order = batches, [row for _, rows in batches for row in rows]
        self.addressed = [tensor for batch, _ in batches for tensor in batch.addressed]
        ordered: list = [items[row] for row in self._order]
        self._shapes = [item.labels.shape for item in ordered]
        self._labels = torch.cat([item.labels.flatten() for item in ordered])
        self._count = int(self._labels.max()) + 1
        self._l1 = torch.cat([item.l1.flatten() for item in ordered])
        self._l1_shares = self._l1 / self._of_groups(torch.ones_like(self._l1))  # They add up to the group's.

    def _of_groups(self, values: Tensor) -> Tensor:
        """Replace each slice's values with their sums over its group."""
        return added_by_label(values, self._labels, self._count)[self._labels]

    def _norms(self, weights: Sequence[Tensor]) -> Tensor:
        call = Call(weights, 1.0)
        squares = [batch.reduce(Op.VALUE, call.narrowed_to(rows))[:, 0] for batch, rows in self._batches]
        return self._of_groups(torch.cat(squares)).sqrt_()

    def value(self, weights: Sequence[Tensor], multiplier: float, early: "Early | None") -> Tensor:
        norms = self._norms(weights)
        if early is not None:
            early[self] = 1.0, [norms]
        return multiplier * norms.dot(self._l1_shares)

    def gradients(self, weights: Sequence[Tensor], multiplier: float, scale: Tensor, early: Early) -> list[Tensor]:
        _, [norms] = early.pop(self, None) or (1.0, [self._norms(weights)])
        factors = multiplier * scale.to(norms) * rules.group_slope(norms, self._l1)
        slopes = {
            row: (weights[row] * factor.view(shape)).to(weights[row].dtype)
            for row, shape, factor in zip(
                self._order, self._shapes, factors.split([shape.numel() for shape in self._shapes]), strict=True
            )
        }
        return [slopes[row] for row in range(len(weights))]

    def run(self, op: Op, call: Call) -> float:
        calls = [(batch, call.narrowed_to(rows)) for batch, rows in self._batches]
        own = [batch.reduce(op, each) for batch, each in calls]
        joint = self._of_groups(torch.cat(own)).split([len(sums) for sums in own])
        for (batch, each), sums in zip(calls, joint, strict=True):
            batch.apply(op, each, sums)
        return 0.0
