"""A posterior in a bound step: its gradient in closed form, and a limit on the steps of SGD where it is stiff."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from torchprior.core.plan import Plan
from torchprior.core.term import Term, linked
from torchprior.kernels.batch import Call, widened
from torchprior.optim import densities, optimizers
from torchprior.priors.posterior import Share, distances, joined, parted, precision_of


class Pull:
    """The terms that one precision ties together. Some may be frozen, or be stepped by another plan than this."""

    def __init__(self, terms: Sequence[Term], parts: Sequence, rows: Mapping[Term, int], by_kernel: bool) -> None:
        self._by_kernel = by_kernel
        self._parts: dict[Term, Any] = {t: t.placed()[t.parts.index(p)] for t, p in zip(terms, parts, strict=True)}
        self._rows = {term: rows[term] for term in terms if term in rows}

    def _gradients(self, call: Call) -> dict[Term, Tensor]:
        return {term: grad for term, row in self._rows.items() if (grad := call.grads[row]) is not None}

    def add_gradient(self, call: Call) -> None:
        if not self._by_kernel and (grads := self._gradients(call)):
            terms = [term for term in self._parts if term.param.requires_grad]
            parts, weights = [self._parts[term] for term in terms], [term.param for term in terms]
            d = distances(parts, weights)
            scale = call.scale.to(d.device) if isinstance(call.scale, Tensor) else call.scale
            slope = precision_of(parts, d).times(d, call.multiplier * parts[0].strength * scale)
            slopes = dict(zip(terms, parted(slope, weights), strict=True))
            densities.add(list(grads.values()), [slopes[term] for term in grads], call)

    def limit_step(self, rates: Mapping[Tensor, float], call: Call) -> None:
        if found := self._gradients(call):
            parts, grads = [self._parts[term] for term in found], list(found.values())
            precision = precision_of(parts, grads[0])
            rate = call.multiplier * parts[0].strength * max(rates[term.param] for term in found)
            if rate * precision.largest > 1:
                densities.add(grads, parted(precision.shortening(widened(joined(parts, grads)), rate), grads), call)


def pulls(terms: Iterable[Term], plan: Plan) -> list[Pull]:
    """Return those that reach a term of the plan."""
    sets = linked((term, part) for term in terms for part in term.parts if isinstance(part, Share))
    rows = {term: row for row, term in enumerate(plan.terms)}
    plain = {plan.terms[row] for row, part in plan.plain if isinstance(part, Share)}
    return [
        Pull(members, parts, rows, by_kernel=plain.isdisjoint(members))
        for members, parts in sets
        if not rows.keys().isdisjoint(members)
    ]


@torch.no_grad()
def add_gradients(found: Sequence[Pull], call: Call) -> None:
    for pull in found:
        pull.add_gradient(call)


@torch.no_grad()
def limit_steps(found: Sequence[Pull], optimizer: Optimizer, call: Call) -> None:
    """Shorten the whole gradient along the directions in which a step would overshoot the posterior's centre.

    Old data can outweigh the new many times, and SGD at its usual rate would then diverge. The gradient still
    vanishes where it did, so the optimum is the same.
    """
    inner = optimizers.algorithm(optimizer)
    if isinstance(inner, optim.ASGD) or ("momentum" in inner.defaults and not optimizers.normalises_steps(inner)):
        rates: dict[Tensor, float] = {}
        for group in optimizer.param_groups:
            rates |= dict.fromkeys(group["params"], float(group["lr"]))
        for pull in found:
            pull.limit_step(rates, call)
