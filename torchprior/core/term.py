"""The priors on one parameter."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchprior.kernels.batch import Memory, laid_out_like, wide_dtype
from torchprior.model import checks, sharding
from torchprior.model.catalogue import Entry
from torchprior.model.selection import Meaning
from torchprior.priors.base import Prior
from torchprior.priors.gaussian import Quadratic
from torchprior.priors.groups import Labelled
from torchprior.priors.parts import Part, Sparse
from torchprior.priors.posterior import Share
from torchprior.priors.values import distance, outlasting


class Term:
    """A parameter with its parts, of which at most one is sparse. Only ``Terms`` may change one."""

    def __init__(
        self, entry: Entry, meaning: Meaning, priors: Sequence[Prior], unit: float | None, source: int
    ) -> None:
        self.param, self._meaning = entry.param, meaning
        self.computed = entry.computed if meaning is Meaning.USED else None  # The priors are then on its value.
        self.sources: list[Tensor] = self.computed.sources if self.computed else [entry.param]
        self.name = entry.names[0] if self.stores_zeros else entry.used_names[0]
        self.source = source  # Terms from one call of attach or add share this number.
        keys = entry.keys + entry.used_names if self.stores_zeros else entry.used_names
        self.parts = self.stated = tuple(prior._part(keys, unit) for prior in priors)  # now, and when attached
        self.held: Tensor | None = None  # true for this rank's groups that every bound step leaves at loc
        self.memory: Memory | None = None
        self.version: int | None = None  # of the weights, as the last bound step left them
        self._placed: tuple[Any, tuple[Part, ...]] = (None, ())
        if len(sparse := [part.prior for part in self.parts if isinstance(part, Sparse)]) > 1:
            raise ValueError(
                f"A list may hold one sparse prior, and this one has {sparse}. Put them on different parameters, or "
                "add the penalty() of a second attach() to the loss, which gives no zeros."
            )
        self.refuse_ambiguity(entry)
        checks.refuse_unreachable(self.name, self.parts, self.sources, self.stores_zeros)
        if self.trainable and not is_lazy(self.param):
            self.placed()

    def refuse_ambiguity(self, entry: Entry) -> None:
        """Refuse priors on a stored tensor that may be meant for the value which the model computes from it."""
        if self.computed or not entry.computed or entry.computed.masked or self._meaning is Meaning.STORED:
            return
        if self._meaning is Meaning.USED or not all(
            isinstance(p, Share) or (isinstance(p, Quadratic) and checks.is_zero(p.loc)) for p in self.parts
        ):
            raise ValueError(
                f"The model uses {entry.used_names[0]!r}, which it computes from the stored {entry.names[0]!r}, and "
                f"{self.parts[0].prior!r} could be meant for either. Attach after parametrizing, and put the name of "
                "the one that you mean in on=, or leave it out with exclude=."
            )

    def weights(self) -> Tensor:
        """Return what the priors are on."""
        return self.computed.value() if self.computed else self.param

    @property
    def trainable(self) -> bool:
        return any(param.requires_grad for param in self.sources)

    @property
    def stores_zeros(self) -> bool:
        """Say whether a zero in ``param`` is a zero in the weights."""
        return self.computed is None or self.computed.masked

    @property
    def sparse(self) -> Sparse | None:
        return next((part for part in self.parts if isinstance(part, Sparse)), None)

    @property
    def labelled(self) -> Labelled | None:
        """The sparse part's groups, if labels make them."""
        return sparse.groups if (sparse := self.sparse) and isinstance(sparse.groups, Labelled) else None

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
            return tuple(self._place(part.fitted(repr(self.name), self.weights())) for part in self.parts)
        self._placed = (key, self.place(self.parts))
        return self._placed[1]

    def stated_centre(self) -> Part:
        """Return the ``centred`` part as it was attached, before any tuner set its strength, placed on this rank."""
        return self.place([self.stated[self.centred]])[0]

    @outlasting()
    def place(self, parts: Sequence[Part]) -> tuple[Part, ...]:
        return tuple(self._place(checks.checked(self.name, self.weights(), part)) for part in parts)

    def _place(self, part: Part) -> Part:
        param, settings = self.weights(), {}
        shape = part.groups.shape(param.shape) if isinstance(part, Sparse) else param.shape
        for field in part.SETTINGS:
            if isinstance(value := getattr(part, field), Tensor):
                dtype = param.dtype if field == "loc" else wide_dtype(param.dtype)
                settings[field] = sharding.own_part(value, param, shape).to(param.device, dtype)
        return replace(part, **settings) if settings else part

    def distance(self) -> Tensor:
        """Return how far this rank's weights are from ``loc``."""
        return distance(sharding.local(self.weights()).detach(), self.placed()[self.centred].loc)

    @outlasting()
    def remembered(self) -> Memory:
        """Return the zeros rule's state, made at first need and moved to wherever the weights now are."""
        assert self.sparse is not None
        w, groups = sharding.local(self.param).detach(), self.sparse.groups
        wide = wide_dtype(w.dtype)
        if self.memory is None or self.memory.pull.shape != w.shape:
            peak = w.new_zeros(groups.shape(w.shape), dtype=wide) if groups.has_several(self.param.shape) else None
            side = torch.zeros_like(w, dtype=torch.int8)
            self.memory = Memory(torch.zeros_like(w, dtype=wide), side, w.new_zeros((), dtype=wide), peak)
        pull, side, age, peak = self.memory
        pull, side = laid_out_like(pull, w, wide), laid_out_like(side, w, torch.int8)
        self.memory = Memory(pull, side, age.to(w.device, wide), None if peak is None else peak.to(w.device, wide))
        return self.memory


def linked(pairs: Iterable[tuple[Term, Part]]) -> list[tuple[list[Term], list[Part]]]:
    """Sort parts, with their terms, into the sets that each have one joint value. Most sets hold one part."""
    sets: dict[Hashable, tuple[list[Term], list[Part]]] = {}
    for index, (term, part) in enumerate(pairs):
        link = part.link(term.source)
        terms, parts = sets.setdefault(index if link is None else (link,), ([], []))
        terms.append(term)
        parts.append(part)
    return list(sets.values())
