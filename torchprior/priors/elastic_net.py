import math
from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor

from torchprior.priors.base import BuiltinPrior, Strengths
from torchprior.priors.gaussian import GaussianPrior
from torchprior.priors.laplace import LaplacePrior
from torchprior.priors.values import describe, distance, same, tensor_like


@final
class ElasticNetPrior(BuiltinPrior):
    r"""A Laplace and a Gaussian prior on the same weights, with exact zeros once bound.

    The penalty is the sum of their two penalties, constants dropped. The density is their product,
    normalised again.

    Args:
        laplace: The L1 part.
        gaussian: The L2 part, with the same ``loc``.

    Example:
        >>> prior = ElasticNetPrior(LaplacePrior(scale=1.0), GaussianPrior(scale=1.0))
        >>> prior.log_prob(torch.tensor([0.0, 1.0]))
        tensor([-0.2711, -1.7711])
    """

    laplace: LaplacePrior
    gaussian: GaussianPrior

    def __init__(self, laplace: LaplacePrior, gaussian: GaussianPrior) -> None:
        if not (isinstance(laplace, LaplacePrior) and isinstance(gaussian, GaussianPrior)):
            raise TypeError(
                f"ElasticNetPrior needs a LaplacePrior and then a GaussianPrior, got {laplace!r} and {gaussian!r}."
            )
        if not same(laplace.loc, gaussian.loc):
            raise ValueError(
                f"ElasticNetPrior has one loc, got {describe(laplace.loc)} and {describe(gaussian.loc)}. "
                "Give both parts the same loc."
            )
        vars(self).update(laplace=laplace, gaussian=gaussian)

    def _has_scale(self) -> bool:
        return self.laplace._has_scale() and self.gaussian._has_scale()

    def _strengths(self, names: Sequence[str], unit: float | None) -> Strengths:
        return self.laplace._strengths(names, unit)._replace(l2=self.gaussian._strength(names, unit))

    def _log_prob(self, w: Tensor, rates: Strengths) -> Tensor:
        d = distance(w, rates.loc)
        rate, precision = tensor_like(rates.l1, d), tensor_like(rates.l2, d)
        mass = (math.tau / precision).sqrt() * torch.special.erfcx(rate / (2 * precision).sqrt())
        mass = torch.where(precision > 0, mass, 2 / rate)
        return -mass.log() - rate * d.abs() - precision * d * d / 2

    def __repr__(self) -> str:
        return f"ElasticNetPrior({self.laplace!r}, {self.gaussian!r})"
