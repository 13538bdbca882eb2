"""One prior on one parameter."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchprior.kernels.batch import Memory, Operands, laid_out_like, same_layout, wide_dtype
from torchprior.model import checks, sharding
from torchprior.model.catalogue import Entry
from torchprior.priors.base import BuiltinPrior, Prior, Strengths
from torchprior.priors.distribution import DistributionPrior
from torchprior.priors.group_laplace import group_shape, per_group
from torchprior.priors.values import Value, distance, outlasting, tensor_like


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
        self.version: int | None = None  # of the weights, as the last bound step left them
        self._placed: tuple[Any, ...] = (None, None, None)
        if self.param.requires_grad and not is_lazy(self.param):
            self.placed()

    @property
    def kind(self) -> str:
        """The name of the class that the user gave."""
        return type(self.prior.distribution if isinstance(self.prior, DistributionPrior) else self.prior).__name__

    @property
    def sparse(self) -> bool:
        return self.strengths.l1 is not None

    @property
    def builtin(self) -> bool:
        return self.strengths.weight is None

    @property
    def batchable(self) -> bool:
        """Say whether the kernels can take it. Other priors may depend on the shape of the tensor."""
        return self.builtin or (isinstance(self.prior, DistributionPrior) and not self.prior.shape)

    def check(self, strengths: Strengths) -> None:
        checks.check(self.name, self.param, self.prior, strengths)

    def refuse_own_gradients(self) -> None:
        if not (self.builtin or is_lazy(self.param) or self.param.is_meta) and self.param.requires_grad:
            checks.refuse_own_gradients(self.prior, sharding.local(self.param))

    def density(self, w: Tensor) -> Tensor:
        """Return the summed log-density of a prior that is not built in."""
        return checks.checked_log_prob(self.name, self.prior, w).sum()

    def unit_shape(self) -> list[int]:
        """Return the shape with one entry for each thing that becomes zero: an element, or a group."""
        dim = self.strengths.dim
        return list(self.param.shape) if dim is None else group_shape(self.param.shape, dim)

    def placed(self) -> Strengths:
        """Return the strengths as this rank's part of the parameter needs them, on its device."""
        key = (self.param.device, self.param.dtype, self.param.shape)
        if self._placed[0] == key and self._placed[1] is self.strengths:
            return self._placed[2]
        if torch.compiler.is_compiling():
            return self._place_all()
        with outlasting():
            self.check(self.strengths)
            self._placed = (key, self.strengths, self._place_all())
        return self._placed[2]

    def _place_all(self) -> Strengths:
        loc, l1, l2, dim, weight = self.strengths
        if dim is not None and isinstance(l1, Tensor):
            l1 = per_group(l1, self.param.shape, dim, repr(self.name))
        wide = wide_dtype(self.param.dtype)
        return Strengths(self._place(loc, self.param.dtype), self._place(l1, wide), self._place(l2, wide), dim, weight)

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

    def strength_norm(self) -> Tensor:
        """Return the largest norm that the pull can have at a solution."""
        l1, count = self.strengths.l1, math.prod(self.unit_shape())
        largest = sharding.local(l1).max() if isinstance(l1, Tensor) else l1
        return tensor_like(largest, self.remembered().age) * math.sqrt(count)

    def distance(self) -> Tensor:
        return distance(sharding.local(self.param).detach(), self.placed().loc)

    def operands(self, remember: bool) -> Operands:
        checks.refuse_unsupported(self.name, self.param)
        w = sharding.local(self.param).detach()
        loc, _, l2, dim, weight = self.placed()
        if weight is not None:
            return Operands(w, loc, None, weight, None, log_prob=self.prior.log_prob)
        memory = self.remembered() if remember and self.sparse else None
        return Operands(w, loc, self.l1(), l2, dim % w.ndim if self.grouped and dim is not None else None, memory)

    @property
    def grouped(self) -> bool:
        """Say whether there are groups of more than one element. Single elements follow the plain rule."""
        return self.strengths.dim is not None and math.prod(self.unit_shape()) < self.param.numel()

    @outlasting()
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
