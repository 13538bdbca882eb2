"""Block-diagonal matrices, each held as a tensor of shape (blocks, width, width).

One block makes a full matrix, and a width of 1 a diagonal one. Where the width does not divide the matrix's size,
the last block ends in zeros.
"""

import torch
from torch import Tensor


def count(size: int, width: int) -> int:
    return -(-size // width)


def split(x: Tensor, width: int) -> Tensor:
    """Cut the rows of a matrix into pieces of ``width``, with zeros after the last row."""
    if missing := -len(x) % width:
        x = torch.nn.functional.pad(x, (0, 0, 0, missing))
    return x.unflatten(0, (len(x) // width, width))


def gram(x: Tensor, width: int) -> Tensor:
    """Return the diagonal blocks of ``x @ x.T``."""
    pieces = split(x, width)
    return pieces @ pieces.mT if width > 1 else pieces.norm(dim=2, keepdim=True).square()


def diagonal(blocks: Tensor) -> Tensor:
    return blocks.diagonal(dim1=1, dim2=2).flatten()


def sandwich(left: Tensor, x: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ x @ right``, with any rows and columns of padding. The blocks need not be square."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):  # Half precision would lose the soft directions.
        with torch.autocast(x.device.type, enabled=False):
            return sandwich(left, x, right)
    if right.shape[1:] == (1, 1):
        x = x * right.flatten()
    elif len(right) == 1:
        x = x @ right[0]
    else:
        x = (split(x.T, right.shape[1]).mT @ right).transpose(0, 1).flatten(1)
    if left.shape[1:] == (1, 1):
        return left.flatten(1) * x
    return left[0] @ x if len(left) == 1 else (left @ split(x, left.shape[2])).flatten(0, 1)


def eigen(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return each block's eigenvalues, rising from 0, and eigenvectors: in float64, and so on the CPU."""
    values, vectors = torch.linalg.eigh(blocks.cpu().double())
    return values.clamp(min=0), vectors
