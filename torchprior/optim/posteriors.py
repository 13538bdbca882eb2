"""A posterior in a bound step: its gradient in closed form, and a limit on the steps of SGD where it is stiff."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from torchprior.core.plan import Plan
from torchprior.core.term import Term, linked
from torchprior.kernels.batch import Call, widened
from torchprior.optim import densities, optimizers
from torchprior.priors.posterior import Share, distances, joined, precision_of


@torch.no_grad()
def add_gradients(terms: Iterable[Term], plan: Plan, call: Call) -> None:
    """Add to the plan's gradients. Linked weights count wherever in ``terms`` they are, as in another optimizer."""
    if not (grads := _gradients(plan, call)):
        return
    for members, parts in _shares(term for term in terms if term.param.requires_grad):
        if any(term in grads for term in members):
            d = distances(parts, [term.param for term in members])
            slope = precision_of(parts, d).times(d)
            scale = call.scale.to(d.device) if isinstance(call.scale, Tensor) else call.scale
            _add(members, grads, slope.mul_(call.multiplier * parts[0].strength * scale), call)


@torch.no_grad()
def limit_steps(optimizer: Optimizer, plan: Plan, call: Call) -> None:
    """Shorten the whole gradient along the directions in which a step would overshoot the posterior's centre.

    Old data can outweigh the new many times, and SGD at its usual rate would then diverge. The gradient still
    vanishes where it did, so the optimum is the same.
    """
    if not (grads := _gradients(plan, call)) or not _steps_by_the_gradient(optimizer):
        return
    rates = {param: group["lr"] for group in optimizer.param_groups for param in group["params"]}
    for members, parts in _shares(grads):
        precision = precision_of(parts, members[0].param)
        rate = call.multiplier * parts[0].strength * max(float(rates[term.param]) for term in members)
        if rate * precision.largest > 1:
            gradient = joined(parts, [widened(grads[term]) for term in members])
            _add(members, grads, precision.overshoot(gradient, rate).neg_(), call)


def _steps_by_the_gradient(optimizer: Optimizer) -> bool:
    inner = optimizers.algorithm(optimizer)
    return isinstance(inner, optim.ASGD) or ("momentum" in inner.defaults and not optimizers.normalises_steps(inner))


def _gradients(plan: Plan, call: Call) -> dict[Term, Tensor]:
    """Return those that there are for the plan's terms under a posterior."""
    rows = (row for row, part in plan.plain if isinstance(part, Share))
    return {plan.terms[row]: grad for row in rows if (grad := call.grads[row]) is not None}


def _shares(terms: Iterable[Term]) -> list[tuple[list[Term], list]]:
    placed = ((term, term.placed()) for term in terms if any(isinstance(part, Share) for part in term.parts))
    return linked((term, part) for term, parts in placed for part in parts if isinstance(part, Share))


def _add(members: Sequence[Term], grads: dict[Term, Tensor], matrix: Tensor, call: Call) -> None:
    """Undo ``joined``, and add each piece to its term's gradient, if it has one."""
    pieces = matrix.split([term.param.numel() for term in members]) if len(members) > 1 else [matrix]
    for term, piece in zip(members, pieces, strict=True):
        if (grad := grads.get(term)) is not None:
            densities.add([grad], [piece.reshape(grad.shape).to(grad.device)], call)
