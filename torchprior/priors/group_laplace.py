import math
from collections.abc import Sequence
from dataclasses import replace
from typing import final

from torch import Tensor

from torchprior.kernels.batch import Operands, widened
from torchprior.priors.base import ScaledPrior
from torchprior.priors.groups import Slices
from torchprior.priors.laplace import Absolute
from torchprior.priors.parts import Part
from torchprior.priors.values import Setting, broadcasts, tensor_like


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
        >>> import torch
        >>> GroupLaplacePrior(scale=1.0).log_prob(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
        tensor([-1.8379, -6.8379])
    """

    dim: int

    def __init__(self, scale: Setting | None = None, *, strength: Setting | None = None, dim: int = 0) -> None:
        super().__init__(scale, strength=strength)
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise TypeError(f"GroupLaplacePrior needs one whole number as its dim, got {dim!r}.")
        vars(self).update(dim=dim)

    def _part(self, names: Sequence[str], unit: float | None) -> Part:
        return GroupNorms(self, *self._resolved(names, unit, 1), Slices(self.dim))


class GroupNorms(Absolute):
    groups: Slices
    SETTINGS = ("strength",)

    def log_prob(self, w: Tensor, unit: float) -> Tensor:
        norms, n = self.groups.norms(widened(w)).flatten(), max(self.groups.size(w.shape), 1)
        rate = tensor_like(self.strength / unit, norms).flatten()
        # At rate 1 the mass is the unit sphere's area times the integral of r**(n - 1) * exp(-r).
        log_mass = math.log(2) + n / 2 * math.log(math.pi) - math.lgamma(n / 2) + math.lgamma(n)
        log_prob = n * rate.log() - log_mass - rate * norms
        return log_prob if w.numel() else log_prob[:0]

    def operands(self, w: Tensor) -> Operands:
        # Groups of one element follow the plain rule.
        return Operands(l1=self.strength, dim=self.groups.dim % w.ndim if self.groups.size(w.shape) > 1 else None)

    def fitted(self, name: str, w: Tensor) -> Part:
        """Keep one strength per group."""
        strength, owner = self.strength, self.identity()
        if not -w.ndim <= self.groups.dim < w.ndim:
            raise ValueError(
                f"{owner} does not fit {name}, of shape {tuple(w.shape)}. "
                "Choose another dim, or leave such parameters out with on=WEIGHTS."
            )
        if not isinstance(strength, Tensor):
            return self
        wanted = self.groups.shape(w.shape)
        if broadcasts(strength.shape, wanted):
            return replace(self, strength=strength.expand(wanted))
        if broadcasts(strength.shape, w.shape):
            first = strength.expand(w.shape)[tuple(slice(size) for size in wanted)]
            if (first == strength).all():
                return replace(self, strength=first)
        raise ValueError(
            f"{owner} needs one scale or strength per group of {name}, got a tensor of "
            f"shape {tuple(strength.shape)} that varies within groups. Reshape it to {tuple(wanted)}."
        )

    def identity(self) -> str:
        return f"GroupLaplacePrior(dim={self.groups.dim})"
