"""What the gradients have shown of one term's labelled slices: what a cut costs, and how to make up for it."""

from typing import Any

import torch
from torch import Tensor

from torchprior.core.term import Term
from torchprior.kernels.batch import widened
from torchprior.priors.values import outlasting
from torchprior.tuning.redundancy import Redundancy

MEMORY = 0.9  # What is left of the sums after each cut. They then span about 100 gradients.


class SliceCosts:
    """``costs`` and ``squares`` have a value per slice, summed over ``count`` gradients."""

    @outlasting()
    def __init__(self, term: Term, block: int) -> None:
        assert term.labelled is not None
        self._term, self.count = term, 0.0
        self.redundancy = Redundancy(term.param, term.labelled.dim, block)
        self.costs = self.redundancy.moments.new_zeros(term.group_shape())  # of cutting the slice's whole group
        self.squares = torch.zeros_like(self.costs)  # of the slice's gradient

    @outlasting()
    def follow(self) -> None:
        """Move to wherever the weights now are."""
        self.redundancy.follow(self._term.param)
        self.costs, self.squares = self.costs.to(self.redundancy.moments), self.squares.to(self.redundancy.moments)

    def observe(self, grad_scale: Tensor | None, compensated: bool) -> Tensor:
        """Take in the term's gradient, and return the loss's slope along the cut of each slice."""
        w: Any = self._term.param
        grad = widened(w.grad) if grad_scale is None else widened(w.grad) / grad_scale.to(w.device)
        self.squares += grad.square().sum_to_size(self.squares.shape)
        self.count += 1
        with torch.autocast(w.device.type, enabled=False):
            return (w * (self.redundancy.observe(grad) if compensated else grad)).sum_to_size(self.costs.shape)

    def compensate(self, cut: Tensor, kept: Tensor) -> None:
        """Move the ``kept`` slices to make up for the ``cut`` ones."""
        w, part = self._term.param, self._term.placed()[self._term.centred]
        with torch.autocast(w.device.type, enabled=False):
            w.add_(self.redundancy.compensation(widened(w), cut, kept))
            self.redundancy.update(part.groups.labels, kept, MEMORY)  # type: ignore[attr-defined]

    def mean_squares(self) -> Tensor:
        return self.squares / max(self.count, 1)

    def fade(self) -> None:
        self.costs *= MEMORY
        self.squares *= MEMORY
        self.count *= MEMORY

    def state(self) -> dict[str, Any]:
        sums = {"costs": self.costs.clone(), "squares": self.squares.clone(), "count": self.count}
        return sums | self.redundancy.state()

    def fits(self, state: dict[str, Any]) -> bool:
        return state["moments"].shape == self.redundancy.moments.shape

    def load(self, state: dict[str, Any]) -> None:
        self.redundancy.load(state)
        self.costs.copy_(state["costs"])
        self.squares.copy_(state["squares"])
        self.count = state["count"]
