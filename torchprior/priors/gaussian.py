import math
from collections.abc import Sequence
from typing import final

from torch import Tensor

from torchprior.priors.base import ScaledPrior, Strengths
from torchprior.priors.values import distance, tensor_like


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

    _POWER = 2

    def _strengths(self, names: Sequence[str], unit: float | None) -> Strengths:
        return Strengths(self._loc(names), l2=self._strength(names, unit))

    def _log_prob(self, w: Tensor, rates: Strengths) -> Tensor:
        d = distance(w, rates.loc)
        precision = tensor_like(rates.l2, d)
        return ((precision / math.tau).log() - precision * d * d) / 2
