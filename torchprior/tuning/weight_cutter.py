"""What ``SparsityTuner`` does to groups that each lie in one tensor: single weights, or slices along a ``dim``."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.model import sharding
from torchprior.tuning import counting, cutting, normalised, steering
from torchprior.tuning.pattern import Blocks, Pattern
from torchprior.tuning.sensitivity import Sensitivity, block_size


class WeightCutter:
    RAMP = 0.75  # of the steps. The rest is for the remaining weights to recover.
    CUTS = 50  # along the ramp. Twice as many did no better.
    KEYS = ("share", "stated", "sensitivities")

    def __init__(self, terms: Terms, target: float, pattern: Pattern | None) -> None:
        self._terms, self._target, self._pattern = terms, target, pattern
        self._blocks()
        self._share = steering.Share()
        self._stated = steering.largest_strength(self._cuttable())  # A resumed run may be built with other strengths.
        self._block = block_size([term.param.shape for term in cutting.with_groups(terms)])
        self._sensitivities: dict[Term, Sensitivity] = {}

    def goal(self, left: float) -> float:
        """Return the share of zeros to cut to, given the share of the ramp that is left."""
        goal, final = self._target * (1 - left**3), 1 - self._target
        if left and self._prior_leads():
            # The prior has done the easy part early. Spread the hard part over more steps, by falling in proportion.
            return max(goal, 1 - final ** (1 - left**2))
        return goal

    def _prior_leads(self) -> bool:
        """Say whether the prior alone has given all the zeros that it may, as it does from scratch at a high rate."""
        return self._share.reached <= steering.least_density(self._target)

    def observe(self, chosen: Iterable[Term], grad_scale: Tensor | None, uncut: bool) -> None:
        """Read the gradients of ``chosen``. ``uncut`` says that no cut has set the strengths yet."""
        sensitivities = self._sensitivities_of(chosen)
        for term, sensitivity in sensitivities.items():
            sensitivity.observe(self._gradient(term, sensitivity.count < normalised.TRIES), grad_scale)
        if uncut and (new := {term: found for term, found in sensitivities.items() if found.count == 1}):
            steering.restrain(self._terms, new, steering.largest_strength(self._cuttable()))

    def _gradient(self, term: Term, is_early: bool) -> Tensor:
        """Return the whole gradient as the costs of cuts should see it, and note if the term is normalised."""
        param, known = term.param, self._share.normalised
        grad = sharding.gathered(sharding.local_gradient(param).detach(), param, param.shape)
        if term.name not in known and not is_early:
            return grad
        w = sharding.gathered(sharding.local(param), param, param.shape)
        if term.name not in known:
            if not normalised.is_normalised(w, grad):
                return grad
            self._share = self._share._replace(normalised=(*known, term.name))
        return normalised.calmed(w, grad)

    def cut(self, goal: float, earlier: float, rounds: int, last: bool) -> tuple[float, float]:
        """Go from the ``earlier`` goal to this one. Return the share reached, and the factor on the strengths."""
        blocks, terms = self._blocks(), self._cuttable()
        sensitivities, unit = self._sensitivities_of(terms), steering.largest_strength(terms)
        balances = steering.weigh(sensitivities, unit)
        total = sum(map(cutting.groups_in, terms))
        zeros = total - sum(balance.nonzero for balance in balances.values())
        self._share = self._share.after(1 - zeros / total, earlier, self._target)
        level = min(steering.level_at(self._share.value(balances), balances), self._share.most)
        if leads := self._prior_leads():
            # The few weights that are left have large gradients, and a share of those would shrink them too hard.
            self._share = self._share._replace(most=level)
        # Where the prior leads, a weight's size shows its worth, and the optimizer soon makes up for a small cut.
        by_size = leads and rounds <= 1 and not last

        wanted = round(goal * total)
        if wanted > zeros:
            for left in range(rounds - 1, 0, -1):
                count = wanted - (wanted - zeros) * left**2 // rounds**2
                cutting.cut(sensitivities, count, self._target, blocks)
        for term, cut in cutting.cut(sensitivities, wanted, self._target, blocks, by_size).items():
            if last:
                cutting.revive(term, cut)
            self._terms.hold(term, cut if last else None)
            free = last or steering.is_thin(term, balances[term], self._target)
            steering.set_level(self._terms, term, 0.0 if free else min(level, steering.ceiling(balances[term])), unit)
            sensitivities[term].fade()
        return goal if last else max(goal, zeros / total), level / self._stated

    def _blocks(self) -> Blocks | None:
        if self._pattern is None:
            return None
        return Blocks(self._pattern, self._terms, {term: cutting.exempt(term) for term in cutting.live(self._terms)})

    def _cuttable(self) -> list[Term]:
        """Return the terms that count now, after checking that they can reach the target."""
        terms = cutting.live(self._terms)
        total, exempt = sum(map(cutting.groups_in, terms)), counting.counts({t: cutting.exempt(t) for t in terms})
        least = sum(max(cutting.floor_of(term, self._target), n) for term, n in zip(terms, exempt, strict=True))
        if total - round(self._target * total) < least or sum(exempt) == total:
            raise ValueError(
                f"A target of {self._target} is out of reach: {least} of the {total} weights or groups must stay, "
                "to keep each layer alive or because their strength is 0. Lower it, or give them a strength."
            )
        return terms

    def _sensitivities_of(self, terms: Iterable[Term]) -> dict[Term, Sensitivity]:
        found = {term: self._sensitivities.get(term) or Sensitivity(term.param, self._block) for term in terms}
        for term, sensitivity in found.items():
            sensitivity.follow(term.param)
        self._sensitivities |= found
        return found

    def state(self) -> dict[str, Any]:
        sensitivities = self._sensitivities_of(cutting.with_groups(self._terms))
        return {
            "share": tuple(self._share),
            "stated": self._stated,
            "sensitivities": {term.name: each.state() for term, each in sensitivities.items()},
        }

    def load(self, state: Mapping[str, Any]) -> bool:
        """Take over a state that fits, and say whether it did."""
        saved = state["sensitivities"]
        fresh = {term: Sensitivity(term.param, self._block) for term in cutting.with_groups(self._terms)}
        if not all(each.fits(saved[term.name]) for term, each in fresh.items() if term.name in saved):
            return False
        for term, sensitivity in fresh.items():
            if term.name in saved:
                sensitivity.load(saved[term.name])
        self._sensitivities, self._share, self._stated = fresh, steering.Share(*state["share"]), state["stated"]
        return True
