"""The base of all priors, and the shared parts of the built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchprior.priors.values import Setting, Value, describe, look_up, own, same


class Prior(ABC):
    r"""A density over weights. A subclass writes :meth:`log_prob` and nothing else.

    The penalty is :math:`-k \sum \log p(w) / N`, with whatever constants ``log_prob`` holds.

    Example:
        >>> class Logistic(Prior):
        ...     def log_prob(self, w):
        ...         return -w - 2 * torch.nn.functional.softplus(-w)
        >>> Logistic().log_prob(torch.zeros(1)).exp()
        tensor([0.2500])
    """

    @abstractmethod
    def log_prob(self, w: Tensor) -> Tensor:
        """Return the normalised log-density of ``w``: one value per element, or per group."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Strengths(NamedTuple):
    """A prior on one parameter, in the units of the loss.

    A built-in prior costs ``l1 * norm(d) + l2 / 2 * d**2``, where ``d = w - loc`` and the norm is over each
    index of ``dim``, or each element. Any other prior costs ``-weight * log_prob(w)``.
    """

    loc: Value = 0.0
    l1: Value | None = None
    l2: Value | None = None
    dim: int | None = None
    weight: float | None = None


class BuiltinPrior(Prior):
    """An immutable prior that :class:`Strengths` describes in full, so that kernels can apply it."""

    def __init_subclass__(cls) -> None:
        if "log_prob" in vars(cls):
            raise TypeError(
                f"{cls.__name__} overrides log_prob of a built-in prior, whose penalty would not follow it. "
                "Subclass torchprior.Prior instead."
            )

    @abstractmethod
    def _strengths(self, names: Sequence[str], unit: float | None) -> Strengths:
        """Resolve for the parameter with these names. ``unit`` is ``k / N``, where known."""

    @abstractmethod
    def _log_prob(self, w: Tensor, rates: Strengths) -> Tensor:
        """Return the log-density, given the strengths at a ``unit`` of 1."""

    @abstractmethod
    def _has_scale(self) -> bool: ...

    def log_prob(self, w: Tensor) -> Tensor:
        """Return the normalised log-density of ``w``: one value per element, or per group."""
        if not self._has_scale():
            raise ValueError(
                f"{self!r} needs a scale for log_prob: a strength is a density only beside a data-set size. "
                "Give scale=, or use attach(model, prior, dataset_size=...).log_prob()."
            )
        return self._log_prob(w, self._strengths((), 1.0))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable. Make a new one, or set priors.multiplier.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and same(vars(self), vars(other))

    def __hash__(self) -> int:
        return hash(type(self))


class ScaledPrior(BuiltinPrior):
    """A built-in prior that is stated by one ``scale`` or one ``strength``."""

    scale: Setting | None
    strength: Setting | None
    loc: Setting
    _POWER: ClassVar[int]  # strength = unit / scale ** _POWER

    def __init__(self, scale: Setting | None = None, *, strength: Setting | None = None, loc: Setting = 0.0) -> None:
        owner = type(self).__name__
        if (scale is None) == (strength is None):
            raise ValueError(
                f"{owner} needs exactly one of scale (the spread of a weight) and strength (the factor "
                f"in the loss), got {'neither' if scale is None else 'both'}."
            )
        vars(self).update(
            scale=None if scale is None else own(owner, "scale", scale),
            strength=None if strength is None else own(owner, "strength", strength),
            loc=own(owner, "loc", loc),
        )

    def _has_scale(self) -> bool:
        return self.scale is not None

    def _loc(self, names: Sequence[str]) -> Value:
        return look_up(type(self).__name__, "loc", self.loc, names)

    def _strength(self, names: Sequence[str], unit: float | None) -> Value:
        owner = type(self).__name__
        if self.strength is not None:
            return look_up(owner, "strength", self.strength, names)
        if unit is None:
            raise ValueError(
                f"{self!r} has a scale, so it needs dataset_size: the number of terms that the loss averages "
                "over on the whole training set. Pass dataset_size= to attach, or give strength= instead."
            )
        assert self.scale is not None
        scale = look_up(owner, "scale", self.scale, names)
        if isinstance(scale, Tensor):
            scale = scale.to(torch.float32 if scale.is_mps else torch.float64)
        strength: Value = unit
        for _ in range(self._POWER):
            strength = strength / scale
        return strength

    def __repr__(self) -> str:
        shown = {name: v for name, v in vars(self).items() if v is not None and not same({name: v}, {"loc": 0.0})}
        return f"{type(self).__name__}({', '.join(f'{name}={describe(v)}' for name, v in shown.items())})"
