"""What priors do before and after an optimizer's update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchprior.core.plan import Plan
from torchprior.core.term import Term
from torchprior.core.terms import Attached
from torchprior.kernels.batch import Call, Op, narrowed
from torchprior.model import sharding
from torchprior.optim import rollback
from torchprior.optim.gradients import Gradients
from torchprior.optim.optimizers import copies_of
from torchprior.priors.values import widened

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill the interval from 0 to 1 most evenly.


class Stepper:
    """Applies terms from like parameter groups. Their gradients may share memory with those of ``neighbours``."""

    def __init__(
        self, attached: Attached, terms: list[Term], neighbours: Sequence[Tensor], maximize: bool, fused: bool
    ) -> None:
        self.attached, self.terms, self.neighbours = attached, terms, neighbours
        self.sign, self.fused = -1.0 if maximize else 1.0, fused
        self._gradients: Gradients | None = None
        self._pending: Call | None = None  # what before() did, for after()

    def _replan(self) -> Gradients:
        self.attached.check_model()
        self._gradients = Gradients(Plan(self.attached, self.terms, stepping=True), self.neighbours)
        return self._gradients

    def before(self, grad_scale: Tensor | None, skip: Tensor | None) -> Sequence[Tensor]:
        """Add the priors' gradients, and return the parameters that they are for."""
        gains, self._pending = self.attached.gains, None
        if gains == (0, 0):
            return []
        gradients = self._gradients
        if gradients is None or not gradients.plan.is_current():
            gradients = self._replan()
        plan, (grads, pointers) = gradients.plan, gradients.collect()
        if 0 in pointers:  # A parameter that has been replaced gets no more gradients.
            self.attached.check_model()
        scale = self.sign if grad_scale is None else self.sign * grad_scale.reshape(())
        # A fused optimizer adds weight_decay in float32. We must round to the gradient's dtype, and in half
        # precision rounding to the nearest would lose a weak prior. A threshold that moves each step keeps it.
        self.attached.steps += 1
        dither = self.attached.steps * _GOLDEN % 1 if self.fused else None
        for batch, rows, _ in plan.batches:
            call = Call(gains, grads[rows], pointers[rows], scale, skip, dither)
            if batch.grouped and plan.terms[rows.start].version not in (None, batch.weights[0]._version):
                for term in plan.terms[rows]:  # Something else than a step has written the weights.
                    rollback.lower_peaks(term)
            if batch.sparse and self.attached.steps % rollback.INTERVAL == 0:
                pairs = [pair for pair in zip(plan.terms[rows], grads[rows], strict=True) if pair[1] is not None]
                if pairs:
                    rollback.restart_stale_averages(*zip(*pairs, strict=True), gains[0], scale)  # type: ignore
            batch.run(Op.STEER if batch.sparse else Op.DECAY, call)
            if batch.sparse:
                self._pending = Call(gains, grads, pointers, scale, skip)
        if len(grads) > plan.others.start and gains[1]:
            for term, w, grad in zip(*(part[plan.others] for part in (plan.terms, plan.weights, grads)), strict=True):
                if grad is not None:
                    _add_density(term, w, grad.detach(), gains[1] * scale, dither)
        return plan.params

    def after(self, optimizers: Sequence[Any]) -> None:
        """Put at ``loc`` the weights that the update should not have moved off it, or moved across it."""
        call, self._pending = self._pending, None
        if call is None or self._gradients is None:
            return
        plan = self._gradients.plan
        gains, grads, pointers, _, skip, _ = call
        if not plan.is_in_place():  # The optimizer assigns to param.data.
            row_of = {term: row for row, term in enumerate(plan.terms)}
            plan = self._replan().plan
            grads, pointers = ([column[row_of[term]] for term in plan.terms] for column in (grads, pointers))  # type: ignore[assignment]
        for batch, rows, _ in plan.batches:
            if batch.sparse:
                batch.run(Op.SETTLE, Call(gains, grads[rows], pointers[rows], skip=skip))
                plan.terms[rows.start].version = batch.weights[0]._version
        stepped = next((param for param, grad in zip(plan.params, grads, strict=True) if grad is not None), None)
        for optimizer in optimizers:
            if stepped is not None and copies_of(stepped, optimizer):
                _settle_copies(plan.terms, optimizer)


@torch.no_grad()
def _settle_copies(terms: Sequence[Term], optimizer: Any) -> None:
    """Give an optimizer's own copies of the weights their zeros, or mixing them in would undo those."""
    for term in terms:
        for copy in map(sharding.local, copies_of(term.param, optimizer)) if term.sparse else ():
            copy.copy_(torch.where(term.distance() == 0, sharding.local(term.param), copy))


def _add_density(term: Term, w: Tensor, grad: Tensor, scale: float | Tensor, dither: float | None) -> None:
    with torch.enable_grad():
        w = widened(w).detach().requires_grad_()
        (slope,) = torch.autograd.grad(term.density(w), w)
    factor = (scale.to(w.device) if isinstance(scale, Tensor) else scale) * (term.strengths.weight or 0)
    grad.copy_(narrowed(grad - factor * slope, grad.dtype, dither))
