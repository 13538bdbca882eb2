"""``SparsityTuner``: reaches a requested share of zeros in one run."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchprior.attachment import Priors, is_bound, terms_of
from torchprior.core.state import check_format
from torchprior.core.term import Term
from torchprior.core.terms import is_number, whole_number
from torchprior.model import sharding
from torchprior.tuning import counting, cutting, steering
from torchprior.tuning.sensitivity import Sensitivity, block_size

RAMP = 0.75  # of the steps. The rest is for the remaining weights to recover.
CUTS = 50  # along the ramp. Twice as many did no better.
ROUNDS = 8  # A late or early cut is large, and made in up to this many parts, each with a new ranking.
GRADIENTS = 10  # to read between two cuts. Even spacing can make it up to twice as many.
FORMAT = 2  # of the saved state
_KEYS = ("target", "step", "called", "finished", "share", "stated", "shapes", "history", "sensitivities")


class SparsityTuner:
    """Ends a run with the requested share of zeros under the sparse priors, from scratch or from trained weights.

    Over 75% of the steps it repeatedly cuts the weights that the loss needs least, and moves the others to make up
    for them. Meanwhile it scales the sparse priors to a small share of the data's gradient. Then it holds the exact
    count of zeros for good, and takes the L1 shrinkage off the rest. Smooth priors keep their strength throughout.

    Args:
        priors: With at least one sparse prior. They must be bound before the first step.
        target: The share of elements, or of groups under a group prior, that end at ``loc``.
        steps: The length of the run in optimizer steps. Call :meth:`step` after each, on every rank.

    Attributes:
        history: A dict per cut: ``step``, ``sparsity``, ``goal``, and the ``multiplier`` on the stated strengths.

    Example:
        >>> from torchprior import LaplacePrior, attach
        >>> model, x = torch.nn.Linear(10, 1, bias=False), torch.randn(100, 10)
        >>> optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        >>> priors = attach(model, LaplacePrior(strength=0.01))
        >>> handle = priors.bind(optimizer)
        >>> tuner = SparsityTuner(priors, 0.8, steps=200)
        >>> for step in range(200):
        ...     optimizer.zero_grad()
        ...     (model(x)[:, 0] - x[:, 3] + x[:, 7]).square().mean().backward()
        ...     optimizer.step()
        ...     tuner.step()
        >>> model.weight[0].nonzero().flatten()
        tensor([3, 7])
    """

    def __init__(self, priors: Priors, target: float, *, steps: int) -> None:
        if not (is_number(target, 0) and 0 < target < 1):
            raise ValueError(f"target is a share between 0 and 1, such as 0.9 for 90% zeros, got {target!r}.")
        self._priors, self._terms = priors, terms_of(priors)
        self._target, self._steps = float(target), whole_number("steps", steps)
        self._end = max(1, int(RAMP * self._steps))
        self._step = self._called = 0  # the optimizer's steps: so far, and when step() was last called
        self._skipping = self._finished = False
        self._share = steering.Share()
        self._stated = steering.largest_strength(self._cuttable())  # A resumed run may be built with other strengths.
        self._block = block_size([term.param.shape for term in self._sparse()])
        self._sensitivities: dict[Term, Sensitivity] = {}
        self.history: list[dict[str, float]] = []
        self._terms.observer = self

    @torch.no_grad()
    def step(self) -> None:
        """Cut, if the optimizer has taken enough steps since the last cut. Further calls change nothing."""
        if not is_bound(self._priors):
            raise RuntimeError("A penalty in the loss gives no zeros. Call priors.bind(optimizer) before training.")
        if self._terms.observer is not self:
            raise RuntimeError("A newer SparsityTuner has taken over these priors. Call step() on that one.")
        # Which of the ramp's cuts is due now, and which was at the last call.
        due, done = (min(CUTS, step * CUTS // self._end) for step in (self._step, self._called))
        if not self._finished and self._step > self._called and (due > done or due == CUTS or not self.history):
            rounds = min(due - done, self._step - self._called, ROUNDS)
            self._cut(self._goal(1 - due / CUTS), rounds, last=due == CUTS)
        elif self._finished and all(term.held is None for term in self._terms):
            self.finish()  # The run was resumed from a state that has not held the zeros.
        self._called = self._step

    @torch.no_grad()
    def finish(self) -> None:
        """Cut to the target now and hold the zeros, as after early stopping. Once there, it changes no weight."""
        self._cut(self._target, ROUNDS, last=True)

    def _goal(self, left: float) -> float:
        """Return the share of zeros to cut to, given the share of the ramp that is left."""
        goal, final = self._target * (1 - left**3), 1 - self._target
        if left and self._share.reached <= steering.least_density(self._target):
            # The prior has done the easy part early. Spread the hard part over more steps, by falling in proportion.
            return max(goal, 1 - final ** (1 - left**2))
        return goal

    def _cut(self, goal: float, rounds: int, last: bool) -> None:
        terms = self._cuttable()
        sensitivities, unit = self._sensitivities_of(terms), steering.largest_strength(terms)
        balances = steering.weigh(sensitivities, unit)
        total = sum(map(cutting.groups_in, terms))
        zeros = total - sum(balance.nonzero for balance in balances.values())
        earlier = self.history[-1]["goal"] if self.history else 0.0
        self._share = self._share.after(1 - zeros / total, earlier, self._target)
        level = steering.level_at(self._share.value, balances)

        wanted = round(goal * total)
        if wanted > zeros:
            for left in range(rounds - 1, 0, -1):
                cutting.cut(sensitivities, wanted - (wanted - zeros) * left**2 // rounds**2, self._target)
        for term, cut in cutting.cut(sensitivities, wanted, self._target).items():
            if last:
                cutting.revive(term, cut)
            self._terms.hold(term, cut if last else None)
            free = last or steering.is_thin(term, balances[term], self._target)
            steering.set_level(self._terms, term, 0.0 if free else min(level, steering.ceiling(balances[term])), unit)
            sensitivities[term].fade()
        if not (self._finished and self.history[-1]["goal"] == goal):
            sparsity = goal if last else max(goal, zeros / total)
            row = {"step": self._step, "sparsity": sparsity, "goal": goal, "multiplier": level / self._stated}
            self.history.append(row)
        self._finished = last

    @torch.no_grad()
    def _before_step(self, chosen: Iterable[Term], grad_scale: Tensor | None, skip: Tensor | None) -> None:
        if self._finished:
            return
        self._skipping = skip is not None and bool(skip)
        if self._skipping or self._step % max(1, self._end // (CUTS * GRADIENTS)):
            return
        sensitivities = self._sensitivities_of(t for t in chosen if _has_groups(t) and _is_dense(t.param.grad))
        for term, sensitivity in sensitivities.items():
            grad = sharding.gathered(sharding.local_gradient(term.param).detach(), term.param, term.param.shape)
            sensitivity.observe(grad, grad_scale)
        if not self.history and (new := {t: found for t, found in sensitivities.items() if found.count == 1}):
            steering.restrain(self._terms, new, steering.largest_strength(self._cuttable()))

    def _after_step(self) -> None:
        skipped, self._skipping = self._skipping, False
        self._step += not skipped
        # A longer gap could step over the whole time from the last cut to the end of the run.
        if not self._finished and self._step - self._called > (longest := max(1, self._steps - self._end)):
            raise RuntimeError(
                f"SparsityTuner.step() has not been called for more than {longest} of the run's {self._steps} "
                "optimizer steps, so the target could be missed. Call it after each optimizer.step(), and give "
                "steps= in optimizer steps, not epochs."
            )

    def _sparse(self) -> list[Term]:
        return list(filter(_has_groups, self._terms))

    def _cuttable(self) -> list[Term]:
        """Return the terms that count now, after checking that they can reach the target."""
        terms = list(filter(_has_groups, self._terms.live()))
        if not terms:
            raise ValueError(
                "SparsityTuner needs a sparse prior on trainable parameters: a LaplacePrior, ElasticNetPrior or "
                "GroupLaplacePrior."
            )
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

    def _shapes(self) -> dict[str, list[int]]:
        return {term.name: term.group_shape() for term in self._terms if term.sparse}

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs beside ``priors.state_dict()``, as plain data."""
        return {
            "kind": "SparsityTuner",
            "format": FORMAT,
            "target": self._target,
            "step": self._step,
            "called": self._called,
            "finished": self._finished,
            "share": tuple(self._share),
            "stated": self._stated,
            # torch.distributed.checkpoint stores a tuple whole. Of a list or dict it loads only the entries it has.
            "shapes": tuple(self._shapes().items()),
            "history": tuple(copy.deepcopy(self.history)),
            "sensitivities": {term.name: s.state() for term, s in self._sensitivities_of(self._sparse()).items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved state. The run then goes on to this tuner's own ``target`` and ``steps``."""
        check_format(state, "SparsityTuner", FORMAT)
        if state["format"] == 1:
            state = self._from_format_1(state)
        check_format(state, "SparsityTuner", FORMAT, _KEYS)
        fresh = {term: Sensitivity(term.param, self._block) for term in self._sparse()}
        saved = state["sensitivities"]
        if dict(state["shapes"]) != self._shapes() or not all(
            each.fits(saved[term.name]) for term, each in fresh.items() if term.name in saved
        ):
            raise ValueError("This state is from other sparse priors. Nothing was loaded. Attach as in the saved run.")
        finished = state["finished"] and state["target"] == self._target
        if not finished and state["step"] >= self._steps:
            raise ValueError(
                f"This state is from step {state['step']}, which leaves none of steps={self._steps} in which to reach "
                f"a target of {self._target}. Nothing was loaded. Raise steps, or build the tuner as in the saved run."
            )
        for term, sensitivity in fresh.items():
            if term.name in saved:
                sensitivity.load(saved[term.name])
        self._sensitivities, self._finished = fresh, finished
        self._step, self._called = state["step"], state["called"]
        self._share, self._stated = steering.Share(*state["share"]), state["stated"]
        self.history = copy.deepcopy(list(state["history"]))

    def _from_format_1(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Format 1 has no target, and no gradients. It is done if its last cut left as many zeros as we want."""
        check_format(state, "SparsityTuner", 1, ("step", "history"))
        total = sum(map(cutting.groups_in, self._cuttable()))
        finished = any(round(row["goal"] * total) == round(self._target * total) for row in state["history"][-1:])
        added = {"called": state["step"], "share": (), "stated": self._stated, "sensitivities": {}}
        return {**state, **added, "target": self._target, "finished": finished}


def _has_groups(term: Term) -> bool:
    return term.sparse is not None and term.param.numel() > 0


def _is_dense(grad: Tensor | None) -> bool:
    return grad is not None and grad.layout == torch.strided  # The step itself refuses a sparse one.
