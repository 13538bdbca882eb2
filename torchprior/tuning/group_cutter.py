"""What ``SparsityTuner`` does to the groups that ``groups=`` makes, such as ``Channels``."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from torchprior.core.grouping import Grouping, groupings
from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.tuning import cutting, steering
from torchprior.tuning.budget import ROUNDING
from torchprior.tuning.sensitivity import UNSEEN, largest_block
from torchprior.tuning.slice_costs import SliceCosts
from torchprior.tuning.tally import Tally, channels_of

BLOCK = 512  # slices at most that can stand in for each other. The arithmetic per weight grows in proportion.
PULL = 0.3  # of the data's gradient: the prior's force on the groups that are due to go, so that others take over
TINY = 1e-100


class GroupCutter:
    RAMP = 0.35  # of the steps. A narrower network has more to learn anew than a sparser one.
    CUTS = 25  # along the ramp. Twice as many did no better.
    KEYS = ("stated", "slices")

    def __init__(self, terms: Terms, target: float, counting: str) -> None:
        self._terms, self._target, self._counting = terms, target, counting
        self._stated = float(Tally(terms, target, counting).stated.max())  # A resumed run may be built with others.
        chosen = [term for term in cutting.with_groups(terms) if term.labelled]
        widths = [math.prod(term.group_shape()) for term in chosen]
        # Each term has two matrices. Together they get a number per weight.
        self._block = largest_block(widths * 2, sum(term.param.numel() for term in chosen), BLOCK)
        self._slices = {term: SliceCosts(term, self._block) for term in chosen}

    def goal(self, left: float) -> float:
        """Return the share to cut to, given the share of the ramp that is left."""
        return self._target * (1 - left**3)

    def observe(self, chosen: Iterable[Term], grad_scale: Tensor | None, uncut: bool) -> None:
        """Read the gradients of ``chosen``. ``uncut`` says that no cut has set the strengths yet."""
        for grouping in groupings(term for term in chosen if term.labelled):
            found = self._of(grouping)
            slopes = grouping.sums(each.observe(grad_scale, _compensates(grouping)) for each in found)
            for term, each, costs in zip(grouping.terms, found, grouping.spread(slopes.square()), strict=True):
                each.costs += costs
                if uncut and each.count == 1:  # One step under too strong a prior can ruin the weights.
                    self._terms.set_strength(term, term.centred, 0.0)

    def cut(self, goal: float, earlier: float, rounds: int, last: bool) -> tuple[float, float]:
        """Cut to ``goal``. Return the share reached, and the largest factor on the strengths."""
        tally = Tally(self._terms, self._target, self._counting)
        budget, norms = tally.budget, tally.collect(Grouping.norms)
        costs = tally.collect(lambda grouping: grouping.common([each.costs for each in self._of(grouping)]))
        squares = tally.collect(lambda grouping: grouping.sums(each.mean_squares() for each in self._of(grouping)))
        if not (norms + costs + squares).isfinite().all():
            raise RuntimeError(steering.DIVERGED)
        # Groups on which no gradient has been seen rank by their size.
        scores = costs + (UNSEEN * costs.mean() + TINY) * (norms / (norms.mean() + TINY)).square()
        scores = scores.masked_fill(tally.stated == 0, math.inf)

        due = budget.choose(scores, norms == 0, tally.target)
        gone = due if last else budget.next_up(scores, due & (norms == 0), due, goal)
        levels = (due & ~gone) * PULL * squares.sqrt()
        strengths = levels * (tally.stated / tally.stated.max()) / max(1, self._terms.multiplier)
        for grouping, own in zip(tally.groupings, tally.places, strict=True):
            self._apply(grouping, gone[own], (~gone & (norms > 0))[own], strengths[own], last)
        share = budget.share(gone)
        if last and abs(share - tally.target) > budget.tolerance + ROUNDING:
            warnings.warn(
                f"SparsityTuner has removed {share:.1%} of the {self._counting}, where the target is "
                f"{self._target:.1%}: this model's channels are too few and large to come closer.",
                stacklevel=4,  # the user's call of step() or finish()
            )
        return share, float(levels.max()) / self._stated

    def _apply(self, grouping: Grouping, gone: Tensor, kept: Tensor, strengths: Tensor, last: bool) -> None:
        """Groups that are neither ``gone`` nor ``kept`` are zeros beyond the target."""
        spread = grouping.spread(gone, False), grouping.spread(kept, True), grouping.spread(strengths.float())
        for term, each, cut, others, strength in zip(grouping.terms, self._of(grouping), *spread, strict=True):
            if _compensates(grouping):
                each.compensate(cut, others)
            if last:
                cutting.revive(term, cut | others)
            self._terms.hold(term, cut)
            self._terms.set_strength(term, term.centred, strength)
            each.fade()

    def _of(self, grouping: Grouping) -> list[SliceCosts]:
        for term in grouping.terms:
            if term not in self._slices:  # It was added after the tuner was built.
                self._slices[term] = SliceCosts(term, self._block)
            self._slices[term].follow()
        return [self._slices[term] for term in grouping.terms]

    def state(self) -> dict[str, Any]:
        return {"stated": self._stated, "slices": {term.name: each.state() for term, each in self._slices.items()}}

    def load(self, state: Mapping[str, Any]) -> bool:
        """Take over a state that fits, and say whether it did."""
        fresh = {term: SliceCosts(term, self._block) for term in self._slices}
        if not all(each.fits(state["slices"][term.name]) for term, each in fresh.items()):
            return False
        for term, each in fresh.items():
            each.load(state["slices"][term.name])
        self._slices, self._stated = fresh, state["stated"]
        return True


def _compensates(grouping: Grouping) -> bool:
    """Each reader of a channel makes up for its own loss. Other groups over several tensors would do so twice."""
    return len(grouping.terms) == 1 or channels_of(grouping) is not None
