"""Several priors on the same weights. Their penalties add up, and their densities multiply."""

from collections.abc import Sequence
from typing import TypeAlias

from torch.distributions import Distribution

from torchprior.priors.base import Prior
from torchprior.priors.distribution import DistributionPrior
from torchprior.priors.elastic_net import Elastic
from torchprior.priors.gaussian import Quadratic
from torchprior.priors.laplace import Absolute
from torchprior.priors.parts import Part
from torchprior.priors.posterior import Posterior
from torchprior.priors.values import same

Stack: TypeAlias = Prior | Distribution | Sequence[Prior | Distribution]


def as_priors(given: Stack) -> list[Prior]:
    listed: Sequence = given if isinstance(given, list | tuple) else [given]
    priors = [DistributionPrior(each) if isinstance(each, Distribution) else each for each in listed]
    if not priors or not all(isinstance(prior, Prior) for prior in priors):
        raise TypeError(
            "A prior is an instance such as GaussianPrior(scale=0.1), of a Prior subclass or of a "
            f"torch.distributions.Distribution, or a list of those, got {given!r}."
        )
    if sum(isinstance(prior, Posterior) for prior in priors) > 1:
        raise ValueError("A list may hold one posterior. The latest includes the earlier ones, so attach only that.")
    return priors


def product(parts: Sequence[Part]) -> Part:
    """Return the one part whose density is the normalised product of theirs, or raise if none is known."""
    if len(parts) == 1:
        return parts[0]
    others = [part for part in parts if not isinstance(part, Quadratic)]
    precision = sum((part.curvature() for part in parts), 0.0)
    if not others:
        loc = sum(part.strength * part.loc for part in parts) / (precision + (precision == 0))
        return Quadratic(parts[0].prior, precision, loc)
    if len(others) == 1 and type(others[0]) in (Absolute, Elastic) and all(same(p.loc, parts[0].loc) for p in parts):
        return Elastic(others[0].prior, others[0].strength, others[0].loc, l2=precision)
    raise ValueError(
        f"The normaliser of the product of {[part.prior for part in parts]} is not known. It is for GaussianPriors, "
        "and for a Laplace prior beside Gaussian ones with its loc. penalty() needs none."
    )
