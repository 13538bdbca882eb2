"""How the loss depends on a tensor of weights, estimated from its gradients alone.

Take the gradient ``g`` as a matrix with one row per index of its first dimension. The means of ``g @ g.T`` and of
``g.T @ g`` are two Kronecker factors of the Fisher matrix. Only blocks along their diagonals are kept, so the weights
fall into tiles that do not interact.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchprior.kernels.batch import wide_dtype
from torchprior.priors.values import outlasting

BLOCK = 256  # rows or columns in a block at most. The arithmetic per weight grows in proportion.
SMALL = 2**22  # numbers that the factors may always hold. Beyond that they get one for every two weights.
CHUNK = 2**19  # numbers in a temporary tensor, so that a large tensor is never copied many times over
MEMORY = 0.8  # What is left of the means after each cut. They then span about 50 gradients.
UNSEEN = 1e-3  # Each row and column gets this share of the mean, so that those with no gradient yet rank by size.
DAMPING = 0.25  # Added to the diagonal of correlations, since the factors only approximate the curvature.
ITERATIONS = 16  # of conjugate gradients. The gain in loss levels off between 12 and 20.


def block_size(shapes: Sequence[Sequence[int]]) -> int:
    """Return the largest size of block at which the factors of all these tensors fit in their share of memory."""
    sides = [side for shape in shapes for side in _as_matrix(shape)]
    return largest_block(sides, sum(map(math.prod, shapes)) // 2, BLOCK)


def largest_block(sides: Sequence[int], numbers: int, size: int) -> int:
    """Halve ``size`` until the factors for ``sides`` hold at most that many ``numbers``, or are small anyway."""
    while size > 1 and sum(math.prod(blocks_shape(side, size)) for side in sides) > max(SMALL, numbers):
        size //= 2
    return size


def _as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def blocks_shape(side: int, size: int) -> tuple[int, int, int]:
    """Return the shape of a factor: the fewest equal blocks of at most ``size`` that cover ``side``."""
    count = math.ceil(side / size)
    return count, math.ceil(side / count), math.ceil(side / count)


class Patch(NamedTuple):
    """A rectangle of tiles, as ranges of the blocks of each factor."""

    rows: slice
    columns: slice


class Sensitivity:
    """The factors of one parameter. Under FSDP2 each rank has all of them, and the methods take whole tensors."""

    @outlasting()
    def __init__(self, param: Tensor, block: int) -> None:
        self.shape, self.count = tuple(param.shape), 0.0  # The factors are sums over this many gradients.
        self.rows, self.columns = (
            torch.zeros(blocks_shape(side, block), dtype=wide_dtype(param.dtype), device=param.device)
            for side in _as_matrix(self.shape)
        )

    @outlasting()
    def follow(self, param: Tensor) -> None:
        """Move to wherever the weights now are."""
        self.rows, self.columns = (f.to(param.device, wide_dtype(param.dtype)) for f in (self.rows, self.columns))

    def observe(self, grad: Tensor, grad_scale: Tensor | None) -> None:
        matrix = grad.reshape(_as_matrix(self.shape))
        with torch.autocast(grad.device.type, enabled=False):
            for patch in self._patches():
                tiles = self._tiles(matrix, patch).to(self.rows.dtype)
                if grad_scale is not None:
                    tiles = tiles / grad_scale.to(tiles.device)
                self.rows[patch.rows] += (tiles @ tiles.mT).sum(1)
                self.columns[patch.columns] += (tiles.mT @ tiles).sum(0)
        self.count += 1

    def fade(self) -> None:
        self.rows *= MEMORY
        self.columns *= MEMORY
        self.count *= MEMORY

    def mean_squares(self) -> tuple[Tensor, Tensor]:
        """Return a value per row and one per column. Their product is each weight's mean squared gradient."""
        height, width = _as_matrix(self.shape)
        rows, columns = padded_diagonal(self.rows).flatten()[:height], padded_diagonal(self.columns).flatten()[:width]
        rows, columns = rows / max(self.count, 1), columns / columns.sum()
        return rows.view(self.shape[:1] + (1,) * len(self.shape[1:])), columns.view(self.shape[1:])

    def compensation(self, distance: Tensor, cut: Tensor) -> Tensor:
        """Return the change in the other weights that best makes up for a cut. It may overwrite ``distance``.

        This is the Optimal Brain Surgeon's step under the factors. Weights at ``loc`` stay there.
        """
        height, width = _as_matrix(self.shape)
        matrix, cut = distance.reshape(height, width), cut.expand(self.shape).reshape(height, width)
        row_scale, column_scale = padded_diagonal(self.rows).sqrt(), padded_diagonal(self.columns).sqrt()
        with torch.autocast(matrix.device.type, enabled=False):
            for patch in self._patches():
                rows = self._correlations(self.rows[patch.rows], row_scale[patch.rows], width)
                columns = self._correlations(self.columns[patch.columns], column_scale[patch.columns], height)
                scale = (row_scale[patch.rows] / row_scale.max())[:, None, :, None]
                scale = scale * (column_scale[patch.columns] / column_scale.max())[:, None]
                tiles, gone = self._tiles(matrix, patch), self._tiles(cut, patch).to(matrix.dtype)
                change = _solve(rows[:, None], columns, tiles * scale * gone, tiles.sign().abs() * (1 - gone)) / scale
                window = self._window(matrix, patch)
                window.copy_(change.transpose(1, 2).flatten(2).flatten(0, 1)[: len(window), : window.shape[1]])
        return matrix.view(self.shape)

    def _correlations(self, blocks: Tensor, scale: Tensor, samples_per_gradient: int) -> Tensor:
        correlations = blocks / scale[:, :, None] / scale[:, None, :]
        # A block from fewer samples than it has rows shows correlations that are not there.
        doubt = blocks.shape[1] / (samples_per_gradient * max(self.count, 1))
        correlations.diagonal(dim1=1, dim2=2).fill_(1 + DAMPING + doubt)
        return correlations

    def _patches(self) -> Iterator[Patch]:
        tiles = max(1, CHUNK // max(self.rows.shape[1], self.columns.shape[1]) ** 2)
        across = min(tiles, len(self.columns))
        down = tiles // across
        for row, column in product(range(0, len(self.rows), down), range(0, len(self.columns), across)):
            yield Patch(slice(row, row + down), slice(column, column + across))

    def _window(self, matrix: Tensor, patch: Patch) -> Tensor:
        (rows, columns), height, width = patch, self.rows.shape[1], self.columns.shape[1]
        return matrix[rows.start * height : rows.stop * height, columns.start * width : columns.stop * width]

    def _tiles(self, matrix: Tensor, patch: Patch) -> Tensor:
        """Return a patch as (tiles down, tiles across, rows, columns), with zeros beyond the matrix's edges."""
        window, height, width = self._window(matrix, patch), self.rows.shape[1], self.columns.shape[1]
        padded = torch.nn.functional.pad(window, (0, -window.shape[1] % width, 0, -len(window) % height))
        return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2).contiguous()

    def state(self) -> dict[str, Any]:
        return {"rows": self.rows.clone(), "columns": self.columns.clone(), "count": self.count}

    def fits(self, state: dict[str, Any]) -> bool:
        return (state["rows"].shape, state["columns"].shape) == (self.rows.shape, self.columns.shape)

    def load(self, state: dict[str, Any]) -> None:
        self.rows.copy_(state["rows"])
        self.columns.copy_(state["columns"])
        self.count = state["count"]


def padded_diagonal(factor: Tensor) -> Tensor:
    diagonal = factor.diagonal(dim1=1, dim2=2)
    # With no gradient at all, the least that still tells small weights from large ones.
    return diagonal + (UNSEEN * diagonal.mean()).clamp(min=1e-24)


def _solve(rows: Tensor, columns: Tensor, removed: Tensor, free: Tensor) -> Tensor:
    """Find the ``x`` that is 0 outside ``free`` and nearest to ``removed`` under the factors, in each tile."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum((2, 3), keepdim=True)

    rows, columns = (f.expand(*removed.shape[:2], -1, -1).contiguous() for f in (rows, columns))
    x, residual = torch.zeros_like(removed), (rows @ removed @ columns).mul_(free)
    direction, size = residual.clone(), dot(residual, residual)
    # A tile that is solved to rounding stops, as its steps would be 0 / 0.
    solved = size * torch.finfo(x.dtype).eps ** 2 + torch.finfo(x.dtype).tiny
    for _ in range(ITERATIONS):
        image = (rows @ direction @ columns).mul_(free)
        length = torch.where(size > solved, size / dot(direction, image), 0)
        x.addcmul_(length, direction)
        residual.addcmul_(length, image, value=-1)
        size, before = dot(residual, residual), size
        direction = torch.addcmul(residual, torch.where(size > solved, size / before, 0), direction)
    return x
