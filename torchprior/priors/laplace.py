from collections.abc import Sequence
from typing import final

from torch import Tensor

from torchprior.kernels.batch import Operands
from torchprior.priors.base import ScaledPrior
from torchprior.priors.parts import Part, Sparse
from torchprior.priors.values import Value, distance, tensor_like


@final
class LaplacePrior(ScaledPrior):
    r"""Laplace prior: L1 regularisation, with exact zeros once bound to an optimizer.

    The penalty is :math:`\lambda \sum_i |w_i - \mu|`, constants dropped, where :math:`\lambda = k / (N b)`.

    Args:
        scale: The expected distance :math:`b` of a weight from ``loc``. Smaller pulls harder.
        strength: :math:`\lambda`. Give this or ``scale``.
        loc: The centre :math:`\mu`, where weights come to rest.

    Example:
        >>> import torch
        >>> LaplacePrior(scale=0.5).log_prob(torch.tensor([1.0]))
        tensor([-2.])
    """

    def _part(self, names: Sequence[str], unit: float | None) -> Part:
        return Absolute(self, *self._resolved(names, unit, 1))


class Absolute(Sparse):
    def value(self, w: Tensor) -> Tensor:
        return (self.strength * self.groups.norms(distance(w, self.loc))).sum()

    def log_prob(self, w: Tensor, unit: float) -> Tensor:
        d = distance(w, self.loc)
        rate = tensor_like(self.strength / unit, d)
        return (rate / 2).log() - rate * d.abs()

    def powers(self) -> list[tuple[Value, int]]:
        return [(self.strength, 1)]

    def operands(self, w: Tensor) -> Operands:
        return Operands(self.loc, self.strength, self.curvature())
