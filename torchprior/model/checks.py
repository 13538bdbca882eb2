"""Refuses priors that cannot be right on a parameter. Only global shapes are read, so all ranks refuse alike."""

from typing import Any

import torch
from torch import Tensor

from torchprior.kernels.batch import wide_dtype
from torchprior.model import sharding
from torchprior.priors.base import Prior, Strengths
from torchprior.priors.distribution import DistributionPrior
from torchprior.priors.group_laplace import per_group
from torchprior.priors.values import broadcasts, widened


def check(name: str, param: Tensor, prior: Prior, strengths: Strengths) -> None:
    refuse_unsupported(name, param)
    for field, value in zip(("loc", "scale or strength", "scale or strength"), strengths, strict=False):
        if isinstance(value, Tensor) and not broadcasts(value.shape, param.shape):
            raise ValueError(
                f"{prior!r} has a {field} of shape {tuple(value.shape)}, which does not broadcast to {name!r}, "
                f"of shape {tuple(param.shape)}. Reshape it, or give a mapping by parameter name."
            )
        if not sharding.split_alike(value, param):
            raise ValueError(f"The {field} of {name!r} is not sharded as it is. Give the whole tensor.")
        if _largest(value) > torch.finfo(wide_dtype(param.dtype)).max:
            raise ValueError(f"{prior!r} overflows {param.dtype} on {name!r}. Use a milder prior.")
    split = set(sharding.split_dims(param).values())
    if strengths.dim is not None and strengths.l1 is not None:
        per_group(strengths.l1, param.shape, strengths.dim, repr(name))
        if split - {strengths.dim % param.ndim}:
            raise ValueError(
                f"The groups of {prior!r} cross the shards of {name!r}. Use groups along the sharded dimension "
                f"(dim={min(split)}), or leave this parameter unsharded."
            )
    if strengths.weight is not None:
        _check_density(name, param, prior, split)


def _check_density(name: str, param: Tensor, prior: Prior, split: set[int]) -> None:
    reach = param.ndim  # over how many of the last dimensions the prior may vary, or tie weights together
    if isinstance(prior, DistributionPrior):
        event, reach = prior.distribution.event_shape, len(prior.shape)
        if not broadcasts(prior.shape, param.shape) or event != param.shape[param.ndim - len(event) :]:
            raise _too_large(name, param, prior, prior.shape)
    if split and reach >= param.ndim - max(split):
        raise ValueError(
            f"{prior!r} may depend on weights in other shards of {name!r}. Use a built-in prior, or a "
            "Distribution whose shape does not reach the sharded dimension."
        )
    if not param.is_meta:
        checked_log_prob(name, prior, sharding.local(param).detach().requires_grad_())


def checked_log_prob(name: str, prior: Prior, w: Tensor) -> Tensor:
    log_prob = prior.log_prob(widened(w))
    needs_gradient = w.requires_grad and torch.is_grad_enabled()
    if not isinstance(log_prob, Tensor) or (needs_gradient and not log_prob.requires_grad):
        raise TypeError(
            f"{prior!r} gives no gradient for {name!r}. "
            "Its log_prob must return a tensor computed from the weights with torch ops."
        )
    if log_prob.numel() > w.numel() > 0:
        raise _too_large(name, w, prior, log_prob.shape)
    return log_prob


def refuse_own_gradients(prior: Prior, w: Tensor) -> None:
    """Refuse to bind a prior that depends on other trainable tensors than the weights."""
    with torch.enable_grad():
        if prior.log_prob(widened(w.detach())).requires_grad:
            raise ValueError(
                f"{prior!r} holds a tensor that requires grad, and a bound prior gives gradients only to the weights. "
                "Add priors.penalty() to the loss, detach that tensor, or learn a Gaussian scale with EvidenceTuner."
            )


def _too_large(name: str, param: Tensor, prior: Prior, shape: torch.Size) -> ValueError:
    return ValueError(
        f"{prior!r} has shape {tuple(shape)}, which does not fit {name!r}, of shape {tuple(param.shape)}: "
        "weights would count more than once. Reshape the prior, or narrow on=."
    )


def _largest(value: Any) -> float:
    if isinstance(value, Tensor):
        return value.abs().max().item() if value.numel() and not sharding.is_sharded(value) else 0.0
    return abs(value or 0.0)


def refuse_unsupported(name: str, param: Tensor) -> None:
    if getattr(param, "_fsdp_flattened", False) or hasattr(param, "_is_flat_param"):
        raise ValueError(
            f"{name!r} is a slice of one of FSDP1's flat parameters, which hide shapes and shards from a prior. "
            "Use FSDP2 (torch.distributed.fsdp.fully_shard), and attach afterwards."
        )
    if hasattr(param, "ds_id"):
        raise ValueError(
            f"{name!r} is an empty placeholder of DeepSpeed ZeRO-3, so a prior cannot reach its weights. "
            "Use FSDP2, or the optimizer's weight_decay."
        )
    if not param.is_floating_point() or param.layout != torch.strided:
        raise TypeError(
            f"Priors need dense, real floating-point parameters, but {name!r} is {param.dtype}, {param.layout}. "
            "Leave it out with exclude=. A complex weight can be stored as a real pair (torch.view_as_real)."
        )
