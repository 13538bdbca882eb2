"""``SparsityTuner``: reaches a requested share of zeros, FLOPs or parameters in one run."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchprior.attachment import Priors, is_bound, terms_of
from torchprior.core.state import check_format
from torchprior.core.term import Term
from torchprior.core.terms import is_number, whole_number
from torchprior.tuning import cutting
from torchprior.tuning.group_cutter import GroupCutter
from torchprior.tuning.pattern import parse
from torchprior.tuning.weight_cutter import WeightCutter

ROUNDS = 8  # A late or early cut is large, and made in up to this many parts, each with a new ranking.
GRADIENTS = 10  # to read between two cuts. Even spacing can make it up to twice as many.
FORMAT = 2  # of the saved state
_KEYS = ("target", "step", "called", "finished", "shapes", "history")


class SparsityTuner:
    """Ends a run with the requested share of zeros under the sparse priors, from scratch or from trained weights.

    Over 75% of the steps it repeatedly cuts the weights that the loss needs least, and moves the others to make up
    for them. Meanwhile it scales the sparse priors to a small share of the data's gradient. Then it holds the exact
    count of zeros for good, and takes the L1 shrinkage off the rest. Smooth priors keep their strength throughout.

    Groups from ``groups=``, such as ``Channels``, are cut over 35% of the steps, and only those that are due to go
    are under the prior.

    Args:
        priors: With at least one sparse prior. They must be bound before the first step.
        target: The share of elements, or of groups under a group prior, that end at ``loc``. Or ``"2:4"``, or any
            ``"N:M"``, to keep N of every M weights along each layer's inputs.
        steps: The length of the run in optimizer steps. Call :meth:`step` after each, on every rank.
        counting: ``"zeros"``, or under ``groups=channels`` also ``"flops"`` or ``"parameters"``: ``target`` is then
            the share of those that ``shrink`` will remove, to within 0.01.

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

    def __init__(self, priors: Priors, target: float | str, *, steps: int, counting: str = "zeros") -> None:
        pattern = parse(target) if isinstance(target, str) else None
        if not pattern and not (is_number(target, 0) and 0 < float(target) < 1):
            raise ValueError(f"target is a share between 0 and 1, such as 0.9 for 90% zeros, or '2:4', got {target!r}.")
        if counting not in ("zeros", "flops", "parameters"):
            raise ValueError(f"counting is 'zeros', 'flops' or 'parameters', got {counting!r}.")
        if pattern and counting != "zeros":
            raise ValueError(f"A target of {target!r} is a pattern of zeros. Leave counting= out, or give a share.")
        self._priors, self._terms = priors, terms_of(priors)
        self._target, self._steps = pattern.zeros if pattern else float(target), whole_number("steps", steps)
        self._asked: float | str = str(pattern) if pattern else self._target  # as a saved state has it
        if counting != "zeros":
            self._asked = f"{self._target} of the {counting}"
        self._cutter: WeightCutter | GroupCutter
        if counting != "zeros" or (not pattern and any(term.labelled for term in self._terms)):
            self._cutter = GroupCutter(self._terms, self._target, counting)
        else:
            self._cutter = WeightCutter(self._terms, self._target, pattern)
        self._end = max(1, int(self._cutter.RAMP * self._steps))
        self._step = self._called = 0  # the optimizer's steps: so far, and when step() was last called
        self._skipping = self._finished = False
        self.history: list[dict[str, float]] = []
        self._terms.hand_to(self)

    @torch.no_grad()
    def step(self) -> None:
        """Cut, if the optimizer has taken enough steps since the last cut. Further calls change nothing."""
        if not is_bound(self._priors):
            raise RuntimeError("A penalty in the loss gives no zeros. Call priors.bind(optimizer) before training.")
        if self._terms.observer is not self:
            raise RuntimeError("A newer tuner has taken over these priors. Call step() on that one.")
        # Which of the ramp's cuts is due now, and which was at the last call.
        cuts = self._cutter.CUTS
        due, done = (min(cuts, step * cuts // self._end) for step in (self._step, self._called))
        if not self._finished and self._step > self._called and (due > done or due == cuts or not self.history):
            rounds = min(due - done, self._step - self._called, ROUNDS)
            self._cut(self._cutter.goal(1 - due / cuts), rounds, last=due == cuts)
        elif self._finished and all(term.held is None for term in self._terms):
            self.finish()  # The run was resumed from a state that has not held the zeros.
        self._called = self._step

    @torch.no_grad()
    def finish(self) -> None:
        """Cut to the target now and hold the zeros, as after early stopping. Once there, it changes no weight."""
        self._cut(self._target, ROUNDS, last=True)

    def _cut(self, goal: float, rounds: int, last: bool) -> None:
        sparsity, multiplier = self._cutter.cut(goal, self.history[-1]["goal"] if self.history else 0.0, rounds, last)
        if not (self._finished and self.history[-1]["goal"] == goal):
            self.history.append({"step": self._step, "sparsity": sparsity, "goal": goal, "multiplier": multiplier})
        self._finished = last

    @torch.no_grad()
    def _before_step(self, chosen: Iterable[Term], grad_scale: Tensor | None, skip: Tensor | None) -> None:
        if self._finished:
            return
        self._skipping = skip is not None and bool(skip)
        if self._skipping or self._step % max(1, self._end // (self._cutter.CUTS * GRADIENTS)):
            return
        dense = [term for term in cutting.with_groups(chosen) if _is_dense(term.param.grad)]
        self._cutter.observe(dense, grad_scale, uncut=not self.history)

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

    def _shapes(self) -> dict[str, list[int]]:
        return {term.name: term.group_shape() for term in self._terms if term.sparse}

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs beside ``priors.state_dict()``, as plain data."""
        return {
            "kind": "SparsityTuner",
            "format": FORMAT,
            "target": self._asked,
            "step": self._step,
            "called": self._called,
            "finished": self._finished,
            # torch.distributed.checkpoint stores a tuple whole. Of a list or dict it loads only the entries it has.
            "shapes": tuple(self._shapes().items()),
            "history": tuple(copy.deepcopy(self.history)),
            **self._cutter.state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved state. The run then goes on to this tuner's own ``target`` and ``steps``."""
        check_format(state, "SparsityTuner", FORMAT)
        if state["format"] == 1:
            state = self._from_format_1(state)
        check_format(state, "SparsityTuner", FORMAT, _KEYS)
        foreign = ValueError("This state is from other sparse priors. Nothing was loaded. Attach as in the saved run.")
        if dict(state["shapes"]) != self._shapes():
            raise foreign
        check_format(state, "SparsityTuner", FORMAT, self._cutter.KEYS)
        finished = state["finished"] and state["target"] == self._asked
        if not finished and state["step"] >= self._steps:
            raise ValueError(
                f"This state is from step {state['step']}, which leaves none of steps={self._steps} in which to reach "
                f"a target of {self._asked}. Nothing was loaded. Raise steps, or build the tuner as in the saved run."
            )
        if not self._cutter.load(state):
            raise foreign
        self._finished, self._step, self._called = finished, state["step"], state["called"]
        self.history = copy.deepcopy(list(state["history"]))

    def _from_format_1(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Format 1 has no target, and no gradients. It is done if its last cut left as many zeros as we want."""
        check_format(state, "SparsityTuner", 1, ("step", "history"))
        total = sum(map(cutting.groups_in, cutting.live(self._terms)))
        finished = any(round(row["goal"] * total) == round(self._target * total) for row in state["history"][-1:])
        added = {"called": state["step"], "share": (), "stated": self._cutter.state()["stated"], "sensitivities": {}}
        return {**state, **added, "target": self._target, "finished": finished}


def _is_dense(grad: Tensor | None) -> bool:
    return grad is not None and grad.layout == torch.strided  # The step itself refuses a sparse one.
