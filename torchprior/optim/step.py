"""What priors do before and after an optimizer's update."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchprior.core.plan import Plan
from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.kernels.batch import DECAY, SETTLE, STEER, Call
from torchprior.model import sharding
from torchprior.optim import densities, posteriors, rollback
from torchprior.optim.gradients import Gradients, Mark
from torchprior.optim.optimizers import copies_of

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill the interval from 0 to 1 most evenly.


class Stepper:
    """Applies terms to their ``chosen`` parameters, whose gradients may share memory with the ``neighbours``'."""

    def __init__(
        self, terms: Terms, chosen: dict[Term, list[Tensor]], neighbours: Sequence[Tensor], maximize: bool, fused: bool
    ) -> None:
        self.terms, self.chosen, self.neighbours = terms, chosen, neighbours
        self.sign, self.fused = -1.0 if maximize else 1.0, fused
        self.first = next(iter(chosen))
        self._gradients: Gradients | None = None
        self._pulls: list[posteriors.Pull] = []
        self.pending: Call | None = None  # what before() did, for after()

    def _replanned(self) -> Gradients:
        self.terms.check_model()
        self._gradients = Gradients(Plan(self.terms, self.chosen, stepping=True), self.neighbours)
        self._pulls = posteriors.pulls(self.terms, self._gradients.plan)
        densities.refuse_trainable(self.chosen)
        return self._gradients

    def before(self, optimizer: Optimizer, grad_scale: Tensor | None, skip: Tensor | None) -> Mark | None:
        """Add the priors' gradients, and return a mark of one that now holds them."""
        terms, gradients, self.pending = self.terms, self._gradients, None
        if terms.observer is not None:
            terms.observer._before_step(self.chosen, grad_scale, skip)
        if not terms.multiplier and all(term.held is None for term in self.chosen):
            return None
        if gradients is None or not gradients.plan.is_current():
            gradients = self._replanned()
        plan, scale = gradients.plan, self.sign if grad_scale is None else self.sign * grad_scale.reshape(())
        (grads, pointers), step = gradients.collect(), terms.steps + 1
        is_due = step % rollback.INTERVAL == 0
        # A parameter that has been replaced gets no more gradients. One that has been parametrized shows no sign.
        if is_due or 0 in pointers:
            terms.check_model()
        # A fused optimizer adds weight_decay in float32. We must round to the gradient's dtype, and in half
        # precision rounding to the nearest would lose a weak prior. A threshold that moves each step keeps it.
        dither = step * _GOLDEN % 1 if self.fused else None
        call = Call(plan.weights(), terms.multiplier, grads, pointers, scale, skip, dither)
        if plan.plain and call.multiplier:
            densities.add_gradients(plan, self.chosen, call)
            posteriors.add_gradients(self._pulls, call)
        for job in plan.jobs:
            batch, own = job.batch, call if plan.is_one_job else call.narrowed_to(job.rows)
            if not batch.sparse:
                batch.run(DECAY, own)
                continue
            self.pending = call
            if batch.grouped and plan.terms[job.rows[0]].version not in (None, own.weights[0]._version):
                rollback.lower_peaks(plan, job)  # Something else than a step has written the weights.
            if is_due:
                rollback.restart_stale_averages(plan, job, own)
            batch.run(STEER, own)
        if self._pulls:
            posteriors.limit_steps(self._pulls, optimizer, call)
        return gradients.mark()

    def after(self, optimizers: Sequence[Callable[[], Any]]) -> None:
        """Put at ``loc`` the weights that the update should not have moved off it, or moved across it."""
        call, self.pending = self.pending, None
        if call is None or self._gradients is None:
            return
        plan = self._gradients.plan
        if list(map(Tensor.data_ptr, plan.weights())) != plan.addresses:  # The optimizer assigns to param.data.
            plan = self._replanned().plan
            call = call._replace(weights=plan.weights())
        for batch, rows, _, _ in plan.jobs:
            if batch.sparse:
                batch.run(SETTLE, call if plan.is_one_job else call.narrowed_to(rows))
                if batch.grouped:
                    plan.terms[rows[0]].version = call.weights[rows[0]]._version
        stepped = plan.params[0 if call.pointers[0] else call.pointers.index(max(call.pointers))]  # one with a gradient
        for optimizer in optimizers:
            if copies_of(stepped, optimizer()):
                _settle_copies(plan.terms, optimizer())


@torch.no_grad()
def _settle_copies(terms: Sequence[Term], optimizer: Any) -> None:
    """Give an optimizer's own copies of the weights their zeros, or mixing them in would undo those."""
    for term in terms:
        for copy in map(sharding.local, copies_of(term.param, optimizer)) if term.sparse else ():
            copy.copy_(torch.where(term.distance() == 0, sharding.local(term.param), copy))
