import copy
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.distributions import AffineTransform, Distribution, Transform, constraints

from torchprior.priors.base import Prior
from torchprior.priors.parts import Density, Part
from torchprior.priors.values import broadcasts, outlasting, refuse_trainable


@final
class DistributionPrior(Prior):
    """A copy of a ``torch.distributions.Distribution`` that follows the weights' device and dtype."""

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = _converted(distribution, None, {})
        self.shape = distribution.batch_shape + distribution.event_shape
        self.bounded = _is_bounded(distribution)
        self._copies: dict[tuple[torch.device, torch.dtype], Distribution] = {}

    def log_prob(self, w: Tensor) -> Tensor:
        key = (w.device, w.dtype)
        if key not in self._copies:
            with outlasting():
                self._copies[key] = _converted(self.distribution, w, {})
        if self.bounded and not torch.compiler.is_compiling() and not self._copies[key].support.check(w).all():  # type: ignore[union-attr]
            raise ValueError(
                f"A weight is outside the support of {self!r}. Use a parametrization that keeps it inside."
            )
        return self._copies[key].log_prob(w)

    def _part(self, names: Sequence[str], unit: float | None) -> Part:
        return DistributionDensity(self, super()._part(names, unit).strength, name=names[0])

    def __repr__(self) -> str:
        return type(self.distribution).__name__


class DistributionDensity(Density):
    def fitted(self, name: str, w: Tensor) -> Part:
        event = self.prior.distribution.event_shape
        if not broadcasts(self.prior.shape, w.shape) or event != w.shape[w.ndim - len(event) :]:
            raise self.misfit(self.prior.shape, w)
        return self

    def reach(self, w: Tensor) -> int:
        return len(self.prior.shape)

    def identity(self) -> str:
        return repr(self.prior)


def _is_bounded(distribution: Any) -> bool:
    # torch gives the real line as the support of any shifted or scaled distribution.
    while all(isinstance(each, AffineTransform) for each in getattr(distribution, "transforms", [None])):
        distribution = distribution.base_dist
    try:
        support = distribution.support
    except NotImplementedError:  # A subclass need not state one.
        return False
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support not in (None, constraints.real)


def _converted(value: Any, like: Tensor | None, seen: dict[int, Any]) -> Any:
    """Copy a distribution, which has no ``to`` method, with every tensor in it made to match ``like``."""
    if isinstance(value, Tensor):
        if like is None:
            refuse_trainable("A parameter of this distribution", value)
            return value.detach().clone()
        return value.to(like.device, like.dtype if value.is_floating_point() else None)
    if type(value) in (list, tuple):
        return type(value)(_converted(item, like, seen) for item in value)
    if not isinstance(value, Distribution | Transform):
        return value
    if id(value) not in seen:
        twin = seen[id(value)] = copy.copy(value)
        for name, item in list(vars(twin).items()):
            vars(twin)[name] = _converted(item, like, seen)
    return seen[id(value)]
