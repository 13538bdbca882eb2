"""What a quadratic loss gains from more columns, and loses without some. Columns may repeat each other."""

import numpy as np
import torch
from torch import Tensor

# Both are on a Hessian with a diagonal of 1, so that units do not matter.
REDUNDANT = 1e-7  # Less curvature than this is rounding in float32: the data leave that direction open.
RIDGE = 1e-9  # stands in for it in an inverse


class Path:
    """The best ``weights``, as groups of them are put at zero. Those in the group -1 stay."""

    def __init__(self, hessian: Tensor, gradient: Tensor, weights: Tensor, groups: np.ndarray) -> None:
        plain = _plain_inverse(hessian)
        step, whole = (solve(hessian, gradient), inverse(hessian)) if plain is None else (plain @ gradient, plain)
        # The steps are many and small, and cost less in NumPy.
        self.weights, self._inverse = (weights - step).numpy(), whole.numpy()
        self._groups, self._live = groups, groups >= 0

    def harms(self, count: int) -> np.ndarray:
        """Return twice the rise in the loss without each of ``count`` groups."""
        groups, weights = self._groups[self._live], self.weights[self._live]
        if len(set(groups.tolist())) == len(groups):
            pulls = weights / self._inverse.diagonal()[self._live]
        else:
            pulls = np.linalg.solve(self._inverse[self._live][:, self._live] * (groups[:, None] == groups), weights)
        return np.bincount(groups, weights * pulls, count)

    def drop(self, group: np.integer) -> None:
        own = self._groups == group
        response = np.linalg.solve(self._inverse[own][:, own], self._inverse[own]).T
        # In place: a product of this size would take most of the time.
        torch.from_numpy(self._inverse).addmm_(*map(torch.from_numpy, (response, self._inverse[own])), alpha=-1)
        self._live = self._live & ~own
        self.weights = (self.weights - response @ self.weights[own]) * (self._live | (self._groups < 0))


def gains(cross: Tensor, columns: Tensor, diagonal: Tensor, gradient: Tensor) -> Tensor:
    """Return twice the fall in the loss from adding each weight to ``columns``. Their Hessian is ``cross``."""
    unexplained = diagonal - (cross @ inverse(cross[columns]) * cross).sum(1)
    return torch.where(unexplained > REDUNDANT * diagonal, gradient.square() / unexplained, 0)


def inverse(hessian: Tensor) -> Tensor:
    if (plain := _plain_inverse(hessian)) is not None:
        return plain
    values, vectors = _eigen(hessian)
    return vectors / (values.clamp(min=0) + RIDGE) @ vectors.T


def solve(hessian: Tensor, gradient: Tensor) -> Tensor:
    """Stay put in the directions that the data leave open."""
    if (plain := _plain_inverse(hessian)) is not None:
        return plain @ gradient
    values, vectors = _eigen(hessian)
    return vectors @ torch.where(values > REDUNDANT, gradient @ vectors / values, 0)


def rank(hessian: Tensor) -> int:
    return int((_eigen(hessian)[0] > REDUNDANT).sum())


def _plain_inverse(hessian: Tensor) -> Tensor | None:
    """Return the inverse if no direction is open. That is quicker than finding the eigenvectors."""
    root, failed = torch.linalg.cholesky_ex(hessian)
    if failed:
        return None
    plain = torch.cholesky_inverse(root)
    return plain if plain.diagonal() @ hessian.diagonal() < 1 / REDUNDANT else None  # That sums 1 / each eigenvalue.


def _eigen(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Return its eigenvalues once the diagonal is 1, and their vectors in the old units."""
    sizes = torch.where(hessian.diagonal() > 0, hessian.diagonal(), 1).sqrt()[:, None]
    values, vectors = torch.linalg.eigh((hessian / sizes / sizes.T).nan_to_num(0, 0, 0))
    return values, vectors / sizes
