"""Adds the decay that a tuner puts for a while on parameters, whether or not they have a prior."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer


@torch.no_grad()
def add(decays: Mapping[Tensor, float], optimizer: Optimizer, grad_scale: Tensor | None) -> None:
    for group in optimizer.param_groups:
        sign = -1 if group.get("maximize") else 1
        for param in group["params"]:
            if param in decays and (grad := param.grad) is not None and not grad.is_sparse:
                scaled = param if grad_scale is None else param * grad_scale.reshape(()).to(param.device)
                param.grad = grad.add(scaled, alpha=sign * decays[param])  # Not in place: its memory may be shared.
