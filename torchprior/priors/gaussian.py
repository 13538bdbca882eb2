import math
from collections.abc import Sequence
from typing import final

from torch import Tensor

from torchprior.kernels.batch import Operands
from torchprior.priors.base import ScaledPrior
from torchprior.priors.parts import Part, Smooth
from torchprior.priors.values import Value, distance, tensor_like


@final
class GaussianPrior(ScaledPrior):
    r"""Gaussian prior: L2 regularisation, and the coupled ``weight_decay`` of SGD and Adam.

    The penalty is :math:`\lambda \sum_i (w_i - \mu)^2 / 2`, constants dropped, where
    :math:`\lambda = k / (N \sigma^2)`.

    Args:
        scale: The standard deviation :math:`\sigma` of a weight. Smaller pulls harder.
        strength: :math:`\lambda`, which equals ``weight_decay``. Give this or ``scale``.
        loc: The mean :math:`\mu`.

    Example:
        >>> import torch
        >>> GaussianPrior(scale=1.0).log_prob(torch.tensor([0.0, 1.0]))
        tensor([-0.9189, -1.4189])
    """

    def _part(self, names: Sequence[str], unit: float | None) -> Part:
        return Quadratic(self, *self._resolved(names, unit, 2))


class Quadratic(Smooth):
    def value(self, w: Tensor) -> Tensor:
        d = distance(w, self.loc)
        return (self.strength / 2 * d * d).sum()

    def log_prob(self, w: Tensor, unit: float) -> Tensor:
        d = distance(w, self.loc)
        precision = tensor_like(self.strength / unit, d)
        return ((precision / math.tau).log() - precision * d * d) / 2

    def powers(self) -> list[tuple[Value, int]]:
        return [(self.strength, 2)]

    def operands(self, w: Tensor) -> Operands:
        return Operands(self.loc, l2=self.strength)
