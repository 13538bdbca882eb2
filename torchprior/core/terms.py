"""A model's terms and their scaling against the data. All changes to either go through ``Terms``."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from types import MappingProxyType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torchprior.core.term import Term
from torchprior.kernels.batch import Memory
from torchprior.kernels.rules import WINDOW
from torchprior.model import sharding
from torchprior.model.catalogue import Catalogue
from torchprior.model.checks import refuse_unsupported
from torchprior.model.selection import Meaning, Selector, Stale, flattened, select
from torchprior.priors.parts import Part
from torchprior.priors.stack import Stack, as_priors
from torchprior.priors.values import Value, outlasting, refuse_trainable, tensor_like


class Observer(Protocol):
    """A tuner that follows the bound steps."""

    def _before_step(self, chosen: Iterable[Term], grad_scale: Tensor | None, skip: Tensor | None) -> None:
        """Read the gradients of ``chosen``, which are still the data's alone."""

    def _after_step(self) -> None:
        """Note that ``Terms.steps`` has risen."""


class Terms:
    remark = ""  # a tuner's, which the summary shows
    decays: Mapping[Tensor, float] = MappingProxyType({})  # a tuner's, on any parameters, which bound steps add

    def __init__(self, model: nn.Module, dataset_size: int | None, mse_noise: float | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"Priors attach to an nn.Module, got {type(model).__name__}. Pass the model, and choose its "
                "parameters with on=. Loose parameters can go in an nn.ParameterList."
            )
        self.model = model
        self.dataset_size = None if dataset_size is None else whole_number("dataset_size", dataset_size)
        self.set_mse_noise(mse_noise)
        self._use_multiplier(1.0)
        self.of: dict[Tensor, Term] = {}  # by each parameter that the term depends on
        self._listed: list[tuple[list[Tensor], Term]] = []
        self.steps = 0  # of the bound optimizers
        self._stepped: set[Term] = set()  # stands for the optimizers that have taken part in the last step
        self.observer: Observer | None = None
        self.revision = 0  # It rises when the terms change, so that what was prepared from them is redone.
        self._catalogue = Catalogue(model)  # as catalogue() last found the model

    def __getstate__(self) -> dict[str, Any]:
        self.revision += 1  # Sending the zeros rule's state to another process moves it.
        return vars(self)

    def __iter__(self) -> Iterator[Term]:
        return (term for _, term in self._listed)

    @property
    def unit(self) -> float | None:
        """``k / N``: what one unit of log-density weighs in the loss."""
        if self.dataset_size is None:
            return None
        return (1.0 if self.mse_noise is None else 2 * self.mse_noise**2) / self.dataset_size

    def add(self, given: Stack, on: "Selector | None", exclude: "Selector | None" = None) -> None:
        """Put priors on more parameters: on all of them, or on none if one is refused."""
        priors = as_priors(given)
        selectors = flattened(self.model if on is None else on), flattened(() if exclude is None else exclude)
        try:
            chosen = select(self._catalogue, *selectors, fresh=False)
        except Stale:
            chosen = select(self.catalogue(), *selectors, fresh=True)
        new: dict[Tensor, Term] = {}
        for entry, meaning in chosen.items():
            if not (entry.param in new and meaning is Meaning.USED):  # Several stored tensors may make one value.
                term = Term(entry, meaning, priors, self.unit, len(self.of))
                for param in term.sources:
                    if other := self.of.get(param) or new.get(param):
                        raise ValueError(
                            f"{other.name!r} already has the prior {other.parts[0].prior!r}. Separate the two with on= "
                            "and exclude=. If you want both, give them as one list: attach(model, [first, second])."
                        )
                    new[param] = term
        self.of |= new
        self._listed += [(term.sources, term) for term in dict.fromkeys(new.values())]
        self.revision += 1

    def hand_to(self, tuner: Observer) -> None:
        """Have ``tuner`` follow the bound steps, in the place of any other."""
        self.observer, self.remark, self.decays = tuner, "", {}

    def set_strength(self, term: Term, index: int, strength: Value) -> None:
        """Change the strength of ``term.parts[index]``."""
        term.replace_parts(replace(p, strength=strength) if i == index else p for i, p in enumerate(term.parts))
        self.revision += 1

    @torch.no_grad()
    def hold(self, term: Term, held: Tensor | None) -> None:
        """Put at ``loc`` the groups for which ``held`` is true, and have every bound step keep them there."""
        term.held, term.version = held, None
        if held is not None:
            w = sharding.local(term.param)
            torch.where(held, tensor_like(term.placed()[term.centred].loc, w), w, out=w)
        self.revision += 1

    def restore(
        self, settings: Mapping[str, Any], states: Sequence[tuple[tuple[Part, ...], Any, Memory | None]]
    ) -> None:
        """Take over saved settings, and the parts, held groups and memory of each term."""
        for term, (parts, held, memory) in zip(self, states, strict=True):
            term.replace_parts(parts)
            term.held, term.memory, term.version = held, memory, None
        self.dataset_size, self.mse_noise, self.steps = (
            settings["dataset_size"],
            settings["mse_noise"],
            settings["steps"],
        )
        self._use_multiplier(settings["multiplier"])
        self._stepped.clear()
        self.revision += 1

    def count_step(self, first: Term) -> None:
        """Count a step of the optimizer whose first term is ``first``. Optimizers that share the model count once."""
        if self._stepped and first not in self._stepped:
            self._stepped.add(first)
            return
        self.steps, self._stepped = self.steps + 1, {first}
        if self.observer is not None:
            self.observer._after_step()

    def set_mse_noise(self, noise: float | None) -> None:
        """Change the noise by which strengths are read as scales. The strengths stay."""
        if noise is not None and not (is_number(noise, 0) and noise > 0):
            raise ValueError(f"mse_noise is a standard deviation: a finite number above 0, got {noise!r}.")
        self.mse_noise = None if noise is None else float(noise)

    @outlasting()
    def revise_mse_noise(self, noise: float | None) -> None:
        """Change the noise, and with it the strength of each prior that was stated by its scale."""
        before = self.unit
        self.set_mse_noise(noise)
        if before and self.unit and self.unit != before:
            for term in self:
                term.replace_parts(part.rescaled(self.unit / before) for part in term.parts)
            self.revision += 1

    def set_multiplier(self, value: float) -> None:
        if isinstance(value, Tensor) and value.numel() == 1:
            refuse_trainable("The multiplier", value)
            value = value.item()
        if not is_number(value, 0):
            raise ValueError(f"multiplier must be a finite number of 0 or more, got {value!r}.")
        if (old := self.multiplier) == value:
            return
        self._use_multiplier(float(value))
        # The data's pull follows the strength, so its average should span no more steps than the strength
        # takes to change by a factor of e. A jump restarts it, and a slow schedule leaves it long.
        change = abs(math.log(value) - math.log(old)) if old and value else math.inf
        ages = [term.memory.age for term in self if term.memory]
        if ages and change * WINDOW > 1:
            torch._foreach_clamp_max_(ages, 1 / change)

    @outlasting()
    def _use_multiplier(self, value: float) -> None:
        self.multiplier: float = value
        # torch.compile may recompile for each new float, but not for a new tensor.
        self.traced_multiplier = torch.tensor(value, dtype=torch.float64, device="cpu")

    def live(self) -> list[Term]:
        """Return the terms that count now."""
        # torch.compile guards requires_grad only if it first meets the parameter in a list.
        terms = [term for sources, term in self._listed if any(param.requires_grad for param in sources)]
        self.check_model()
        for term in terms:
            if isinstance(term.param, nn.UninitializedParameter):  # torch.compile cannot trace is_lazy.
                raise RuntimeError(f"{term.name!r} is lazy and has no values yet. Run one forward pass first.")
        return terms

    def check_model(self) -> None:
        """Raise if the model no longer holds the parameters that the priors are on."""
        for holder, key, held in self._catalogue.slots:
            if (now := holder.get(key)) is not held and not _is_gathered(held, now):
                self.catalogue()
                return

    def catalogue(self) -> Catalogue:
        """List the model's parameters as they are now. Those with priors may have moved, but must be there."""
        catalogue = Catalogue(self.model)
        gathered = {held for holder, key, held in self._catalogue.slots if _is_gathered(held, holder.get(key))}
        for param, term in self.of.items():
            if param in catalogue.entries:
                term.refuse_ambiguity(catalogue.entries[param])
            elif param not in gathered:
                for entry in catalogue.entries.values():
                    if entry.param.requires_grad:
                        refuse_unsupported(entry.names[0], entry.param)
                raise RuntimeError(
                    f"{term.name!r} has been replaced since its prior was attached, as happens in fully_shard, "
                    "weight_norm, to_empty and load_state_dict(assign=True). Attach after that step."
                )
        if not gathered:
            self._catalogue = catalogue
        return catalogue


def _is_gathered(held: Any, now: Any) -> bool:
    """From forward to backward, FSDP2 puts a gathered stand-in in the place of a sharded parameter."""
    if now is held or now is None or not sharding.is_sharded(held):
        return False
    return not sharding.is_sharded(now) or now.device_mesh != held.device_mesh


def is_number(value: Any, lowest: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and lowest <= float(value) < math.inf


def whole_number(name: str, value: Any) -> int:
    if not (is_number(value, 1) and value == int(value)):
        raise ValueError(f"{name} must be a whole number above 0, got {value!r}.")
    return int(value)
