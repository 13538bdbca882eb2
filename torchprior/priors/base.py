"""The base of all priors, and the shared parts of the built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchprior.priors.parts import Density, Part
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

    def _part(self, names: Sequence[str], unit: float | None) -> Part:
        """Resolve for the parameter that answers to ``names``. ``unit`` is ``k / N``, where known."""
        return Density(self, known(unit, f"{self!r} is a density", ""), name=names[0])

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def known(unit: float | None, cause: str, alternative: str) -> float:
    if unit is None:
        raise ValueError(
            f"{cause}, so it needs dataset_size: the number of terms that the loss averages over on the whole "
            f"training set. Pass dataset_size= to attach{alternative}."
        )
    return unit


class BuiltinPrior(Prior):
    """An immutable prior whose part the kernels can apply."""

    def __init_subclass__(cls) -> None:
        if "log_prob" in vars(cls):
            raise TypeError(
                f"{cls.__name__} overrides log_prob of a built-in prior, whose penalty would not follow it. "
                "Subclass torchprior.Prior instead."
            )

    def log_prob(self, w: Tensor) -> Tensor:
        """Return the normalised log-density of ``w``: one value per element, or per group."""
        return self._part((), 1.0).fitted("this tensor", w).log_prob(w, 1.0)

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

    def _resolved(self, names: Sequence[str], unit: float | None, power: int) -> tuple[Value, Value]:
        """Return the strength, which is ``unit / scale**power``, and the loc. A bare tensor has no ``names``."""
        owner = type(self).__name__
        if self.scale is not None:
            strength: Value = known(unit, f"{self!r} has a scale", ", or give strength= instead")
            scale = look_up(owner, "scale", self.scale, names)
            if isinstance(scale, Tensor):
                scale = scale.to(torch.float32 if scale.is_mps else torch.float64)
            for _ in range(power):  # A float's power raises where it overflows.
                strength = strength / scale
        elif names and self.strength is not None:
            strength = look_up(owner, "strength", self.strength, names)
        else:
            raise ValueError(
                f"{self!r} needs a scale for log_prob: a strength is a density only beside a data-set size. "
                "Give scale=, or use attach(model, prior, dataset_size=...).log_prob()."
            )
        return strength, look_up(owner, "loc", self.loc, names)

    def __repr__(self) -> str:
        given = {name: v for name, v in vars(self).items() if v is not None and not name.startswith("_")}
        shown = {name: v for name, v in given.items() if not same({name: v}, {"loc": 0.0})}
        return f"{type(self).__name__}({', '.join(f'{name}={describe(v)}' for name, v in shown.items())})"
