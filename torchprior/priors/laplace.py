from collections.abc import Sequence
from typing import final

from torch import Tensor

from torchprior.priors.base import ScaledPrior, Strengths
from torchprior.priors.values import distance, tensor_like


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

    _POWER = 1

    def _strengths(self, names: Sequence[str], unit: float | None) -> Strengths:
        return Strengths(self._loc(names), l1=self._strength(names, unit))

    def _log_prob(self, w: Tensor, rates: Strengths) -> Tensor:
        d = distance(w, rates.loc)
        rate = tensor_like(rates.l1, d)
        return (rate / 2).log() - rate * d.abs()
