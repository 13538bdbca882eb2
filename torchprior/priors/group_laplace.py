import math
from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor

from torchprior.priors.base import ScaledPrior, Strengths
from torchprior.priors.values import Setting, Value, broadcasts, tensor_like, widened


@final
class GroupLaplacePrior(ScaledPrior):
    r"""Group lasso: once bound, it zeroes whole units, filters or input features.

    The penalty is :math:`\lambda \sum_g \lVert w_g \rVert_2`, constants dropped, where
    :math:`\lambda = k / (N b)`. Groups are not weighted by their size.

    Args:
        scale: :math:`b`, for a density proportional to :math:`\exp(-\lVert w_g \rVert_2 / b)`.
        strength: :math:`\lambda`. Give this or ``scale``. A tensor must be constant within each group.
        dim: There is one group per index along this dimension. In ``Linear`` and ``Conv`` layers 0 means
            outputs and 1 means inputs. ``ConvTranspose`` layers store them the other way round. In a 1-D
            parameter each element is a group.

    Example:
        >>> GroupLaplacePrior(scale=1.0).log_prob(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
        tensor([-1.8379, -6.8379])
    """

    dim: int
    _POWER = 1

    def __init__(self, scale: Setting | None = None, *, strength: Setting | None = None, dim: int = 0) -> None:
        super().__init__(scale, strength=strength)
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise TypeError(f"GroupLaplacePrior needs one whole number as its dim, got {dim!r}.")
        vars(self).update(dim=dim)

    def _strengths(self, names: Sequence[str], unit: float | None) -> Strengths:
        return Strengths(l1=self._strength(names, unit), dim=self.dim)

    def _log_prob(self, w: Tensor, rates: Strengths) -> Tensor:
        assert rates.l1 is not None
        w = widened(w)
        rate = tensor_like(per_group(rates.l1, w.shape, self.dim, "this tensor"), w).flatten()
        groups = rows(w, self.dim)
        n = max(groups.shape[1], 1)
        # At rate 1 the mass is the unit sphere's area times the integral of r**(n - 1) * exp(-r).
        log_mass = math.log(2) + n / 2 * math.log(math.pi) - math.lgamma(n / 2) + math.lgamma(n)
        log_prob = n * rate.log() - log_mass - rate * torch.linalg.vector_norm(groups, dim=1)
        return log_prob if w.numel() else log_prob[:0]


def rows(w: Tensor, dim: int) -> Tensor:
    """Return ``w`` as a matrix with one row per group."""
    return w.movedim(dim, 0).unsqueeze(-1).flatten(1)


def group_shape(shape: Sequence[int], dim: int) -> list[int]:
    """Return the shape that holds one value per group and broadcasts to ``shape``."""
    return [size if axis == dim % len(shape) else 1 for axis, size in enumerate(shape)]


def per_group(value: Value, shape: Sequence[int], dim: int, what: str) -> Value:
    """Return ``value`` with one element per group, after checking that it and ``dim`` suit ``shape``."""
    if not -len(shape) <= dim < len(shape):
        raise ValueError(
            f"GroupLaplacePrior(dim={dim}) does not fit {what}, of shape {tuple(shape)}. "
            "Choose another dim, or leave such parameters out with on=WEIGHTS."
        )
    if not isinstance(value, Tensor):
        return value
    wanted = group_shape(shape, dim)
    if broadcasts(value.shape, wanted):
        return value.expand(wanted)
    if broadcasts(value.shape, shape):
        first = value.expand(shape)[tuple(slice(size) for size in wanted)]
        if (first == value).all():
            return first
    raise ValueError(
        f"GroupLaplacePrior(dim={dim}) needs one scale or strength per group of {what}, got a tensor of "
        f"shape {tuple(value.shape)} that varies within groups. Reshape it to {tuple(wanted)}."
    )
