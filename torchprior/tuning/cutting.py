"""Cuts the weights, or groups, whose loss costs least, and moves the others to make up for them."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.model import sharding
from torchprior.priors.groups import Groups
from torchprior.priors.values import tensor_like
from torchprior.tuning import counting
from torchprior.tuning.pattern import Blocks
from torchprior.tuning.sensitivity import Sensitivity

FLOOR = 0.05  # Each tensor keeps at least this share of the requested density, so that no layer dies.
NUDGE = 1e-4  # of a tensor's largest distance from loc: too little to change the outputs


def with_groups(terms: Iterable[Term]) -> list[Term]:
    return [term for term in terms if term.sparse is not None and term.param.numel() > 0]


def live(terms: Terms) -> list[Term]:
    """Return the terms that can be cut now."""
    if found := with_groups(terms.live()):
        return found
    raise ValueError(
        "SparsityTuner needs a sparse prior on trainable parameters: a LaplacePrior, ElasticNetPrior or "
        "GroupLaplacePrior."
    )


def groups_in(term: Term) -> int:
    return math.prod(term.group_shape())


def floor_of(term: Term, target: float) -> int:
    """Return how many groups of the term must stay. A lone gain or bias is no layer, and may go."""
    count = groups_in(term)
    return 0 if count == 1 and term.param.ndim < 2 else math.ceil(FLOOR * (1 - target) * count)


def exempt(term: Term) -> Tensor:
    """Mark this rank's groups that were given a strength of 0, and so are never cut."""
    w = sharding.local(term.param)
    return torch.as_tensor(term.stated_centre().strength == 0, device=w.device).expand(_groups(term).shape(w.shape))


def sizes(term: Term) -> Tensor:
    """Return each group's distance from ``loc``, in a new tensor."""
    return _root_sums(term, term.distance().square_())


def _groups(term: Term) -> Groups:
    assert term.sparse is not None
    return term.sparse.groups


def _root_sums(term: Term, squares: Tensor) -> Tensor:
    return squares.sum_to_size(_groups(term).shape(squares.shape)).sqrt_()


def _ranks(term: Term, sensitivity: Sensitivity | None) -> Tensor:
    """Rank by the second-order cost of a cut. Zeros come before all else, and by how hard the data pull on them."""
    at_loc, squares = sizes(term) == 0, term.distance().square_()
    for factor in sensitivity.mean_squares() if sensitivity else ():
        squares *= sharding.own_part(factor, term.param, term.param.shape)
    ranks = counting.as_ranks(_root_sums(term, squares))
    del squares
    pulls = counting.as_ranks(_groups(term).norms(term.remembered().pull.bfloat16()))
    torch.where(at_loc, pulls.add_(counting.LOWEST), ranks, out=ranks)
    return ranks.masked_fill_(exempt(term), counting.HIGHEST)


def cut(
    sensitivities: Mapping[Term, Sensitivity], count: int, target: float, blocks: Blocks | None, by_size: bool = False
) -> dict[Term, Tensor]:
    """Leave at least ``count`` groups at ``loc``, and return the marks of exactly that many.

    ``by_size`` takes the smallest, and moves no others.
    """
    ranks = {term: _ranks(term, None if by_size else sensitivity) for term, sensitivity in sensitivities.items()}
    if blocks:
        for term in ranks:
            blocks.protect(term, ranks[term])
    cuts = _choose(ranks, count, target)
    del ranks
    for term, marks in cuts.items():
        if not by_size:
            _make_up(term, sensitivities[term], marks)
        w = sharding.local(term.param)
        torch.where(marks, tensor_like(term.placed()[term.centred].loc, w), w, out=w)
    return cuts


def _choose(ranks: Mapping[Term, Tensor], count: int, target: float) -> dict[Term, Tensor]:
    """Mark the ``count`` cheapest groups of all terms, leaving each its floor."""
    allowed = {term: groups_in(term) - floor_of(term, target) for term in ranks}
    while True:
        cuts = counting.lowest(ranks, count)
        thin = [term for term, gone in zip(cuts, counting.counts(cuts), strict=True) if gone > allowed[term]]
        if not thin:
            return cuts
        del cuts
        for term in thin:
            ranks[term].masked_fill_(~counting.lowest({term: ranks[term]}, allowed[term])[term], counting.HIGHEST)


def _make_up(term: Term, sensitivity: Sensitivity, marks: Tensor) -> None:
    """Move the rest of the tensor to make up for the marked groups."""
    param, w = term.param, sharding.local(term.param)
    change = sensitivity.compensation(
        sharding.gathered(term.distance(), param, param.shape), sharding.gathered(marks, param, term.group_shape())
    )
    w += sharding.own_part(change, param, param.shape)


def revive(term: Term, marks: Tensor) -> None:
    """Move just off ``loc`` the zeros beyond the target. With no gradient they would never leave it."""
    param, w, precision = term.param, sharding.local(term.param), torch.finfo(term.param.dtype)
    spare = (sizes(term) == 0) & ~marks
    if counting.counts({term: spare}) != [0]:
        largest = float(sharding.gathered(term.distance(), param, param.shape).abs_().max())
        nudge = w.abs().mul_(precision.eps).clamp_(min=max(NUDGE * largest, precision.tiny))
        torch.where(spare, nudge.add_(w), w, out=w)
