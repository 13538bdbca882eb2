"""The priors on one parameter."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchprior.kernels.batch import Memory, laid_out_like, wide_dtype
from torchprior.model import checks, sharding
from torchprior.model.catalogue import Entry
from torchprior.priors.parts import Part, Sparse
from torchprior.priors.values import distance, outlasting


class Term:
    """A parameter with its parts, of which at most one is sparse. Only ``Terms`` may change one."""

    def __init__(self, entry: Entry, parts: Sequence[Part], source: int) -> None:
        self.name, self.param = entry.names[0], entry.param
        self.source = source  # Terms from one call of attach or add share this number.
        self.parts = self.stated = tuple(parts)  # as they are now, and as they were attached
        self.held: Tensor | None = None  # true for this rank's groups that every bound step leaves at loc
        self.memory: Memory | None = None
        self.version: int | None = None  # of the weights, as the last bound step left them
        self._placed: tuple[Any, tuple[Part, ...]] = (None, ())
        if self.param.requires_grad and not is_lazy(self.param):
            self.placed()

    @property
    def sparse(self) -> Sparse | None:
        return next((part for part in self.parts if isinstance(part, Sparse)), None)

    @property
    def centred(self) -> int:
        """The index of the part whose ``loc`` is the term's: the sparse one, or else the first."""
        return self.parts.index(self.sparse or self.parts[0])

    def replace_parts(self, parts: Iterable[Part]) -> None:
        self.parts, self._placed = tuple(parts), (None, ())

    def group_shape(self) -> list[int]:
        """Return the shape with one entry for each thing that becomes zero, over all ranks."""
        return sparse.groups.shape(self.param.shape) if (sparse := self.sparse) else list(self.param.shape)

    def placed(self) -> tuple[Part, ...]:
        """Return the parts as this rank's share of the parameter needs them, on its device."""
        key = (self.param.device, self.param.dtype, self.param.shape)
        if self._placed[0] == key:
            return self._placed[1]
        if torch.compiler.is_compiling():
            return tuple(self._place(part.fitted(repr(self.name), self.param)) for part in self.parts)
        self._placed = (key, self.place(self.parts))
        return self._placed[1]

    @outlasting()
    def place(self, parts: Sequence[Part]) -> tuple[Part, ...]:
        return tuple(self._place(checks.checked(self.name, self.param, part)) for part in parts)

    def _place(self, part: Part) -> Part:
        param, settings = self.param, {}
        shape = part.groups.shape(param.shape) if isinstance(part, Sparse) else param.shape
        for field in part.SETTINGS:
            if isinstance(value := getattr(part, field), Tensor):
                dtype = param.dtype if field == "loc" else wide_dtype(param.dtype)
                settings[field] = sharding.own_part(value, param, shape).to(param.device, dtype)
        return replace(part, **settings) if settings else part

    def distance(self) -> Tensor:
        """Return how far this rank's weights are from ``loc``."""
        return distance(sharding.local(self.param).detach(), self.placed()[self.centred].loc)

    @outlasting()
    def remembered(self) -> Memory:
        """Return the zeros rule's state, made at first need and moved to wherever the weights now are."""
        assert self.sparse is not None
        w, groups = sharding.local(self.param).detach(), self.sparse.groups
        wide = wide_dtype(w.dtype)
        if self.memory is None or self.memory.pull.shape != w.shape:
            peak = w.new_zeros(groups.shape(w.shape), dtype=wide) if groups.size(self.param.shape) > 1 else None
            side = torch.zeros_like(w, dtype=torch.int8)
            self.memory = Memory(torch.zeros_like(w, dtype=wide), side, w.new_zeros((), dtype=wide), peak)
        pull, side, age, peak = self.memory
        pull, side = laid_out_like(pull, w, wide), laid_out_like(side, w, torch.int8)
        self.memory = Memory(pull, side, age.to(w.device, wide), None if peak is None else peak.to(w.device, wide))
        return self.memory
