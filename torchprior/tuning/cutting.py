"""Ranks what can become zero under a sparse prior: elements, or groups."""

import math

import torch
from torch import Tensor

from torchprior.core.term import Term


def sizes_of(term: Term, values: Tensor) -> Tensor:
    """Return the magnitude of each element, or the root mean square of each group."""
    assert term.sparse is not None
    return term.sparse.groups.norms(values) / math.sqrt(term.sparse.groups.size(values.shape))


def pull_on(term: Term) -> Tensor:
    """Return the data's pull on each element or group, in the units of its strength."""
    sizes = sizes_of(term, term.remembered().pull)
    return sizes * math.sqrt(term.param.numel() / sizes.numel())


def strength_of(term: Term) -> Tensor:
    """Return the strength that the user gave to each element or group."""
    return torch.as_tensor(term.place(term.stated)[term.centred].strength, device=term.param.device).expand(
        term.group_shape()
    )


def choose(terms: list[Term], sizes: list[Tensor], protected: list[Tensor], count: int) -> list[Tensor]:
    """Mark the ``count`` smallest of all. Among zeros, those on which the data pull least go first."""
    device, scores = sizes[0].device, []
    for term, size, safe in zip(terms, sizes, protected, strict=True):
        score = torch.where(size > 0, size, -1 / pull_on(term)).masked_fill(safe, math.inf)
        scores.append(score.flatten().to(device))
    flat = torch.cat(scores)
    bar = flat.kthvalue(count).values if count else -math.inf
    cut, tied = flat < bar, flat == bar
    cut |= tied & (tied.cumsum(0) <= count - cut.sum())
    return [
        part.view(size.shape).to(size.device)
        for part, size in zip(cut.split(list(map(len, scores))), sizes, strict=True)
    ]
