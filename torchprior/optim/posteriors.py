"""A posterior in a bound step: its gradient in closed form, and a limit on the steps of SGD where it is stiff."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, optim
from torch.optim import Optimizer

from torchprior.core.plan import Plan
from torchprior.core.term import Term, linked
from torchprior.kernels.batch import Call, widened
from torchprior.optim import densities, optimizers
from torchprior.priors.posterior import Share, distances, joined, precision_of


class Pull:
    """The terms that one precision ties together. Some may be frozen, or be stepped by another plan than this."""

    def __init__(self, terms: Sequence[Term], parts: Sequence, rows: Mapping[Term, int], by_kernel: bool) -> None:
        self._by_kernel = by_kernel
        self._indices = {term: term.parts.index(part) for term, part in zip(terms, parts, strict=True)}
        self._rows = {term: rows[term] for term in terms if term in rows}

    def _parts(self, terms: Iterable[Term]) -> list:
        return [term.placed()[self._indices[term]] for term in terms]

    def _gradients(self, call: Call) -> dict[Term, Tensor]:
        return {term: grad for term, row in self._rows.items() if (grad := call.grads[row]) is not None}

    def add_gradient(self, call: Call) -> None:
        if not self._by_kernel and (grads := self._gradients(call)):
            terms = [term for term in self._indices if term.param.requires_grad]
            d = distances(parts := self._parts(terms), [term.param.detach() for term in terms])
            scale = call.scale.to(d.device) if isinstance(call.scale, Tensor) else call.scale
            _add(terms, grads, precision_of(parts, d).times(d).mul_(call.multiplier * parts[0].strength * scale), call)

    def limit_step(self, rates: Mapping[Tensor, float], call: Call) -> None:
        if grads := self._gradients(call):
            terms, parts = list(grads), self._parts(grads)
            precision = precision_of(parts, terms[0].param)
            rate = call.multiplier * parts[0].strength * max(rates[term.param] for term in terms)
            if rate * precision.largest > 1:
                gradient = joined(parts, [widened(grad.detach()) for grad in grads.values()])
                _add(terms, grads, precision.overshoot(gradient, rate).neg_(), call)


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


def _add(terms: Sequence[Term], grads: Mapping[Term, Tensor], matrix: Tensor, call: Call) -> None:
    """Undo ``joined``, and add each piece to its term's gradient, if it has one."""
    pieces = matrix.split_with_sizes([term.param.numel() for term in terms]) if len(terms) > 1 else [matrix]
    for term, piece in zip(terms, pieces, strict=True):
        if (grad := grads.get(term)) is not None:
            densities.add([grad], [piece.reshape_as(grad).to(grad.device)], call)
