"""What priors do before and after an optimizer's update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchprior.attached import Attached
from torchprior.gradients import Gradients
from torchprior.kernels.batch import Call, Op
from torchprior.plan import Plan
from torchprior.term import Term


class Stepper:
    """Applies some terms. ``sign`` is -1 under ``maximize``; gradients may share memory with ``neighbours``."""

    def __init__(self, attached: Attached, terms: list[Term], sign: float, neighbours: Sequence[Tensor]) -> None:
        self.attached, self.terms, self.sign, self.neighbours = attached, terms, sign, neighbours
        self._gradients: Gradients | None = None
        self._pending: Call | None = None  # what before() did, for after()

    def _replan(self) -> Gradients:
        self.attached.check_model()
        self._gradients = Gradients(Plan(self.attached, self.terms, remember=True), self.neighbours)
        return self._gradients

    def before(self, grad_scale: Tensor | None, skip: Tensor | None) -> Sequence[Tensor]:
        """Add the priors' gradients, and return the parameters that they are for."""
        gains, self._pending = self.attached.gains, None
        if gains == (0, 0):
            return []
        gradients = self._gradients
        if gradients is None or not gradients.plan.is_current() or (found := gradients.collect()) is None:
            gradients = self._replan()
            found = gradients.collect()
            assert found is not None
        plan, (grads, pointers) = gradients.plan, found
        if 0 in pointers:  # A parameter that has been replaced gets no more gradients.
            self.attached.check_model()
        scale = self.sign if grad_scale is None else self.sign * grad_scale.reshape(())
        for batch, rows, _ in plan.batches:
            batch.run(Op.STEER if batch.sparse else Op.DECAY, Call(gains, grads[rows], pointers[rows], scale, skip))
            if batch.sparse:
                self._pending = Call(gains, grads, pointers, scale, skip)
        if len(grads) > plan.others.start and gains[1]:
            rows = plan.others
            _add_densities(plan.terms[rows], plan.weights[rows], grads[rows], gains[1] * scale)
        return plan.params

    def after(self) -> None:
        """Put at ``loc`` the weights that the update should not have moved off it, or moved across it."""
        call, self._pending = self._pending, None
        if call is None or self._gradients is None:
            return
        plan = self._gradients.plan
        gains, grads, pointers, _, skip = call
        if not plan.is_in_place():  # The optimizer assigns to param.data.
            row_of = {term: row for row, term in enumerate(plan.terms)}
            plan = self._replan().plan
            grads, pointers = ([column[row_of[term]] for term in plan.terms] for column in (grads, pointers))  # type: ignore[assignment]
        for batch, rows, _ in plan.batches:
            if batch.sparse:
                batch.run(Op.SETTLE, Call(gains, grads[rows], pointers[rows], skip=skip))


def _add_densities(terms: list[Term], weights: list[Tensor], grads: list[Tensor | None], scale: float | Tensor) -> None:
    for term, w, grad in zip(terms, weights, grads, strict=True):
        if grad is None:
            continue
        with torch.enable_grad():
            w = w.detach().to(torch.promote_types(w.dtype, torch.float32)).requires_grad_()
            (slope,) = torch.autograd.grad(term.density(w), w)
        factor = scale.to(w.device) if isinstance(scale, Tensor) else scale
        grad.detach().sub_(slope * (factor * term.strengths.weight))  # type: ignore[operator]
