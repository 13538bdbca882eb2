"""N:M targets: of every M weights in a row along a layer's inputs, N may stay."""

import re
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.model import sharding
from torchprior.tuning import counting


class Pattern(NamedTuple):
    kept: int
    size: int

    def __str__(self) -> str:
        return f"{self.kept}:{self.size}"

    @property
    def zeros(self) -> float:
        return 1 - self.kept / self.size


def parse(target: str) -> Pattern:
    found = re.fullmatch(r"\s*(\d{1,9})\s*:\s*(\d{1,9})\s*", target)
    if not found or not 0 < int(found[1]) < int(found[2]):
        raise ValueError(
            f"A target in words is 'N:M' with N from 1 to M - 1, such as '2:4' to keep 2 of every 4 weights, got "
            f"{target!r}. Give a share as a number."
        )
    return Pattern(int(found[1]), int(found[2]))


class Blocks:
    """A pattern laid over some terms, each given with the marks of its weights that must stay."""

    def __init__(self, pattern: Pattern, terms: Terms, chosen: dict[Term, Tensor]) -> None:
        self._pattern, entries = pattern, terms.catalogue().named
        self._dims = {term: _input_dim(entries[term.name][0].owners[0]) for term in chosen}
        if misfits := [term.name for term in chosen if not self._fits(term)]:
            raise ValueError(
                f"A target of '{pattern}' needs a LaplacePrior or ElasticNetPrior on matrices or kernels whose inputs "
                f"are a multiple of {pattern.size}, and are not sharded. Attach with exclude={misfits}."
            )
        crowded = counting.counts({term: self._of(term, chosen[term]).sum(-1) > pattern.kept for term in chosen})
        if names := [term.name for term, count in zip(chosen, crowded, strict=True) if count]:
            raise ValueError(
                f"A target of '{pattern}' is out of reach: in {names[0]!r}, more than {pattern.kept} weights of a "
                "block have a strength of 0, and must stay. Give them a strength, or leave it out with exclude=."
            )

    def _fits(self, term: Term) -> bool:
        shape, dim = list(term.param.shape), self._dims[term]
        sharded = dim in sharding.split_dims(term.param).values()
        return (
            len(shape) > 1
            and term.group_shape() == shape
            and not term.labelled
            and shape[dim] % self._pattern.size == 0
            and not sharded
        )

    def _of(self, term: Term, values: Tensor) -> Tensor:
        """Return a view in which the last dimension runs through a block."""
        inputs_last = values.movedim(self._dims[term], -1)
        return inputs_last.unflatten(-1, (inputs_last.shape[-1] // self._pattern.size, self._pattern.size))

    def protect(self, term: Term, ranks: Tensor) -> None:
        """Give the highest rank to the weights that each block keeps."""
        blocks = self._of(term, ranks)
        blocks.scatter_(-1, torch.topk(blocks, self._pattern.kept, sorted=False).indices, counting.HIGHEST)


def _input_dim(owner: nn.Module) -> int:
    """Transposed convolutions, and the ``Conv1D`` of transformers' GPT-2, store their inputs first."""
    return 0 if getattr(owner, "transposed", False) or type(owner).__name__ == "Conv1D" else 1
