"""The normalised log-density of the attached parameters."""

import torch
from torch import Tensor

from torchprior.core.term import Term, linked
from torchprior.core.terms import Terms
from torchprior.model import sharding
from torchprior.priors.parts import Part
from torchprior.priors.stack import product
from torchprior.priors.values import Value


def log_prob(terms: Terms) -> Tensor:
    sums = []
    for members, parts in linked((term, _density(term, terms)) for term in terms.live()):
        if terms.unit is None:
            raise ValueError(
                f"{parts[0].prior!r} is a density only beside a data-set size. "
                "Pass dataset_size= to attach to use log_prob()."
            )
        weights = [sharding.local(term.weights()) for term in members]
        sums.append((members[0].param, parts[0].joint_log_prob(parts, weights, terms.unit).sum()))
    first, *rest = sharding.totals(sums) or [torch.zeros(())]
    return sum((value.to(first.device) for value in rest), first)


def _density(term: Term, terms: Terms) -> Part:
    parts = list(term.placed())
    if term.sparse and (term.held is not None or terms.observer is not None):
        # The strengths by which a tuner steers the zeros are, like the multiplier, no part of the density.
        parts[term.centred] = term.stated_centre()
    part = product(parts)
    if part.powers() and not any(_is_positive(strength) for strength, _ in part.powers()):
        raise ValueError(
            f"{term.name!r} has a strength of 0, and a flat prior has no normalised density. "
            "Leave it out with exclude=, or use penalty()."
        )
    return part


def _is_positive(strength: Value) -> bool:
    return bool(strength.all() if isinstance(strength, Tensor) else strength)
