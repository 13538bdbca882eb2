"""The penalty as a value: one autograd node over the kernels, or plain ops where a transform must see them."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchprior.core.plan import Plan
from torchprior.core.term import Term
from torchprior.core.terms import Attached
from torchprior.kernels import rules
from torchprior.kernels.batch import Call, Op, wide_dtype
from torchprior.model import sharding
from torchprior.priors.group_laplace import rows
from torchprior.priors.values import distance


class Penalty:
    def __init__(self, attached: Attached) -> None:
        self.attached = attached
        self._plan: Plan | None = None

    def __call__(self) -> Tensor:
        attached, plan = self.attached, self._plan
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return self._plus(None, attached.live_terms())
        attached.check_model()
        if plan is None or not plan.is_current():
            attached.live_terms()
            plan = self._plan = Plan(attached, attached.terms, stepping=False)
        if not plan.batches:
            return self._plus(None, plan.terms)
        total = _Node.apply(plan, attached.gains, *plan.local_params()[: plan.others.start])
        return self._plus(total, plan.terms[plan.others]) if len(plan.terms) > plan.others.start else total

    def _plus(self, total: Tensor | None, terms: Sequence[Term]) -> Tensor:
        gains = self.attached.traced_gains if torch.compiler.is_compiling() else self.attached.gains
        parts = [(term.param, _plain(term, sharding.local(term.param), gains)) for term in terms]
        for value in sharding.totals(parts):
            total = value if total is None else total + value.to(total.device)
        return torch.zeros(()) if total is None else total


def _plain(term: Term, w: Tensor, gains: Any) -> Tensor:
    gains = gains.to(wide_dtype(w.dtype)) if isinstance(gains, Tensor) else gains
    loc, _, l2, dim, weight = term.placed()
    if weight is not None:
        return -gains[1] * weight * term.density(w)
    d, l1 = distance(w, loc), term.l1()
    l1, l2 = 0.0 if l1 is None else gains[0] * l1, 0.0 if l2 is None else gains[1] * l2
    if dim is None:
        return rules.value(d, l1, l2 / 2).sum()
    squares = rows(d, dim).square().sum(1)
    # The root has an infinite slope at 0, and where() alone would turn that into NaN.
    norms = torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())
    return (norms * (l1.flatten() if isinstance(l1, Tensor) and l1.ndim else l1)).sum()


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, gains: tuple[float, float], *weights: Tensor) -> Tensor:
        ctx.plan, ctx.gains = plan, gains
        ctx.save_for_backward(*weights)
        call, first = Call(gains), plan.batches[0][0]
        sums: dict[Hashable, Tensor] = {}
        for batch, _, ranks in plan.batches:
            value = batch.run(Op.VALUE, call)
            value = value if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=batch.wide)
            sums[ranks] = sums[ranks] + value.to(first.device) if ranks in sums else value.to(first.device)
        total, *rest = (sharding.summed(ranks, value) for ranks, value in sums.items())
        return sum(rest, total)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        plan, weights = ctx.plan, ctx.saved_tensors
        if (create_graph := torch.is_grad_enabled()) or not plan.is_in_place():
            with torch.enable_grad():
                values = [_plain(term, w, ctx.gains) for term, w in zip(plan.terms, weights, strict=False)]
            scales = [scale.to(value) for value in values]
            return None, None, *torch.autograd.grad(values, weights, scales, create_graph=create_graph)
        grads: list[Tensor] = []
        for batch, _, _ in plan.batches:
            new = batch.new_gradients()
            batch.run(Op.SLOPE, Call(ctx.gains, new, list(map(Tensor.data_ptr, new)), scale))
            grads += new
        return None, None, *grads
