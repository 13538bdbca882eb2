"""What becomes zero together under a sparse prior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Groups:
    """Each element is a group of its own."""

    def shape(self, of: Sequence[int]) -> list[int]:
        """Return the shape that holds one value per group, and broadcasts to weights of the shape ``of``."""
        return list(of)

    def size(self, of: Sequence[int]) -> int:
        """Return the number of elements in a group."""
        return math.prod(of) // max(math.prod(self.shape(of)), 1)

    def norms(self, w: Tensor) -> Tensor:
        """Return each group's norm, in :meth:`shape`. Its gradient is 0 at 0."""
        return w.abs()


ELEMENTS = Groups()


@dataclass(frozen=True)
class Slices(Groups):
    """There is one group for each index along ``dim``."""

    dim: int

    def shape(self, of: Sequence[int]) -> list[int]:
        return [size if axis == self.dim % len(of) else 1 for axis, size in enumerate(of)]

    def norms(self, w: Tensor) -> Tensor:
        squares = w.square().sum_to_size(self.shape(w.shape))
        # The root has an infinite slope at 0, and where() alone would turn that into NaN.
        return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())
