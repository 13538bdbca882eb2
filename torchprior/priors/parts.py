"""A part is one prior on one parameter, in the units of the loss. Each prior's file defines its own."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchprior.kernels.batch import Operands, widened
from torchprior.priors.groups import ELEMENTS, Groups
from torchprior.priors.values import Value


@dataclass(frozen=True, eq=False)
class Part(ABC):
    """``strength`` starts from ``prior`` and is what counts from then on: tuners and saved states replace it."""

    prior: Any
    strength: Value
    loc: Value = 0.0
    SETTINGS: ClassVar[tuple[str, ...]] = ("strength", "loc")  # the fields that are saved, and may be tensors

    @abstractmethod
    def value(self, w: Tensor) -> Tensor:
        """Return the penalty on ``w``, summed, in ops that can be differentiated twice."""

    @abstractmethod
    def log_prob(self, w: Tensor, unit: float) -> Tensor:
        """Return the normalised log-density, where one unit of it weighs ``unit`` in the loss."""

    def link(self, call: int) -> Hashable:
        """Return what it shares with the parts that have one value with it, or ``None`` if it stands alone.

        ``call`` stands for the call of ``attach`` or ``add`` that made it.
        """
        return None

    def joint_value(self, parts: Sequence[Any], weights: Sequence[Tensor]) -> Tensor:
        """Return :meth:`value` for linked ``parts``, of which this is the first."""
        return self.value(weights[0])

    def joint_log_prob(self, parts: Sequence[Any], weights: Sequence[Tensor], unit: float) -> Tensor:
        """Return :meth:`log_prob` for linked ``parts``, of which this is the first."""
        return self.log_prob(weights[0], unit)

    def powers(self) -> list[tuple[Value, int]]:
        """Return each strength with the power of its scale, as in ``strength = unit / scale**power``."""
        return []

    def curvature(self) -> Value:
        """Return the strength of the quadratic term in the penalty."""
        return sum((strength for strength, power in self.powers() if power == 2), 0.0)

    def rescaled(self, factor: float) -> "Part":
        """Return the part for a ``unit`` that many times as large. A stated scale stays, as does a stated strength."""
        return replace(self, strength=self.strength * factor) if self.prior.strength is None else self

    def operands(self, w: Tensor) -> Operands | None:
        """Describe the part to the kernels, if they can apply it."""
        return None

    def fitted(self, name: str, w: Tensor) -> "Part":
        """Return the part in the form that suits the parameter ``w``, or raise if there is none."""
        return self

    def identity(self) -> str:
        """Return what a saved part must share with this one, in words that the user knows."""
        return type(self.prior).__name__


class Smooth(Part):
    """A part that acts through its gradient alone."""


@dataclass(frozen=True, eq=False)
class Sparse(Part):
    """A part that puts groups of weights exactly at ``loc`` once it is bound. ``strength`` is its threshold."""

    groups: Groups = ELEMENTS


@dataclass(frozen=True, eq=False)
class Density(Smooth):
    """Any prior that is known only by its ``log_prob``."""

    name: str = ""  # of the parameter
    SETTINGS = ("strength",)

    def value(self, w: Tensor) -> Tensor:
        return -self.strength * self.log_prob(w, 1.0).sum()

    def log_prob(self, w: Tensor, unit: float) -> Tensor:
        log_prob = self.prior.log_prob(widened(w))
        needs_gradient = w.requires_grad and torch.is_grad_enabled()
        if not isinstance(log_prob, Tensor) or (needs_gradient and not log_prob.requires_grad):
            raise TypeError(
                f"{self.prior!r} gives no gradient for {self.name!r}. "
                "Its log_prob must return a tensor computed from the weights with torch ops."
            )
        if log_prob.numel() > w.numel() > 0:
            raise self.misfit(log_prob.shape, w)
        return log_prob

    def rescaled(self, factor: float) -> Part:
        return replace(self, strength=self.strength * factor)

    def reach(self, w: Tensor) -> int:
        """Return over how many of the last dimensions the prior may vary, or tie weights together."""
        return max(w.ndim, 1)

    def misfit(self, shape: torch.Size, w: Tensor) -> ValueError:
        return ValueError(
            f"{self.prior!r} has shape {tuple(shape)}, which does not fit {self.name!r}, of shape {tuple(w.shape)}: "
            "weights would count more than once. Reshape the prior, or narrow on=."
        )
