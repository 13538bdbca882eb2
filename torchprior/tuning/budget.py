"""Chooses the groups whose loss costs least for what it saves, until a share of some total is gone."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

TOLERANCE = 0.01  # of the total, by which a target of FLOPs or parameters may be missed
ROUNDING = 1e-12  # far more than a share's rounding error, and far less than any group
_ZERO, _FORCED = -2.0, -1.0  # scores that come before all others


@dataclass(frozen=True)
class Budget:
    """All vectors have one entry per group, and are on the CPU. A score of infinity keeps a group."""

    cost: Callable[[Tensor], Tensor]  # of the model, differentiable in how much of each group is kept
    families: Tensor  # Each keeps one group at least.
    tolerance: float  # the share by which a target may be missed. The aim is to pass it by up to half of that.

    def share(self, gone: Tensor) -> float:
        """Return the share of the total that is saved without the groups marked as ``gone``."""
        return 1 - float(self.cost((~gone).double()) / self.cost(torch.ones_like(gone).double()))

    def spare(self, scores: Tensor) -> Tensor:
        """Mark the groups that may go: all with a finite score but the best of each family."""
        order = scores.argsort(stable=True)
        places, last = torch.arange(len(order), device="cpu"), self.families.new_zeros(int(self.families.max()) + 1)
        last.scatter_reduce_(0, self.families[order], places, "amax")  # where each family's best is in the order
        return scores.isfinite().index_fill_(0, order[last[self.families]], False)

    def choose(self, scores: Tensor, zero: Tensor, target: float) -> Tensor:
        """Mark the groups to be gone at ``target``. Those that are ``zero`` already go first."""
        scores = scores.masked_fill(zero & scores.isfinite(), _ZERO)
        spare = self.spare(scores)
        if -ROUNDING <= self.share(zero & spare) - target <= self.tolerance + ROUNDING:
            return zero & spare
        options = [self._fill(scores, spare, target)]
        if (left := spare & ~options[0]).any():
            # The next best group was too large to fit. It may be better to take it, and spare some small ones.
            saved, savings = self._savings(options[0])
            large = options[0] & (savings > target - saved) & (savings > self.tolerance) & (scores >= 0)
            large[(scores / savings).masked_fill(~left, math.inf).argmin()] = True
            options.append(self._fill(scores.masked_fill(large, _FORCED), spare, target))

        def miss_and_cost(gone: Tensor) -> tuple[float, float]:
            miss = max(abs(self.share(gone) - target), self.tolerance + ROUNDING)  # All within the tolerance are equal.
            return miss, float(scores[gone].clamp(min=0).sum())

        return min((self._topped_up(gone, scores, spare, target) for gone in options), key=miss_and_cost)

    def next_up(self, scores: Tensor, gone: Tensor, chosen: Tensor, goal: float) -> Tensor:
        """Mark what is ``gone``, and as many more of the ``chosen`` as it takes to come nearest to ``goal``."""
        (saved, savings), waiting = self._savings(gone), chosen & ~gone
        order = (scores / savings).masked_fill(~waiting, math.inf).argsort(stable=True)[: int(waiting.sum())]
        return gone.index_fill(0, order[savings[order].cumsum(0) - savings[order] / 2 <= goal - saved], True)

    def _fill(self, scores: Tensor, spare: Tensor, target: float) -> Tensor:
        """Mark as many of the ``spare`` groups as fit within ``target``, by their score for each unit saved."""
        gone = torch.zeros_like(spare)
        while True:
            saved, savings = self._savings(gone)
            room = target - saved + ROUNDING
            leeway = (scores < 0) * self.tolerance / 2  # for zeros and forced groups, which may pass the target
            if not (fitting := spare & ~gone & (savings > 0) & (savings <= room + leeway)).any():
                return gone
            ranks = torch.where(scores < 0, scores, scores / savings).masked_fill(~fitting, math.inf)
            turn = ranks == ranks.min() if ranks.min() < 0 else fitting
            order = ranks.argsort(stable=True)[: int(turn.sum())]
            # Each removal lowers what the others save, so look again at half way.
            gone[order[: max(1, int((savings[order].cumsum(0) <= room / 2).sum()))]] = True

    def _topped_up(self, gone: Tensor, scores: Tensor, spare: Tensor, target: float) -> Tensor:
        """Add one group to get past ``target``, if that ends near it or nearer."""
        saved, savings = self._savings(gone)
        short = target - saved
        near = spare & ~gone & (savings > 0) & (savings - short <= max(short, self.tolerance / 2))
        if short < ROUNDING or not near.any():
            return gone
        return gone.index_fill(0, scores.masked_fill(~near, math.inf).argmin(), True)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _savings(self, gone: Tensor) -> tuple[float, Tensor]:
        """Return the share of the total that is saved, and what each group would add to it."""
        kept = (~gone).double().requires_grad_()
        left = self.cost(kept) / self.cost(torch.ones_like(kept))
        return 1 - left.item(), torch.autograd.grad(left, kept)[0]
