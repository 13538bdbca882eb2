"""The penalty as a value: autograd nodes over the kernels, or plain ops where a transform must see them."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchprior.core import stiffness
from torchprior.core.plan import Plan
from torchprior.core.term import Term, linked
from torchprior.core.terms import Terms
from torchprior.kernels.batch import Early, is_capturing
from torchprior.model import sharding
from torchprior.priors.parts import Part
from torchprior.priors.posterior import Share


class Penalty:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._plan: Plan | None = None
        self._has_posterior, self._calls = False, 0

    def __call__(self) -> Tensor:
        terms, plan = self._terms, self._plan
        # A CUDA graph would go on reading a kernel's table of addresses after that has been freed.
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or is_capturing():
            return self._plus(None, [(term, part) for term in terms.live() for part in term.placed()])
        terms.check_model()
        if plan is None or not plan.is_current():
            terms.live()  # This refuses lazy parameters, which a plan would skip.
            plan = self._plan = Plan(terms, terms, stepping=False)
            self._has_posterior = any(isinstance(part, Share) for term in terms for part in term.parts)
        weights, total = plan.weights(), None
        for stage, jobs in enumerate(plan.stages):
            inputs = [weights[row] for job in jobs for row in job.rows]
            value = _Node.apply(plan, stage, terms.multiplier, {} if torch.is_grad_enabled() else None, *inputs)
            total = value if total is None else total + value.to(total.device)
        if total is None or plan.plain:
            total = self._plus(total, [(plan.terms[row], part) for row, part in plan.plain])
        if self._has_posterior and total.requires_grad:
            self._calls += 1
            if self._calls.bit_count() == 1 or self._calls % stiffness.INTERVAL == 0:
                stiffness.watch(terms, total)
        return total

    def _plus(self, total: Tensor | None, pairs: Sequence[tuple[Term, Part]]) -> Tensor:
        multiplier = self._terms.traced_multiplier if torch.compiler.is_compiling() else self._terms.multiplier
        values = [
            (terms[0].param, parts[0].joint_value(parts, [sharding.local(term.weights()) for term in terms]))
            for terms, parts in linked(pairs)
        ]
        for value in sharding.totals(values):
            if isinstance(multiplier, Tensor) or multiplier != 1:
                value = value * (multiplier.to(value.dtype) if isinstance(multiplier, Tensor) else multiplier)
            total = value if total is None else total + value.to(total.device)
        return torch.zeros(()) if total is None else total


class _Node(torch.autograd.Function):
    """Runs one stage of a plan. Its inputs are the weights of one job after another."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, stage: int, multiplier: float, early: "Early | None", *weights: Tensor) -> Tensor:
        ctx.plan, ctx.stage, ctx.multiplier, ctx.early, jobs = plan, stage, multiplier, early, plan.stages[stage]
        ctx.save_for_backward(*weights)
        sums: dict[Hashable, Tensor] = {}
        for batch, rows, _, ranks in jobs:
            value, weights = batch.value(weights[: len(rows)], multiplier, early), weights[len(rows) :]
            if len(jobs) == 1 and ranks is None:
                return value
            value = value.to(jobs[0].batch.device)
            sums[ranks] = sums[ranks] + value if ranks in sums else value
        total, *rest = (sharding.summed(ranks, value) for ranks, value in sums.items())
        return sum(rest, total)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        jobs, weights = ctx.plan.stages[ctx.stage], ctx.saved_tensors
        # Only the first stage has kernels that hold addresses.
        if (create_graph := torch.is_grad_enabled()) or (ctx.stage == 0 and not ctx.plan.is_current()):
            with torch.enable_grad():
                # A parameter is here once for each of its parts, and each needs a gradient of its own.
                weights = [w.view_as(w) if w.requires_grad else w.detach().requires_grad_() for w in weights]
                values, each = [], iter(weights)
                for job in jobs:
                    for parts in [job.parts] if job.batch.labelled else [[part] for part in job.parts]:
                        values.append(ctx.multiplier * parts[0].joint_value(parts, [next(each) for _ in parts]))
            scales = [scale.to(value) for value in values]
            return None, None, None, None, *torch.autograd.grad(values, weights, scales, create_graph=create_graph)
        grads: list[Tensor] = []
        for batch, rows, _, _ in jobs:
            grads += batch.gradients(weights[len(grads) : len(grads) + len(rows)], ctx.multiplier, scale, ctx.early)
        return None, None, None, None, *grads
