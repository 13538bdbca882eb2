"""Cuts and joins tensors into rounds: as many elements as should go through the rules together."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from torchprior.kernels import many
from torchprior.kernels.many import Many

# Elements in a round. On a CPU it stays in the cache from one op to the next. Elsewhere it only bounds temporaries.
ROUND = {"cpu": 1 << 19, "other": 1 << 25}
# A tensor up to this size costs more in calls than in the copies that join it to others.
SMALL = {"cpu": 1 << 12, "other": 1 << 16}
FEWEST = 5  # small tensors that are worth a round of their own


class Slab(NamedTuple):
    """One tensor, or a stretch of it along ``dim``."""

    row: int
    dim: int = 0
    start: int = 0
    length: int | None = None  # None for the whole tensor


class Views(Many):
    """Slabs of tensors. Work on them in place is work on the tensors, and needs no writing back."""

    __slots__ = ()

    def read(self) -> Many:
        return self

    def write(self, value: Many) -> None:
        if value is not self:
            torch._foreach_copy_(self.all, value.all)


class Copied(NamedTuple):
    """Small contiguous tensors. Work is done on a flat copy of them."""

    tensors: list[Tensor]

    def read(self) -> Many:
        return Many([_flatten_dense_tensors(self.tensors)])

    def write(self, value: Many) -> None:
        flat = value.all[0].type_as(self.tensors[0])
        torch._foreach_copy_(self.tensors, _unflatten_dense_tensors(flat, self.tensors))


class Slabs(NamedTuple):
    """A round whose pieces stay where they are."""

    slabs: list[Slab]

    def of(self, tensors: Sequence[Any]) -> Views:
        """Given something for each tensor of the batch, return this round's part."""
        return Views([tensors[row] if n is None else tensors[row].narrow(dim, at, n) for row, dim, at, n in self.slabs])

    def spread(self, values: Tensor) -> Many:
        """Given one value for each tensor of the batch, return what broadcasts to this round."""
        return Many([values[slab.row] for slab in self.slabs])


class Joined(NamedTuple):
    """A round of small tensors, with the same methods as ``Slabs``."""

    rows: list[int]
    owners: Tensor  # the row of each element

    def of(self, tensors: Sequence[Any]) -> Copied:
        return Copied([tensors[row] for row in self.rows])

    def spread(self, values: Tensor) -> Many:
        return Many([values.index_select(0, self.owners)])


Pieces: TypeAlias = Slabs | Joined


def round_size(w: Tensor) -> int:
    return ROUND["cpu" if many.on_cpu(w) else "other"]


def rounds(weights: Sequence[Tensor], rows: Sequence[int], dims: Sequence[int | None]) -> list[Pieces]:
    """Cover the tensors in ``rows``. One that has groups along a dimension is never joined, and no group is cut."""
    limit, most = round_size(weights[0]), SMALL["cpu" if many.on_cpu(weights[0]) else "other"]
    rows = [row for row in rows if weights[row].numel()]
    small = [r for r in rows if dims[r] is None and weights[r].numel() <= most and weights[r].is_contiguous()]
    joined = [part for part in _packed([(row, weights[row].numel()) for row in small], limit) if len(part) >= FEWEST]
    found: list[Pieces] = []
    for part in joined:
        owners = torch.cat([weights[row].new_full([weights[row].numel()], row, dtype=torch.int32) for row in part])
        found.append(Joined(part, owners))
    others = sorted(set(rows).difference(*joined))
    slabs = [sized for row in others for sized in _slabs(row, weights[row], dims[row], limit)]
    return found + list(map(Slabs, _packed(slabs, limit)))


def whole_rounds(weights: Sequence[Tensor]) -> list[Slabs]:
    """Cover all the tensors, and neither cut nor join any."""
    return list(map(Slabs, _packed([(Slab(row), w.numel()) for row, w in enumerate(weights)], round_size(weights[0]))))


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
