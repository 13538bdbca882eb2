"""``SparsityTuner``: reaches a requested share of zeros in one run."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchprior.attachment import Priors, is_bound, terms_of
from torchprior.core.state import check_format
from torchprior.core.term import Term
from torchprior.core.terms import is_number, whole_number
from torchprior.priors.values import tensor_like
from torchprior.tuning import ranks
from torchprior.tuning.cutting import choose, pull_on, sizes_of, strength_of

RAMP, STEER, END = 0.175, 0.25, 0.8  # shares of the steps: see _goal
UPDATES = 150
ALONE = 0.95  # The prior alone is steered to this share of the target. More would shrink the rest too hard.
WAITING = 1e-6  # the multiplier until a step has shown how hard the data pull
START = 0.2  # the first strength, against the data's mean pull
GAIN, RISE, FALL = 0.3, 0.15, 0.5  # the feedback on the multiplier's logarithm, and its limits
FLOOR = 0.05  # Each tensor keeps at least this share of the requested density.
FORMAT = 1  # of the saved state


class SparsityTuner:
    """Ends a run with the requested share of zeros under the sparse priors, whatever their starting strength.

    For 25% of the steps it steers ``priors.multiplier`` until the prior alone has done most of the work. Up to
    80% it also cuts the smallest weights, which the data may bring back. Then it cuts to the exact count, holds
    those zeros for good, takes the L1 shrinkage off the other weights and restores the multiplier. Gaussian and
    other smooth priors keep their strength throughout.

    Args:
        priors: With at least one sparse prior. They must be bound before the first step.
        target: The share of elements, or of groups under a group prior, that end at ``loc``.
        steps: The length of the run. Call :meth:`step` after each optimizer step, on every rank.

    Attributes:
        history: A dict per update: ``step``, ``sparsity``, ``goal`` and ``multiplier``.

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
        self._priors, self._attached = priors, terms_of(priors)
        self._target, self._steps, self._step = float(target), whole_number("steps", steps), 0
        self.history: list[dict[str, float]] = []
        ranks.refuse_shards(self._attached, "SparsityTuner")
        self._terms()
        if not self._attached.multiplier:
            raise ValueError("SparsityTuner steers the multiplier and does its own warm-up. Leave it above 0.")
        for term in self._terms():
            self._attached.hold(term, None)
        self._stated = self._largest()  # A resumed run may have been built with other strengths.
        self._set_gain(WAITING)

    def _terms(self) -> list[Term]:
        """Return the terms that count, after checking that they can reach the target."""
        terms = [term for term in self._attached.live() if term.sparse and term.param.numel()]
        if not terms:
            raise ValueError(
                "SparsityTuner needs a sparse prior on trainable parameters: a LaplacePrior, ElasticNetPrior or "
                "GroupLaplacePrior."
            )
        total = sum(math.prod(term.group_shape()) for term in terms)
        least = sum(max(self._floor(term), int((strength_of(term) == 0).sum())) for term in terms)
        if total - round(self._target * total) < least:
            raise ValueError(
                f"A target of {self._target} is out of reach: {least} of the {total} weights or groups must stay, "
                "to keep each layer alive or because their strength is 0. Lower it, or give them a strength."
            )
        return terms

    def _floor(self, term: Term) -> int:
        count = math.prod(term.group_shape())
        return 0 if count == 1 and term.param.ndim < 2 else math.ceil(FLOOR * (1 - self._target) * count)

    def _largest(self) -> float:
        return max(
            float(torch.as_tensor(t.stated[t.centred].strength, dtype=torch.double).max()) for t in self._terms()
        )

    def _set_gain(self, gain: float) -> None:
        """Make the sparse priors act at ``gain`` times their stated strengths."""
        level, largest = gain * self._stated / self._attached.multiplier, self._largest()
        for term in self._terms():
            self._attached.set_strength(term, term.centred, term.stated[term.centred].strength / largest * level)

    @torch.no_grad()
    def step(self) -> None:
        """Count an optimizer step, and update the multiplier and the zeros if it is time."""
        if not is_bound(self._priors):
            raise RuntimeError("A penalty in the loss gives no zeros. Call priors.bind(optimizer) before training.")
        step, end = self._step + 1, max(1, int(END * self._steps))
        if step <= end and (step == 1 or (end - step) % max(1, end // UPDATES) == 0):
            self._update(step, last=step == end)
        self._step = step

    def _update(self, step: int, last: bool) -> None:
        terms = self._terms()
        sizes = [sizes_of(term, term.distance()) for term in terms]
        if not all(size.isfinite().all() for size in sizes):
            raise RuntimeError("The weights are not finite: training has diverged. Lower the learning rate.")
        total, counts = sum(size.numel() for size in sizes), [int(size.count_nonzero()) for size in sizes]
        goal, cutting = self._goal(END if last else step / self._steps)
        density = max(sum(counts), 1) / total
        gain = self._steered(terms, density / goal, cutting)
        protected = [self._protected(term, size) for term, size in zip(terms, sizes, strict=True)]
        if cutting:
            cuts = choose(terms, sizes, protected, round((1 - goal) * total))
            for term, size, cut in zip(terms, sizes, cuts, strict=True):
                loc = tensor_like(term.placed()[term.centred].loc, term.param)
                term.param.copy_(torch.where(cut, loc, term.param))
                if last:
                    self._attached.hold(term, cut)
                    # Where the prior has overshot, the zeros that are set free must leave loc, gradient or not.
                    term.param.copy_(torch.where(~cut & (size == 0), loc + 1e-4 * size.max(), term.param))
            density = goal if last else min(density, goal)
        self.history.append({"step": step, "sparsity": 1 - density, "goal": 1 - goal, "multiplier": gain})
        self._set_gain(0.0 if last else gain)
        # The weights that keep a layer alive lose their prior once few others are left.
        for term, count, safe in zip(terms, counts, protected, strict=True):
            if count < 4 * self._floor(term) and not last:
                self._attached.set_strength(term, term.centred, term.parts[term.centred].strength * ~safe.cpu())

    def _steered(self, terms: list[Term], excess: float, cutting: bool) -> float:
        """Return the next gain, given the density over the goal. Once cutting has begun, it only falls."""
        stated = sum(float(strength_of(term).sum()) for term in terms) * self._stated / self._largest()
        if not self.history:
            return START * sum(float(pull_on(term).sum()) for term in terms) / stated or WAITING
        now = max(float(torch.as_tensor(term.parts[term.centred].strength).max()) for term in terms)
        gain = self._attached.multiplier * now / self._stated
        return gain * math.exp(max(-FALL, min(GAIN * math.log(excess), 0 if cutting else RISE)))

    def _goal(self, progress: float) -> tuple[float, bool]:
        """Return the density that is wanted now, and whether to cut to it."""
        final = 1 - self._target
        loose = 1 - ALONE * self._target
        if progress < STEER:
            return loose + (1 - loose) * max(0, 1 - progress / RAMP) ** 3, False
        return final * (loose / final) ** (((END - progress) / (END - STEER)) ** 2), True

    def _protected(self, term: Term, size: Tensor) -> Tensor:
        """Mark what must not be cut: the largest few of the tensor, and all that have no prior."""
        safe = torch.zeros(size.shape, dtype=torch.bool, device=size.device)
        safe.view(-1)[size.flatten().topk(self._floor(term), sorted=False).indices] = True
        return safe | (strength_of(term) == 0)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs beside ``priors.state_dict()``, as plain data."""
        return {
            "kind": "SparsityTuner",
            "format": FORMAT,
            "step": self._step,
            "stated": self._stated,
            "shapes": self._shapes(),
            "history": copy.deepcopy(self.history),
        }

    def _shapes(self) -> dict[str, list[int]]:
        return {term.name: term.group_shape() for term in self._attached if term.sparse}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved state, and put the priors back as it had set them."""
        check_format(state, "SparsityTuner", FORMAT, ("step", "shapes", "history"))
        if state["shapes"] != self._shapes():
            raise ValueError("This state is from other sparse priors. Nothing was loaded. Attach as in the saved run.")
        self._stated = state.get("stated", self._stated)
        self._step, self.history = state["step"], copy.deepcopy(state["history"])
