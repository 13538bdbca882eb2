"""The precision matrix of a Gaussian over a matrix of weights, as a Kronecker product plus a diagonal."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from torchprior.kernels import blocks

RESOLUTION = 1e-15  # Below this share of the largest, an eigenvalue in float64 is rounding error.


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return the matrix as which a parameter is read: its first dimension that is not 1, by all the later ones."""
    rows, *others = [size for size in shape if size != 1] or [1]
    return rows, math.prod(others)


class Precision:
    """Takes a distance ``d`` of this ``shape`` to ``left @ d @ right + ridge * d``.

    ``left`` and ``right`` are block-diagonal. Any matrix has this form: as ``left``, where ``d`` is one column.
    """

    def __init__(self, shape: tuple[int, int], left: Tensor, right: Tensor, ridge: Tensor) -> None:
        self.shape, self.left, self.right, self.ridge = shape, left, right, ridge
        self._stiff: tuple[float, Tensor, Tensor, Tensor] | None = None  # a rate, and _stiff_directions of it

    def to(self, device: torch.device, dtype: torch.dtype) -> "Precision":
        return Precision(self.shape, *(each.to(device, dtype) for each in (self.left, self.right, self.ridge)))

    def _sandwich(self, left: Tensor, x: Tensor, right: Tensor) -> Tensor:
        padded = blocks.sandwich(left, x, right)
        return padded if padded.shape == self.shape else padded[: self.shape[0], : self.shape[1]]

    def times(self, d: Tensor, factor: float | Tensor) -> Tensor:
        return self._sandwich(self.left, d, self.right).addcmul(self.ridge, d).mul_(factor)

    def diagonal(self) -> Tensor:
        rows, columns = self.shape
        return blocks.diagonal(self.left)[:rows].outer(blocks.diagonal(self.right)[:columns]) + self.ridge

    def variances(self) -> Tensor:
        """Return the diagonal of the inverse. An uneven ridge is exact on the diagonal, and its mean elsewhere."""
        (left, u), (right, v), ridge = blocks.eigen(self.left), blocks.eigen(self.right), self.ridge.cpu().double()
        values = left.flatten().outer(right.flatten()) + ridge.mean()
        values = values.clamp(min=max(RESOLUTION * self.largest, torch.finfo(torch.float32).tiny))
        even = self._sandwich(u.square(), 1 / values, v.square().mT)
        return 1 / ((1 / even - ridge.mean()).clamp(min=0) + ridge)

    @cached_property
    def log_determinant(self) -> float:
        """It is known only where the ridge is even."""
        sides = zip((self.left, self.right), self.shape, strict=True)
        left, right = (blocks.eigen(side)[0].flatten().topk(size).values for side, size in sides)
        return float((left.outer(right) + float(self.ridge)).log().sum())

    @cached_property
    def largest(self) -> float:
        """The largest eigenvalue, or a bound on it where the ridge is uneven."""
        if not all(self.shape):
            return 0.0
        left, right = (float(torch.linalg.eigvalsh(side.cpu().double()).max()) for side in (self.left, self.right))
        return left * right + float(self.ridge.max())

    def shortening(self, gradient: Tensor, rate: float) -> Tensor:
        """Return what to add to ``gradient``, so that no direction's rate times its eigenvalue is above 1."""
        rate = 2.0 ** math.ceil(math.log2(rate))  # Or a schedule would need new directions in every step.
        if self._stiff is None or self._stiff[0] != rate:
            self._stiff = (rate, *self._stiff_directions(rate))
        _, u, v, change = self._stiff
        return self._sandwich(u, change * blocks.sandwich(u.mT, gradient, v), v.mT)

    def _stiff_directions(self, rate: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the few eigenvectors of each side that matter, and for each pair the relative change in a step."""
        (left, u), (right, v), ridge = blocks.eigen(self.left), blocks.eigen(self.right), float(self.ridge.max())
        rows, columns = (
            max(1, int((rate * (own * other.max() + ridge) > 1).sum(1).max()))
            for own, other in ((left, right), (right, left))
        )
        steps = rate * (left[:, -rows:].flatten().outer(right[:, -columns:].flatten()) + ridge)
        u, v, change = u[..., -rows:], v[..., -columns:], 1 / steps.clamp(min=1) - 1
        return u.contiguous().to(self.left), v.contiguous().to(self.left), change.to(self.left)
