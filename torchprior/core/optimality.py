"""How far bound sparse priors are from their optimality conditions, read from the zeros rule's average pull.

At a solution the data pull on a zero group with at most its strength. On any other they pull with exactly that,
straight away from ``loc``.
"""

import torch
from torch import Tensor

from torchprior.core.grouping import Grouping, groupings
from torchprior.core.terms import Terms
from torchprior.model import sharding


def describe(terms: Terms) -> list[str]:
    """Return a line for the summary, or none if no bound step has had a strength to work against."""
    stepped = (term for term in terms if term.trainable and term.memory and term.memory.age > 0)
    found = sharding.totals((each.terms[0].param, _sums(each, terms.multiplier)) for each in groupings(stepped))
    zeros, loose, others, squares = sum(found, torch.zeros(4, device="cpu")).tolist()
    if not zeros + others:
        return []
    return [
        f"Optimality: the data outweigh the prior at {loose:,.0f} of {zeros:,.0f} zeros, and elsewhere the two differ "
        f"by {(squares / max(others, 1)) ** 0.5:.0%} of the strength. Both fall as the zeros settle."
    ]


def _sums(grouping: Grouping, multiplier: float) -> Tensor:
    """Count the zeros, those that should leave and the other groups, and add up the squares of those groups' gaps."""
    terms, norms = grouping.terms, grouping.norms()
    strength = multiplier * grouping.common([term.placed()[term.centred].strength for term in terms]).to(norms)
    held = grouping.common([False if term.held is None else term.held for term in terms])
    pushes = grouping.spread(torch.where(norms > 0, strength / norms, 0))
    left = (term.remembered().pull - push * term.distance() for term, push in zip(terms, pushes, strict=True))
    gaps, counted = grouping.sums(each.square_() for each in left).sqrt_() / strength, (strength > 0) & ~held
    zero, other = counted & (norms == 0), counted & (norms != 0)
    sums = zero.sum(), (zero & (gaps > 1)).sum(), other.sum(), gaps.where(other, 0).square().sum()
    return torch.stack([each.cpu().double() for each in sums])
