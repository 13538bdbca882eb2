"""Cuts and joins tensors into pieces of a size that suits torch's ops, and packs those into rounds."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

# Elements in a round. On a CPU it stays in the cache from one op to the next. Elsewhere it only bounds temporaries.
ROUND = {"cpu": 1 << 19, "other": 1 << 25}
# A tensor up to this size costs more in calls than in the copies that join it to others.
SMALL = {"cpu": 1 << 12, "other": 1 << 16}


def on_cpu(tensor: Tensor) -> bool:
    """All that torch ops do differently on a CPU goes through here, so that tests can run the other way too."""
    return tensor.is_cpu


class Slab(NamedTuple):
    """One tensor, or a stretch of it along ``dim``. Work on a slab is work on the tensor itself."""

    row: int
    dim: int = 0
    start: int = 0
    length: int | None = None  # None for the whole tensor

    def take(self, tensors: Sequence[Any]) -> Tensor:
        tensor = tensors[self.row]
        return tensor if self.length is None else tensor.narrow(self.dim, self.start, self.length)

    def targets(self, tensors: Sequence[Any], value: Tensor) -> tuple[list[Tensor], Sequence[Tensor]]:
        return [self.take(tensors)], [value]

    def spread(self, values: Tensor) -> Tensor:
        """Given one value for each tensor of the batch, return what broadcasts to this piece."""
        return values[self.row]


class Joined(NamedTuple):
    """Small contiguous tensors. Work is done on a flat copy of them."""

    rows: list[int]
    owners: Tensor  # the row of each element

    def take(self, tensors: Sequence[Any]) -> Tensor:
        return _flatten_dense_tensors([tensors[row] for row in self.rows])

    def targets(self, tensors: Sequence[Any], value: Tensor) -> tuple[list[Tensor], Sequence[Tensor]]:
        own = [tensors[row] for row in self.rows]
        return own, _unflatten_dense_tensors(value.to(own[0].dtype), own)

    def spread(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.owners)


def rounds(weights: Sequence[Tensor], rows: Sequence[int], dims: Sequence[int | None]) -> list[list[Slab | Joined]]:
    """Cover the tensors in ``rows``. One that has groups along a dimension is never joined, and no group is cut."""
    kind = "cpu" if on_cpu(weights[0]) else "other"
    limit, rows = ROUND[kind], [row for row in rows if weights[row].numel()]
    small = [r for r in rows if dims[r] is None and weights[r].numel() <= SMALL[kind] and weights[r].is_contiguous()]
    joined = [part for part in _packed([(row, weights[row].numel()) for row in small], limit) if len(part) > 2]
    sized: list = []
    for part in joined:
        owners = torch.cat([weights[row].new_full([weights[row].numel()], row, dtype=torch.int32) for row in part])
        sized.append((Joined(part, owners), len(owners)))
    for row in sorted(set(rows).difference(*joined)):
        sized += _slabs(row, weights[row], dims[row], limit)
    return _packed(sized, limit)


def whole_rounds(weights: Sequence[Tensor]) -> list[list[Slab]]:
    """Cover all the tensors, and neither cut nor join any."""
    return _packed(
        [(Slab(row), w.numel()) for row, w in enumerate(weights)], ROUND["cpu" if on_cpu(weights[0]) else "other"]
    )


def _slabs(row: int, w: Tensor, dim: int | None, limit: int) -> Iterator[tuple[Slab, int]]:
    if w.numel() <= limit:
        yield Slab(row), w.numel()
        return
    if dim is None:  # Cut along the dimension that lies outermost in memory.
        dim = max(range(w.ndim), key=lambda axis: w.stride(axis) * (w.shape[axis] > 1))
    each = w.numel() // w.shape[dim]
    step = max(1, limit // each)
    for start in range(0, w.shape[dim], step):
        length = min(step, w.shape[dim] - start)
        yield Slab(row, dim, start, length), length * each


def _packed(sized: Sequence[tuple[Any, int]], limit: int) -> list[list]:
    packs: list[list] = []
    room = 0
    for item, size in sized:
        if size > room or not packs:
            packs.append([])
            room = limit
        packs[-1].append(item)
        room -= size
    return packs
