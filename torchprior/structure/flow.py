"""What the ops of a trace say about the positions along each tensor's dimensions: which go together, and which stay."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from torchprior.structure.tracing import Origin, Step, Value

# A dimension holds an id for each of its positions. One that cannot change holds the reason instead.
Dim: TypeAlias = np.ndarray | str

SINGLE = "a dimension of size 1"


class Axis(NamedTuple):
    """A dimension of a parameter or buffer."""

    name: str
    dim: int


class Flow:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.count = 0  # of ids
        self.stored = {name: [self.fresh(size) for size in tensor.shape] for name, tensor in tensors.items()}
        self.stored_count = self.count  # Later ids belong to tensors that the forward makes, such as zeros.
        self.dims: dict[Value, list[Dim]] = {}
        self.weights: dict[Value, str] = {}  # For a view or multiple of a parameter, that parameter's name.
        self.ties: list[tuple[np.ndarray, np.ndarray]] = []  # ids that stay or go together
        self.pins: list[tuple[np.ndarray, str]] = []  # ids that stay, and why
        self.pieces: list[tuple[np.ndarray, np.ndarray, str]] = []  # a dimension, a piece of it, and the op that cut it
        self.spares: list[np.ndarray] = []  # ids that stay, without pinning their family
        self.heads: list[np.ndarray] = []
        self.readers: dict[Axis, None] = {}  # Layers sum over these, so a slice of zeros reads nothing.
        self.makers: dict[Axis, None] = {}  # These are layers' outputs.
        self.flops: dict[Step, list[tuple[int, list[Dim]]]] = {}  # counts, each in proportion to some dimensions

    def __getitem__(self, value: Value) -> list[Dim]:
        if value.name is not None:
            return list(self.stored[value.name])
        unseen = "a constant tensor" if value.origin is Origin.CONSTANTS else "the model's input"
        return list(self.dims.get(value, [unseen] * len(value.shape)))

    def __setitem__(self, value: Value, dims: Sequence[Dim]) -> None:
        self.dims[value] = [SINGLE if size == 1 else dim for size, dim in zip(value.shape, dims, strict=True)]

    def fresh(self, size: int) -> Dim:
        return self.new_ids(size) if size > 1 else SINGLE

    def new_ids(self, size: int) -> np.ndarray:
        self.count += size
        return np.arange(self.count - size, self.count)

    def pin(self, dims: Iterable[Dim], reason: object) -> str:
        self.pins += [(dim, str(reason)) for dim in dims if not isinstance(dim, str)]
        return str(reason)

    def join(self, *dims: Dim) -> Dim:
        """Tie dimensions of one size together, position by position."""
        if reasons := [dim for dim in dims if isinstance(dim, str)]:
            return self.pin(dims, reasons[0])
        first, *others = sorted((dim for dim in dims if not isinstance(dim, str)), key=lambda ids: ids[0])
        self.ties += [(first, other) for other in others if other is not first]
        return first

    def broadcast(self, operands: Iterable[tuple[Sequence[int], Sequence[Dim]]], shape: Sequence[int]) -> list[Dim]:
        """Join the dimensions of operands, each given with its shape, as they broadcast to ``shape``."""
        columns: list[list[Dim]] = [[] for _ in shape]
        for sizes, dims in operands:
            for back in range(1, len(sizes) + 1):
                if sizes[-back] == shape[-back]:
                    columns[-back].append(dims[-back])
        return [self.join(*column) if column else self.fresh(size) for column, size in zip(columns, shape, strict=True)]

    def blocks(self, dim: Dim, count: int) -> Dim:
        """Tie the positions within each of ``count`` equal blocks, and return a dimension of the blocks."""
        if isinstance(dim, str):
            return dim
        firsts = dim[:: len(dim) // count]
        self.join(dim, repeated(firsts, len(dim) // count))
        return firsts

    def read(self, inputs: Dim, weight: Value, dim: int, step: Step) -> None:
        """Note that ``step`` sums the products of ``inputs`` with dimension ``dim`` of ``weight``."""
        self.join(inputs, self[weight][dim])
        if axis := self.axis(weight, dim):
            self.readers[axis] = None
        else:
            self.pin([inputs, self[weight][dim]], step)

    def make(self, weight: Value, dim: int) -> Dim:
        """Note that a layer's outputs lie along dimension ``dim`` of ``weight``, and return that."""
        if axis := self.axis(weight, dim):
            self.makers[axis] = None
        return self[weight][dim]

    def axis(self, weight: Value, dim: int) -> Axis | None:
        """Find the dimension of a parameter that this one is, or is a piece of."""
        name, ids = self.weight_name(weight), self[weight][dim]
        if name is not None and not isinstance(ids, str):
            for index, own in enumerate(self.stored[name]):
                if not isinstance(own, str) and own[0] <= ids.min() and ids.max() <= own[-1]:
                    return Axis(name, index)
        return None

    def weight_name(self, value: Value) -> str | None:
        return value.name or self.weights.get(value)

    def pass_weight(self, source: Value, step: Step) -> None:
        """Note that the outputs of ``step`` are zero wherever ``source`` is."""
        if name := self.weight_name(source):
            self.weights |= dict.fromkeys(step.outputs, name)

    def spend(self, step: Step, flops: int, dims: Iterable[Dim]) -> None:
        self.flops.setdefault(step, []).append((flops, list(dims)))

    def channels(self) -> np.ndarray:
        """Return, for each id, the smallest id that is tied to it."""
        roots = np.arange(self.count)
        left, right = (np.concatenate([roots[:0], *(tie[side] for tie in self.ties)]) for side in (0, 1))
        while (apart := roots[left] != roots[right]).any():
            left, right = roots[left[apart]], roots[right[apart]]
            np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
            while (roots[roots] != roots).any():
                roots = roots[roots]
        return roots


def repeated(dim: Dim, times: int) -> Dim:
    return dim if isinstance(dim, str) else dim.repeat(times)


def tiled(dim: Dim, times: int) -> Dim:
    return dim if isinstance(dim, str) else np.tile(dim, times)
