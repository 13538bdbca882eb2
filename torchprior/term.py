"""One prior on one parameter."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchprior import sharding
from torchprior.catalogue import Entry
from torchprior.kernels.batch import Memory, Operands, laid_out_like, same_layout, wide_dtype
from torchprior.priors.base import BuiltinPrior, Prior, Strengths
from torchprior.priors.distribution import DistributionPrior
from torchprior.priors.group_laplace import group_shape, per_group
from torchprior.priors.values import Value, broadcasts, distance, widened


class Term:
    """``strengths`` starts from the prior and is what counts from then on: tuners and saved states replace it."""

    def __init__(self, entry: Entry, prior: Prior, unit: float | None, source: int) -> None:
        self.name, self.param, self.prior = entry.names[0], entry.param, prior
        self.source = source  # Terms from one call of attach or add share this number.
        if isinstance(prior, BuiltinPrior):
            self.strengths = prior._strengths(entry.keys, unit)
        elif unit is None:
            raise ValueError(
                f"{prior!r} is a density, so it needs dataset_size: the number of terms that the loss averages "
                "over on the whole training set. Pass dataset_size= to attach."
            )
        else:
            self.strengths = Strengths(weight=unit)
        self.factor: Tensor | None = None  # SparsityTuner's factor on l1, per element or group
        self.memory: Memory | None = None
        self._placed: tuple[Any, ...] = (None, None, None, None)
        if self.param.requires_grad and not is_lazy(self.param):
            self.check(self.strengths)

    @property
    def sparse(self) -> bool:
        return self.strengths.l1 is not None

    @property
    def builtin(self) -> bool:
        return self.strengths.weight is None

    def check(self, strengths: Strengths) -> None:
        """Refuse what cannot be right. Only global shapes are read, so every rank refuses alike."""
        param, shape = self.param, self.param.shape
        refuse_unsupported(self.name, param)
        for field, value in zip(("loc", "scale or strength", "scale or strength"), strengths, strict=False):
            if isinstance(value, Tensor) and not broadcasts(value.shape, shape):
                raise ValueError(
                    f"{self.prior!r} has a {field} of shape {tuple(value.shape)}, which does not broadcast to "
                    f"{self.name!r}, of shape {tuple(shape)}. Reshape it, or give a mapping by parameter name."
                )
            if not sharding.split_alike(value, param):
                raise ValueError(f"The {field} of {self.name!r} is not sharded as it is. Give the whole tensor.")
            if _largest(value) > torch.finfo(wide_dtype(param.dtype)).max:
                raise ValueError(f"{self.prior!r} overflows {param.dtype} on {self.name!r}. Use a milder prior.")
        split = set(sharding.split_dims(param).values())
        if strengths.dim is not None:
            per_group(strengths.l1 if strengths.l1 is not None else 0, shape, strengths.dim, repr(self.name))
            if split - {strengths.dim % param.ndim}:
                raise ValueError(
                    f"The groups of {self.prior!r} cross the shards of {self.name!r}. Use groups along the "
                    f"sharded dimension (dim={min(split)}), or leave this parameter unsharded."
                )
        if not self.builtin:
            self._check_density(split)

    def _check_density(self, split: set[int]) -> None:
        shape = self.prior.shape if isinstance(self.prior, DistributionPrior) else None
        if (
            shape is not None
            and not (
                broadcasts(shape, self.param.shape)
                and self.prior.distribution.event_shape  # type: ignore[attr-defined]
                == self.param.shape[self.param.ndim - len(self.prior.distribution.event_shape) :]  # type: ignore[attr-defined]
            )
        ):
            raise self._too_large(shape)
        if split and (shape is None or len(shape) >= self.param.ndim - max(split)):
            raise ValueError(
                f"{self.prior!r} may depend on weights in other shards of {self.name!r}. Use a built-in prior, "
                "or a Distribution whose shape does not reach the sharded dimension."
            )
        if not self.param.is_meta:
            self.density(sharding.local(self.param).detach().requires_grad_(torch.is_grad_enabled()))

    def _too_large(self, shape: torch.Size) -> ValueError:
        return ValueError(
            f"{self.prior!r} has shape {tuple(shape)}, which does not fit {self.name!r}, of shape "
            f"{tuple(self.param.shape)}: weights would count more than once. Reshape the prior, or narrow on=."
        )

    def density(self, w: Tensor) -> Tensor:
        """Return the summed log-density of a prior that is not built in."""
        log_prob = self.prior.log_prob(widened(w))
        if not isinstance(log_prob, Tensor) or (w.requires_grad and torch.is_grad_enabled()) > log_prob.requires_grad:
            raise TypeError(
                f"{self.prior!r} gives no gradient for {self.name!r}. "
                "Its log_prob must return a tensor computed from the weights with torch ops."
            )
        if log_prob.numel() > max(w.numel(), 1) and w.numel():
            raise self._too_large(log_prob.shape)
        return log_prob.sum()

    def unit_shape(self) -> list[int]:
        """Return the shape with one entry for each thing that becomes zero: an element, or a group."""
        dim = self.strengths.dim
        return list(self.param.shape) if dim is None else group_shape(self.param.shape, dim)

    def placed(self) -> Strengths:
        """Return the strengths as this rank's part of the parameter needs them, on its device."""
        key = (self.param.device, self.param.dtype, self.param.shape)
        if self._placed[0] != key or self._placed[1] is not self.strengths or self._placed[2] is not self.factor:
            if not torch.compiler.is_compiling():
                self.check(self.strengths)
            loc, l1, l2, dim, weight = self.strengths
            if l1 is not None and dim is not None and isinstance(l1, Tensor):
                l1 = per_group(l1, self.param.shape, dim, repr(self.name))
            wide = wide_dtype(self.param.dtype)
            placed = (self._place(loc, self.param.dtype), self._place(l1, wide), self._place(l2, wide))
            self._placed = (key, self.strengths, self.factor, Strengths(*placed, dim, weight))
        return self._placed[3]

    def _place(self, value: Any, dtype: torch.dtype) -> Any:
        if not isinstance(value, Tensor):
            return value
        return sharding.own_part(value, self.param, self.unit_shape()).to(self.param.device, dtype)

    def l1(self) -> Value | None:
        """Return the L1 strength that acts: the prior's, times the tuner's factor."""
        l1 = self.placed().l1
        if l1 is None or self.factor is None:
            return l1
        return l1 * self.factor.to(self.param.device, wide_dtype(self.param.dtype))

    def distance(self) -> Tensor:
        return distance(sharding.local(self.param).detach(), self.placed().loc)

    def operands(self, remember: bool) -> Operands:
        refuse_unsupported(self.name, self.param)
        w = sharding.local(self.param).detach()
        loc, _, l2, dim, _ = self.placed()
        memory = self.remembered() if remember and self.sparse else None
        return Operands(w, loc, self.l1(), l2, dim % w.ndim if self.grouped and dim is not None else None, memory)

    @property
    def grouped(self) -> bool:
        """Say whether there are groups of more than one element. Single elements follow the plain rule."""
        return self.strengths.dim is not None and math.prod(self.unit_shape()) < self.param.numel()

    def remembered(self) -> Memory:
        """Return the zeros rule's state, made at first need and moved to wherever the weights now are."""
        w = sharding.local(self.param).detach()
        wide = wide_dtype(w.dtype)
        if self.memory is None or self.memory.pull.shape != w.shape:
            dim = self.strengths.dim
            peak = w.new_zeros(group_shape(w.shape, dim), dtype=wide) if self.grouped and dim is not None else None
            side = torch.zeros_like(w, dtype=torch.int8)
            self.memory = Memory(torch.zeros_like(w, dtype=wide), side, w.new_zeros((), dtype=wide), peak)
        pull, side, age, peak = self.memory
        if (pull.device, pull.dtype) != (w.device, wide) or not same_layout(pull, w):
            self.memory = Memory(
                laid_out_like(pull, w, wide),
                laid_out_like(side, w, torch.int8),
                age.to(w.device, wide),
                None if peak is None else peak.to(w.device, wide),
            )
        return self.memory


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
