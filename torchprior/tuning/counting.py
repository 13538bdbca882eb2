"""Finds the lowest of many ranks by counting them. That needs no flat copy, and the counts add up over shards."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from torchprior.core.term import Term
from torchprior.model import sharding
from torchprior.tuning.sensitivity import CHUNK

LOWEST, HIGHEST = -(2**15), 2**15 - 1  # Ranks are int16.


def as_ranks(values: Tensor) -> Tensor:
    """Return ranks from 0 up for values of 0 or more. Values that differ by under 1% may get the same."""
    return values.to(torch.bfloat16, memory_format=torch.contiguous_format).contiguous().view(torch.int16)


def counts(masks: Mapping[Term, Tensor]) -> list[int]:
    """Count what is true in each term's mask, over all shards."""
    return [int(count) for count in sharding.totals((term.param, m.count_nonzero()) for term, m in masks.items())]


def lowest(ranks: Mapping[Term, Tensor], count: int) -> dict[Term, Tensor]:
    """Mark exactly ``count`` of the ranks. Among equals, the first ones are marked."""
    up_to = _histogram(ranks).cumsum(0)
    index = int((up_to < count).sum())
    bar, spare = LOWEST + index, int(up_to[index]) - count
    marks = {term: rank <= bar for term, rank in ranks.items()}
    for term in reversed(marks):
        if spare:
            shape, tied = term.group_shape(), ranks[term] == bar
            [ties] = counts({term: tied})
            if ties > spare:
                tied = sharding.own_part(_last(sharding.gathered(tied, term.param, shape), spare), term.param, shape)
            marks[term] ^= tied
            spare = max(0, spare - ties)
    return marks


def _histogram(ranks: Mapping[Term, Tensor]) -> Tensor:
    shares: dict[Hashable, Tensor] = {}
    bins = HIGHEST - LOWEST + 1
    for term, rank in ranks.items():
        if (key := sharding.ranks_key(term.param)) not in shares:
            shares[key] = rank.new_zeros(bins, dtype=torch.int64)
        for chunk in rank.flatten().split(CHUNK):
            shares[key] += (chunk.int() - LOWEST).bincount(minlength=bins).to(shares[key].device)
    return torch.stack([sharding.summed(key, share).cpu() for key, share in shares.items()]).sum(0)


def _last(mask: Tensor, count: int) -> Tensor:
    """Leave only the last ``count`` of ``mask`` true. It may be overwritten."""
    flat, surplus = mask.flatten(), int(mask.count_nonzero()) - count
    for chunk in flat.split(CHUNK):
        found = int(chunk.count_nonzero())
        chunk &= chunk.cumsum(0) > surplus
        surplus -= found
    return flat.view(mask.shape)
