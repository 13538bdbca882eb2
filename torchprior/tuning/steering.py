"""Sets the sparse priors' strengths against the data's gradients, which they must never drown.

Adam moves a weight by about its learning rate whatever the strength. So a stronger prior brings zeros no sooner, and
only stops the model from learning.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.model import sharding
from torchprior.tuning import cutting
from torchprior.tuning.sensitivity import Sensitivity

SHARE = 0.005  # of the data's gradient, at first. Even a model that underfits hardly feels that.
# A network of batch-normalised layers does better under this share, times their part of the force: no prior can shrink
# them to no effect. From 0.05 to 0.1 did equally well.
NORMALISED_SHARE = 0.08
ALONE = 0.95  # The prior alone may give this share of the target. More would shrink the other weights too hard.
FALL, RISE = 0.5, 1.35  # limits on the factor by which the throttle changes at one cut
CEILING = 0.3  # of the data's gradient in any one tensor, which may be far below the model's
THIN = 4  # A tensor loses its prior once it is down to this many times its floor.
DIVERGED = "The weights or gradients are not finite: training has diverged. Lower the learning rate."


def least_density(target: float) -> float:
    return 1 - ALONE * target


class Share(NamedTuple):
    """How hard the priors pull, as a share of the data's gradient.

    A prior helps a model with weights to spare, and harms one that underfits. In the first case even a weak one makes
    zeros ahead of the cuts. So the share grows as the density that the prior reaches by itself falls.
    """

    reached: float = 1.0  # the density when the prior was last ahead of the cuts
    throttle: float = 1.0  # It falls while the prior alone gives too many zeros.
    most: float = math.inf  # the highest level from now on
    normalised: tuple[str, ...] = ()  # the names of the terms that get NORMALISED_SHARE

    def value(self, balances: Mapping[Term, "Balance"]) -> float:
        whole = sum(balance.data for balance in balances.values())
        normalised = sum(balance.data for term, balance in balances.items() if term.name in self.normalised)
        return self.throttle * max(SHARE / self.reached, NORMALISED_SHARE * normalised / whole if whole else 0)

    def after(self, density: float, cut: float, target: float) -> "Share":
        """Return the next share, given the density now and the share of zeros that the last cut left."""
        least = least_density(target)
        change = max(FALL, min(density / min(least, 1 - cut), RISE))
        reached = max(density, least) if density < 1 - cut else self.reached
        return self._replace(reached=reached, throttle=min(1, self.throttle * change))


class Balance(NamedTuple):
    """Sums over one term's groups. In the first two, each group counts by its distance from ``loc``."""

    data: float  # the root mean square of the data's gradient
    prior: float  # the stated strength, in units of the largest
    nonzero: int


def largest_strength(terms: Iterable[Term]) -> float:
    """Return the largest sparse strength as attached. It is the unit in which the others keep their ratios."""
    return max(_largest(term.stated[term.centred].strength) for term in terms)


def _largest(strength: Any) -> float:
    whole = strength.full_tensor() if sharding.is_sharded(strength) else strength
    return float(whole.max()) if isinstance(whole, torch.Tensor) else whole


def weigh(sensitivities: Mapping[Term, Sensitivity], unit: float) -> dict[Term, Balance]:
    sums = sharding.totals((term.param, _sums(term, found, unit)) for term, found in sensitivities.items())
    rows = [each.tolist() for each in sums]
    if not all(math.isfinite(value) for row in rows for value in row):
        raise RuntimeError(DIVERGED)
    return {term: Balance(row[0], row[1], int(row[2])) for term, row in zip(sensitivities, rows, strict=True)}


def _sums(term: Term, sensitivity: Sensitivity, unit: float) -> torch.Tensor:
    sizes, shape, strength = cutting.sizes(term), term.group_shape(), term.stated_centre().strength / unit
    prior = (sizes * strength).sum() if isinstance(strength, torch.Tensor) else sizes.sum() * strength
    nonzero = sizes.count_nonzero()
    for factor in sensitivity.mean_squares():
        factor = factor.view((1,) * (len(shape) - factor.ndim) + factor.shape)
        sizes *= sharding.own_part(factor.sum_to_size(list(map(min, factor.shape, shape))).sqrt(), term.param, shape)
    return torch.stack([value.cpu().double() for value in (sizes.sum(), prior, nonzero)])


def level_at(share: float, balances: Mapping[Term, Balance]) -> float:
    """Return the largest strength at which the priors together pull with that share of the data's force."""
    prior = sum(balance.prior for balance in balances.values())
    return share * sum(balance.data for balance in balances.values()) / prior if prior else 0.0


def ceiling(balance: Balance) -> float:
    return CEILING * balance.data / balance.prior if balance.prior else math.inf


def is_thin(term: Term, balance: Balance, target: float) -> bool:
    return balance.nonzero < THIN * cutting.floor_of(term, target)


def set_level(terms: Terms, term: Term, level: float, unit: float) -> None:
    """Make the term act at ``level`` for each ``unit`` of its stated strength. A multiplier below 1 weakens that."""
    terms.set_strength(
        term, term.centred, term.stated[term.centred].strength / unit * (level / max(1, terms.multiplier))
    )


def restrain(terms: Terms, sensitivities: Mapping[Term, Sensitivity], unit: float) -> None:
    """Lower strengths that drown the first gradient. One such step can ruin the weights, or Adam's averages."""
    for term, balance in weigh(sensitivities, unit).items():
        acting = terms.multiplier * _largest(term.parts[term.centred].strength)
        if acting > ceiling(balance) * largest_strength([term]) / unit:
            set_level(terms, term, ceiling(balance), unit)
