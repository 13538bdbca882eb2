import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import final

import torch
from torch import Tensor

from torchprior.priors.base import BuiltinPrior
from torchprior.priors.gaussian import GaussianPrior, Quadratic
from torchprior.priors.laplace import Absolute, LaplacePrior
from torchprior.priors.parts import Part
from torchprior.priors.values import Value, describe, distance, same, tensor_like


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

    def _part(self, names: Sequence[str], unit: float | None) -> Part:
        return Elastic(self, *self.laplace._resolved(names, unit, 1), l2=self.gaussian._part(names, unit).strength)

    def __repr__(self) -> str:
        return f"ElasticNetPrior({self.laplace!r}, {self.gaussian!r})"


@dataclass(frozen=True, eq=False)
class Elastic(Absolute):
    l2: Value = 0.0
    SETTINGS = ("strength", "loc", "l2")

    def value(self, w: Tensor) -> Tensor:
        return super().value(w) + Quadratic(self.prior, self.l2, self.loc).value(w)

    def log_prob(self, w: Tensor, unit: float) -> Tensor:
        d = distance(w, self.loc)
        rate, precision = tensor_like(self.strength / unit, d), tensor_like(self.l2 / unit, d)
        mass = (math.tau / precision).sqrt() * torch.special.erfcx(rate / (2 * precision).sqrt())
        mass = torch.where(precision > 0, mass, 2 / rate)
        return -mass.log() - rate * d.abs() - precision * d * d / 2

    def rescaled(self, factor: float) -> Part:
        l1, l2 = (factor if half.strength is None else 1 for half in (self.prior.laplace, self.prior.gaussian))
        return replace(self, strength=self.strength * l1, l2=self.l2 * l2)

    def powers(self) -> list[tuple[Value, int]]:
        return [(self.strength, 1), (self.l2, 2)]
