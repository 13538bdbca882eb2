"""Refuses priors that cannot be right on a parameter. Only global shapes are read, so all ranks refuse alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchprior.kernels.batch import wide_dtype
from torchprior.model import sharding
from torchprior.priors.distribution import DistributionPrior
from torchprior.priors.groups import Labelled
from torchprior.priors.parts import Density, Part, Sparse
from torchprior.priors.values import Value, broadcasts


def checked(name: str, param: Tensor, part: Part) -> Part:
    """Return ``part`` fitted to ``param``."""
    refuse_unsupported(name, param)
    if isinstance(part, Sparse) and isinstance(part.groups, Labelled):
        if sharding.is_sharded(param):
            raise ValueError(
                f"{name!r} is sharded, and groups= does not reach across shards. Use DistributedDataParallel, "
                "or dim= along the sharded dimension."
            )
        part = part.fitted(repr(name), param)  # Labels that do not fit would otherwise be blamed on the strength.
    for field in part.SETTINGS:
        _check_setting(name, param, part, "loc" if field == "loc" else "scale or strength", getattr(part, field))
    part, split = part.fitted(repr(name), param), set(sharding.split_dims(param).values())
    if isinstance(part, Sparse) and any(part.groups.shape(param.shape)[dim] < param.shape[dim] for dim in split):
        raise ValueError(
            f"The groups of {part.prior!r} cross the shards of {name!r}. Use groups along the sharded dimension "
            f"(dim={min(split)}), or leave this parameter unsharded."
        )
    if isinstance(part, Density) and split and part.reach(param) >= param.ndim - max(split):
        raise ValueError(
            f"{part.prior!r} may depend on weights in other shards of {name!r}. Use a built-in prior, or a "
            "Distribution whose shape does not reach the sharded dimension."
        )
    if isinstance(part, Density) and not param.is_meta:
        part.value(sharding.local(param).detach().requires_grad_())
    return part


def refuse_unreachable(name: str, parts: Sequence[Part], sources: Sequence[Tensor], stored: bool) -> None:
    for part in parts:
        if stored and isinstance(part.prior, DistributionPrior) and part.prior.bounded:
            raise ValueError(
                f"{part.prior!r} has a bounded support, and nothing keeps an optimizer from stepping {name!r} out of "
                "it. Parametrize it, as with torch.nn.utils.parametrize.register_parametrization(module, name, "
                "nn.Softplus()), and attach to the name that the model uses."
            )
    if not stored and any(map(sharding.is_sharded, sources)):
        raise ValueError(f"{name!r} is computed from sharded tensors. Name those in on=, or leave them unsharded.")


def is_zero(loc: Value) -> bool:
    # One rank cannot tell for a sharded loc, and all ranks must give the same answer.
    return not sharding.is_sharded(loc) and not (loc.any() if isinstance(loc, Tensor) else loc)


def _check_setting(name: str, param: Tensor, part: Part, field: str, value: Value) -> None:
    if isinstance(value, Tensor) and not broadcasts(value.shape, param.shape):
        raise ValueError(
            f"{part.prior!r} has a {field} of shape {tuple(value.shape)}, which does not broadcast to {name!r}, "
            f"of shape {tuple(param.shape)}. Reshape it, or give a mapping by parameter name."
        )
    if not sharding.split_alike(value, param):
        raise ValueError(f"The {field} of {name!r} is not sharded as it is. Give the whole tensor.")
    if isinstance(value, Tensor):
        value = value.abs().max().item() if value.numel() and not sharding.is_sharded(value) else 0.0
    if abs(value) > torch.finfo(wide_dtype(param.dtype)).max:
        raise ValueError(f"{part.prior!r} overflows {param.dtype} on {name!r}. Use a milder prior.")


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
