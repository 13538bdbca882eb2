"""Adds the gradients of the priors that no kernel knows, through autograd."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.parameter import is_lazy

from torchprior.core.term import Term
from torchprior.kernels.batch import Call, narrowed
from torchprior.model import sharding
from torchprior.priors.parts import Density, Part
from torchprior.priors.values import widened

JOINED = 1 << 17  # Under a prior that treats all elements alike, small tensors are joined up to this size.


def add_gradients(parts: Sequence[tuple[int, Part]], call: Call) -> None:
    """``parts`` has the row in ``call`` of each part's weights."""
    waiting: dict[tuple, list[int]] = {}
    sizes: dict[tuple, int] = {}
    firsts: dict[tuple, Part] = {}
    for row, part in parts:
        if call.grads[row] is not None:
            w = call.weights[row]
            key = (id(part.prior), part.strength, w.device, w.dtype)
            waiting.setdefault(key, []).append(row)
            sizes[key], firsts[key] = sizes.get(key, 0) + w.numel(), part
            if sizes[key] >= JOINED or not isinstance(part, Density) or part.reach(w):
                _add(part, waiting.pop(key), call)
                sizes[key] = 0
    for key, rows in waiting.items():
        _add(firsts[key], rows, call)


@torch.no_grad()
def _add(part: Part, rows: list[int], call: Call) -> None:
    weights = [call.weights[row] for row in rows]
    grads: list = [call.grads[row] for row in rows]
    w, grad = (_flatten_dense_tensors(each) if len(rows) > 1 else each[0] for each in (weights, grads))
    with torch.enable_grad():
        w = widened(w).detach().requires_grad_()
        value = part.value(w)
    factor = call.multiplier * (
        call.scale.to(value) if isinstance(call.scale, Tensor) else value.new_full((), call.scale)
    )
    total = narrowed(torch.autograd.grad(value, w, factor)[0] + grad, weights[0].dtype, call.dither)
    torch._foreach_copy_(grads, _unflatten_dense_tensors(total, grads) if len(rows) > 1 else [total])


@torch.enable_grad()
def refuse_trainable(terms: Iterable[Term]) -> None:
    """Refuse a prior that depends on other trainable tensors than the weights."""
    for term in terms:
        for part in term.parts if term.param.requires_grad and not (is_lazy(term.param) or term.param.is_meta) else ():
            if isinstance(part, Density) and part.value(sharding.local(term.param).detach()).requires_grad:
                raise ValueError(
                    f"{part.prior!r} holds a tensor that requires grad, and a bound prior gives gradients only to the "
                    "weights. Add priors.penalty() to the loss, detach it, or learn a scale with EvidenceTuner."
                )
