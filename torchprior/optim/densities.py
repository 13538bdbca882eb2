"""Adds the gradients of the priors that have no closed form, through autograd."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.parameter import is_lazy

from torchprior.core.plan import Plan
from torchprior.core.term import Term
from torchprior.kernels.batch import SPACING, Call, narrowed, widened
from torchprior.model import sharding
from torchprior.priors.parts import Density, Part
from torchprior.priors.posterior import Share
from torchprior.priors.values import tensor_like

SMALL = 1 << 14  # Tensors up to this size cost more in overhead than in work, and are joined where the prior allows.


@torch.no_grad()
def add_gradients(plan: Plan, chosen: Mapping[Term, list[Tensor]], call: Call) -> None:
    alike: dict[tuple, list[tuple[int, Part]]] = {}
    for row, part in plan.plain:
        term, w = plan.terms[row], call.weights[row]
        if isinstance(part, Share):
            continue
        if term.computed:
            _add_through(term, part, [param for param in chosen[term] if param.grad is not None], call)
        elif call.grads[row] is not None:
            alone = w.numel() > SMALL or not isinstance(part, Density) or part.reach(w)
            key = (row, part) if alone else (id(part.prior), part.strength, w.device, w.dtype)
            alike.setdefault(key, []).append((row, part))
    for members in alike.values():
        weights, grads = [call.weights[row] for row, _ in members], [call.grads[row] for row, _ in members]
        w = widened(_flatten_dense_tensors(weights) if len(members) > 1 else weights[0]).detach().requires_grad_()
        with torch.enable_grad():
            value = members[0][1].value(w)
        slopes = torch.autograd.grad(value, w, _factor(call, value))
        add(grads, _unflatten_dense_tensors(slopes[0], grads) if len(members) > 1 else slopes, call)


@torch.enable_grad()
def _add_through(term: Term, part: Part, params: list[Tensor], call: Call) -> None:
    """Add the gradient of a part on a computed value to the parameters from which it is computed."""
    if params := [param for param in params if param.requires_grad]:
        value = part.value(term.weights())
        slopes = torch.autograd.grad(value, params, _factor(call, value), materialize_grads=True)
        for param in params:  # Only the term's first parameter is known to have memory of its own.
            param.grad = param.grad if param is term.param else param.grad.clone()  # type: ignore[union-attr]
        with torch.no_grad():
            add([param.grad for param in params], slopes, call)


def _factor(call: Call, value: Tensor) -> Tensor:
    return call.multiplier * tensor_like(call.scale, value)


def add(grads: list, slopes: Sequence[Tensor], call: Call) -> None:
    """Add to gradients with the step's own rounding."""
    if call.dither is None or all(grad.dtype not in SPACING for grad in grads):
        torch._foreach_add_(grads, list(slopes))
    else:
        for grad, slope in zip(grads, slopes, strict=True):
            grad.copy_(narrowed(widened(slope) + grad, grad.dtype, call.dither))


@torch.enable_grad()
def refuse_trainable(terms: Iterable[Term]) -> None:
    """Refuse a prior that depends on other trainable tensors than the weights."""
    for term in terms:
        for part in term.parts if term.trainable and not (is_lazy(term.param) or term.param.is_meta) else ():
            if isinstance(part, Density) and part.value(sharding.local(term.weights()).detach()).requires_grad:
                raise ValueError(
                    f"{part.prior!r} holds a tensor that requires grad, and a bound prior gives gradients only to the "
                    "weights. Add priors.penalty() to the loss, detach it, or learn a scale with EvidenceTuner."
                )
