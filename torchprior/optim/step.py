"""What priors do before and after an optimizer's update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchprior.core.plan import Job, Plan
from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.kernels.batch import Call, Op
from torchprior.model import sharding
from torchprior.optim import densities, rollback
from torchprior.optim.gradients import Gradients
from torchprior.optim.optimizers import copies_of

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill the interval from 0 to 1 most evenly.


class Stepper:
    """Applies terms to their ``chosen`` parameters, whose gradients may share memory with the ``neighbours``'."""

    def __init__(
        self, terms: Terms, chosen: dict[Term, list[Tensor]], neighbours: Sequence[Tensor], maximize: bool, fused: bool
    ) -> None:
        self.terms, self.chosen, self.neighbours = terms, chosen, neighbours
        self.sign, self.fused = -1.0 if maximize else 1.0, fused
        self._gradients: Gradients | None = None
        self._pending: Call | None = None  # what before() did, for after()

    def _planned(self) -> Gradients:
        if self._gradients is None or not self._gradients.plan.is_current():
            self.terms.check_model()
            self._gradients = Gradients(Plan(self.terms, self.chosen, stepping=True), self.neighbours)
            densities.refuse_trainable(self.chosen)
        return self._gradients

    def before(self, grad_scale: Tensor | None, skip: Tensor | None) -> Sequence[Tensor]:
        """Add the priors' gradients, and return the parameters that they are for."""
        self._pending, step = None, self.terms.steps + 1
        if not self.terms.multiplier and all(term.held is None for term in self.chosen):
            return []
        gradients = self._planned()
        plan, scale = gradients.plan, self.sign if grad_scale is None else self.sign * grad_scale.reshape(())
        grads, pointers = gradients.collect()
        # A parameter that has been replaced gets no more gradients. One that has been parametrized shows no sign.
        if 0 in pointers or step % rollback.INTERVAL == 0:
            self.terms.check_model()
        # A fused optimizer adds weight_decay in float32. We must round to the gradient's dtype, and in half
        # precision rounding to the nearest would lose a weak prior. A threshold that moves each step keeps it.
        dither = step * _GOLDEN % 1 if self.fused else None
        call = Call(plan.weights(), self.terms.multiplier, grads, pointers, scale, skip, dither)
        if plan.plain and call.multiplier:
            densities.add_gradients(plan, self.chosen, call)
        for job in plan.jobs:
            own = _share(call, job)
            if job.batch.sparse:
                self._pending = call
                rollback.forget_divergence(plan, job, own, step)
            job.batch.run(Op.STEER if job.batch.sparse else Op.DECAY, own)
        return plan.params

    def after(self, optimizers: Sequence[Any]) -> None:
        """Put at ``loc`` the weights that the update should not have moved off it, or moved across it."""
        call, self._pending = self._pending, None
        if call is None or self._gradients is None:
            return
        plan = self._gradients.plan
        if not plan.is_in_place():  # The optimizer assigns to param.data.
            plan = self._planned().plan
            call = call._replace(weights=plan.weights())
        for job in plan.jobs:
            if job.batch.sparse:
                job.batch.run(Op.SETTLE, _share(call, job))
                plan.terms[job.rows[0]].version = call.weights[job.rows[0]]._version
        stepped = next((param for param, grad in zip(plan.params, call.grads, strict=True) if grad is not None), None)
        for optimizer in optimizers:
            if stepped is not None and copies_of(stepped, optimizer):
                _settle_copies(plan.terms, optimizer)


def _share(call: Call, job: Job) -> Call:
    """Narrow a call on a whole plan to one of its jobs."""
    if len(job.rows) == len(call.grads):
        return call
    weights, grads, pointers = (
        [column[row] for row in job.rows] for column in (call.weights, call.grads, call.pointers)
    )
    return call._replace(weights=weights, grads=grads, pointers=pointers)  # type: ignore[arg-type]


@torch.no_grad()
def _settle_copies(terms: Sequence[Term], optimizer: Any) -> None:
    """Give an optimizer's own copies of the weights their zeros, or mixing them in would undo those."""
    for term in terms:
        for copy in map(sharding.local, copies_of(term.param, optimizer)) if term.sparse else ():
            copy.copy_(torch.where(term.distance() == 0, sharding.local(term.param), copy))
