"""Weights before a batch normalisation, the size of whose rows does not reach the output. Tensors here are whole."""

import torch
from torch import Tensor

from torchprior.kernels.batch import wide_dtype, widened

TRIES = 8  # of the first gradients. Behind a gain that starts at zero, the very first shows nothing.
NO_SLOPE = 1e-3  # the squared slope along the rows, over that of their weights alone. Rounding leaves far less.
FEWEST_ROWS = 8  # Fewer could all have no slope by chance.
SMALL_ROW = 0.25  # of the mean norm of a row. From 0.15 to 0.5 did equally well.


def is_normalised(w: Tensor, grad: Tensor) -> bool:
    if w.ndim < 2 or len(w) < FEWEST_ROWS:
        return False
    slopes = (widened(w) * grad).flatten(1)
    return bool(slopes.sum(1).norm() ** 2 < NO_SLOPE * slopes.norm() ** 2)


def calmed(w: Tensor, grad: Tensor) -> Tensor:
    """Scale down the gradient of the small rows, which grows without bound as a cut empties them.

    One such gradient would make all the row's weights seem dear for many cuts to come, at the cost of other layers.
    """
    norms = torch.linalg.vector_norm(w, dim=tuple(range(1, w.ndim)), keepdim=True, dtype=wide_dtype(w.dtype))
    return grad * (norms / (SMALL_ROW * norms.mean())).nan_to_num(0).clamp(max=1)
