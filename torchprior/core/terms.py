"""The state behind a ``Priors``: a model, the terms on its parameters, and their scaling against the data."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from torchprior.core.term import Term
from torchprior.kernels.rules import WINDOW
from torchprior.model import sharding
from torchprior.model.catalogue import Catalogue, Entry
from torchprior.model.checks import refuse_unsupported
from torchprior.priors.base import Prior
from torchprior.priors.distribution import DistributionPrior
from torchprior.priors.values import outlasting, refuse_trainable


class Attached:
    def __init__(self, model: nn.Module, dataset_size: int | None, mse_noise: float | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"Priors attach to an nn.Module, got {type(model).__name__}. Pass the model, and choose its "
                "parameters with on=. Loose parameters can go in an nn.ParameterList."
            )
        if mse_noise is not None and not (is_number(mse_noise, 0) and mse_noise > 0):
            raise ValueError(f"mse_noise is a standard deviation: a finite number above 0, got {mse_noise!r}.")
        self.model = model
        self.dataset_size = None if dataset_size is None else whole_number("dataset_size", dataset_size)
        self.mse_noise = None if mse_noise is None else float(mse_noise)
        self.terms: list[Term] = []
        self.params: list[Tensor] = []  # of the terms
        self.set_gains(1.0, None)
        self.steps = 0  # bound steps so far
        self.revision = 0  # Raise it after changing the terms, so that what was prepared from them is redone.
        self.slots: list[tuple[dict[str, Any], str, Any]] = []  # as catalogue() last found them

    @property
    def unit(self) -> float | None:
        """``k / N``: what one unit of log-density weighs in the loss."""
        if self.dataset_size is None:
            return None
        return (1.0 if self.mse_noise is None else 2 * self.mse_noise**2) / self.dataset_size

    def set_gains(self, multiplier: float, smooth: float | None) -> None:
        """While SparsityTuner steers the multiplier, ``smooth`` stands in for it on everything but L1."""
        self.multiplier, self.smooth_multiplier = multiplier, smooth
        self.gains = multiplier, multiplier if smooth is None else smooth  # on L1 strengths, and on all others
        with outlasting():  # torch.compile may recompile for each new float, but not for a new tensor.
            self.traced_gains = torch.tensor(self.gains, dtype=torch.float64, device="cpu")

    def set_multiplier(self, value: float) -> None:
        if isinstance(value, Tensor) and value.numel() == 1:
            refuse_trainable("The multiplier", value)
            value = value.item()
        if not is_number(value, 0):
            raise ValueError(f"multiplier must be a finite number of 0 or more, got {value!r}.")
        if (old := self.multiplier) == value:
            return
        self.set_gains(float(value), self.smooth_multiplier)
        # The data's pull follows the strength, so its average should span no more steps than the strength
        # takes to change by a factor of e. A jump restarts it, and a slow schedule leaves it long.
        change = abs(math.log(value) - math.log(old)) if old and value else math.inf
        ages = [term.memory.age for term in self.terms if term.memory]
        if ages and change * WINDOW > 1:
            torch._foreach_clamp_max_(ages, 1 / change)

    def extend(self, prior: Prior | Distribution, entries: Sequence[Entry]) -> None:
        """Put ``prior`` on more parameters: on all of them, or on none if one is refused."""
        if isinstance(prior, Distribution):
            prior = DistributionPrior(prior)
        if not isinstance(prior, Prior):
            raise TypeError(
                "A prior is an instance such as GaussianPrior(scale=0.1), of a Prior subclass or of a "
                f"torch.distributions.Distribution, got {prior!r}."
            )
        taken = {id(term.param): term for term in self.terms}
        for entry in entries:
            if id(entry.param) in taken:
                raise ValueError(
                    f"{entry.names[0]!r} already has the prior {taken[id(entry.param)].prior!r}, and takes only "
                    "one. Separate them with on= and exclude=, or use ElasticNetPrior for L1 and L2 together."
                )
        self.terms += [Term(entry, prior, self.unit, len(taken)) for entry in entries]
        self.params += [entry.param for entry in entries]
        self.revision += 1

    def live_terms(self) -> list[Term]:
        """Return the terms that count now."""
        # torch.compile in torch 2.11 guards requires_grad only if it first meets the parameter in a list.
        terms = [term for term, param in zip(self.terms, self.params, strict=True) if param.requires_grad]
        self.check_model()
        for term in terms:
            if isinstance(term.param, nn.UninitializedParameter):  # torch.compile cannot trace is_lazy.
                raise RuntimeError(f"{term.name!r} is lazy and has no values yet. Run one forward pass first.")
        return terms

    def check_model(self) -> None:
        """Raise if the model no longer holds the parameters that the priors are on."""
        for holder, key, held in self.slots:
            if (now := holder.get(key)) is not held and not _is_gathered(held, now):
                self.catalogue()
                return

    def catalogue(self) -> Catalogue:
        """List the model's parameters as they are now. Those with priors may have moved, but must be there."""
        catalogue = Catalogue(self.model)
        gathered = {id(held) for holder, key, held in self.slots if _is_gathered(held, holder.get(key))}
        for term in self.terms:
            if id(term.param) not in catalogue.entries and id(term.param) not in gathered:
                for entry in catalogue.entries.values():
                    if entry.param.requires_grad:
                        refuse_unsupported(entry.names[0], entry.param)
                raise RuntimeError(
                    f"{term.name!r} has been replaced since its prior was attached, as happens in fully_shard, "
                    "weight_norm, to_empty and load_state_dict(assign=True). Attach after that step."
                )
        if not gathered:
            self.slots = catalogue.slots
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
