"""Groups made of several slices: a back end reduces each slice, the sums are added up by label, and it applies them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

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

    def slopes(self, weights: Sequence[Tensor], multiplier: float, scale: Tensor, sums: Tensor) -> list[Tensor]:
        """Return what ``Batch.gradients`` does, from such ``sums``."""


def added_by_label(values: Tensor, labels: Tensor, count: int) -> Tensor:
    """Add up the rows of ``values`` with each of ``count`` labels. One more row, the last, is for the label -1."""
    return _added(values.new_zeros(count + 1, *values.shape[1:]), labels % (count + 1), values)


def _added(start: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    # Each of these adds in a fixed order only on its own device, and the ranks of DDP must round alike.
    return start.index_add(0, rows, values) if values.is_cpu else start.index_put((rows,), values, accumulate=True)


class LabelledBatch(Batch):
    """``batches`` cover the tensors, each with its rows. The vectors here have an entry per slice, in their order."""

    def __init__(
        self, weights: Sequence[Tensor], items: Sequence[Operands], batches: list[tuple[Sliced, list[int]]]
    ) -> None:
        super().__init__(weights, items)
        self._batches = batches
        self.addressed = [tensor for batch, _ in batches for tensor in batch.addressed]
        ordered: list = [items[row] for _, rows in batches for row in rows]
        labels, l1 = (torch.cat([getattr(item, name).flatten() for item in ordered]) for name in ("labels", "l1"))
        count = int(labels.max()) + 1
        self._groups, self._no_sums = labels % (count + 1), l1.new_zeros(count + 1, 3)
        self._l1_shares = l1 / added_by_label(torch.ones_like(l1), labels, count)[labels]  # They add up to the group's.

    def _sums(self, op: Op, call: Call) -> list[Tensor]:
        """Return for each batch the sums of its slices' groups."""
        own = [batch.reduce(op, call.narrowed_to(rows)) for batch, rows in self._batches]
        joint = _added(self._no_sums, self._groups, _joined(own)).index_select(0, self._groups)
        return list(joint.split([len(sums) for sums in own])) if len(own) > 1 else [joint]

    def value(self, weights: Sequence[Tensor], multiplier: float, early: "Early | None") -> Tensor:
        sums = self._sums(Op.VALUE, Call(weights, multiplier))
        if early is not None:
            early[self] = 1.0, sums
        return _joined(sums).select(1, 0).sqrt().dot(self._l1_shares).mul_(multiplier)

    def gradients(self, weights: Sequence[Tensor], multiplier: float, scale: Tensor, early: Early) -> list[Tensor]:
        sums = early.pop(self)[1] if self in early else self._sums(Op.VALUE, Call(weights, multiplier))
        found: dict[int, Tensor] = {}
        for (batch, rows), own in zip(self._batches, sums, strict=True):
            found |= zip(rows, batch.slopes([weights[row] for row in rows], multiplier, scale, own), strict=True)
        return [found[row] for row in range(len(weights))]

    def run(self, op: Op, call: Call) -> float:
        for (batch, rows), sums in zip(self._batches, self._sums(op, call), strict=True):
            batch.apply(op, call.narrowed_to(rows), sums)
        return 0.0


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
