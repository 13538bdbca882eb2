"""What becomes zero together under a sparse prior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchprior.kernels.labelled import added_by_label


@dataclass(frozen=True)
class Groups:
    """Each element is a group of its own."""

    def shape(self, of: Sequence[int]) -> list[int]:
        """Return the shape that holds one value per group, and broadcasts to weights of the shape ``of``."""
        return list(of)

    def size(self, of: Sequence[int]) -> int:
        """Return the number of elements in a group."""
        return math.prod(of) // max(math.prod(self.shape(of)), 1)

    def has_several(self, of: Sequence[int]) -> bool:
        """Say whether a group may hold several elements."""
        return self.size(of) > 1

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
        return root(w.square().sum_to_size(self.shape(w.shape)))


@dataclass(frozen=True, eq=False)
class Labelled(Slices):
    """Slices with equal ``labels`` make one group, with those in other tensors too. The methods see single slices."""

    labels: Tensor  # from 0 up, or -1 for none: in shape(), once fitted to a parameter
    count: int  # of the labels in all tensors

    def has_several(self, of: Sequence[int]) -> bool:
        return all(of)

    @cached_property
    def used(self) -> frozenset[int]:
        return frozenset(self.labels.flatten().tolist()) - {-1}


def by_label(groups: Sequence[Labelled], values: Sequence[Tensor]) -> Tensor:
    """Given values that broadcast to each tensor's labels, return each label's sum, on the first one's device."""
    device = values[0].device
    flat = [each.expand(own.labels.shape).flatten().to(device) for own, each in zip(groups, values, strict=True)]
    labels = torch.cat([own.labels.flatten().to(device) for own in groups])
    return added_by_label(torch.cat(flat), labels, groups[0].count)[:-1]


def root(squares: Tensor) -> Tensor:
    # The root has an infinite slope at 0, and where() alone would turn that into NaN.
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())
