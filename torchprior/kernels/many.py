"""The primitives of ``rules`` for lists of tensors: one ``_foreach`` call each, in place where that is allowed.

An operand is a ``Many``, a float, or a 0-dim tensor. A float of 0 or 1 costs no pass over memory.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchprior.kernels.batch import wide_dtype


def on_cpu(tensor: Tensor) -> bool:
    """All that torch ops do differently on a CPU goes through here, so that tests can run the other way too."""
    return tensor.is_cpu


class Many:
    """Tensors that stand for one number in the rules."""

    __slots__ = ("all",)

    def __init__(self, tensors: Any) -> None:
        self.all: list[Tensor] = tensors

    def __mul__(self, other: Any) -> Any:
        return times(self, other)

    __rmul__ = __mul__

    def __neg__(self) -> "Many":
        return Many(torch._foreach_neg(self.all))

    def __add__(self, other: float) -> "Many":
        return Many(torch._foreach_add(self.all, other))

    def __truediv__(self, other: float) -> "Many":
        return times(self, 1 / other)

    def __rtruediv__(self, other: float) -> "Many":
        return rescale(Many(torch._foreach_reciprocal(self.all)), other)

    def __sub__(self, other: Any) -> "Many":
        return self if _is(other, 0) else Many(torch._foreach_sub(widened(self).all, _plain(other)))


def _is(value: Any, number: float) -> bool:
    return type(value) in (float, int) and value == number


def _plain(value: Any) -> Any:
    return value.all if isinstance(value, Many) else value


@lru_cache(16)
def _as_tensor(number: float, dtype: torch.dtype) -> Tensor:
    """On a CPU, an op that is given a float wraps and casts it for each tensor, which takes longer than the op."""
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def widened(x: Many) -> Many:
    """Return ``x`` in float32 at least."""
    return x if x.all[0].itemsize >= 4 else Many([tensor.float() for tensor in x.all])


def times(x: Any, factor: Any) -> Any:
    if not isinstance(x, Many):
        return x and x * factor
    return Many(torch._foreach_mul(x.all, _plain(factor)))


def rescale(x: Many, factor: Any) -> Many:
    if type(factor) is float and factor != 1 and (first := x.all[0]).itemsize >= 4 and on_cpu(first):
        factor = _as_tensor(factor, first.dtype)
    if not _is(factor, 1):
        torch._foreach_mul_(x.all, _plain(factor))
    return x


def add(x: Any, y: Many, factor: Any) -> Any:
    if _is(factor, 0):
        return x
    if _is(x, 0):
        return times(y, factor)
    if isinstance(factor, Many):
        torch._foreach_addcmul_(x.all, y.all, factor.all)
    elif isinstance(factor, Tensor):  # As alpha=, it would be read from the device.
        torch._foreach_add_(x.all, times(widened(y), factor).all)
    else:
        torch._foreach_add_(x.all, y.all, alpha=factor)
    return x


def either(x: Many, y: Any) -> Many:
    if not _is(y, 0):
        torch._foreach_clamp_min_(x.all, _plain(y))
    return x


def clamp(x: Any, bound: Any) -> Any:
    if not isinstance(x, Many):
        return x.clamp_(-bound, bound) if isinstance(x, Tensor) else max(-bound, min(x, bound))
    if on_cpu(x.all[0]) and not isinstance(bound, Many):  # There a _foreach call is only a loop, and this is one pass.
        return Many([tensor.clamp_(-bound, bound) for tensor in x.all])
    torch._foreach_clamp_max_(x.all, _plain(bound))
    torch._foreach_clamp_min_(x.all, _plain(-bound))
    return x


def on_side(x: Many, side: Many) -> Many:
    if on_cpu(first := x.all[0]):
        signs, zero = [way.type_as(first) for way in side.all], _as_tensor(0.0, first.dtype)
        torch._foreach_mul_(signs, x.all)
        return Many([tensor.gt_(zero) for tensor in signs])
    signs = list(torch._foreach_mul(x.all, side.all))
    torch._foreach_sign_(signs)
    torch._foreach_clamp_min_(signs, 0)
    return Many(signs)


def signed(x: Many, size: Any) -> Any:
    return 0.0 if _is(size, 0) else rescale(Many(torch._foreach_sign(x.all)), size)


def finite(x: Many) -> Many:
    return Many([tensor.nan_to_num(0.0, 0.0, 0.0) for tensor in x.all])


def overrule(x: Many, by: Many) -> Many:
    """In float32, a weight within about 1e-38 times the strength of ``loc`` counts as being there."""
    return Many(torch._foreach_add(x.all, by.all, alpha=torch.finfo(x.all[0].dtype).max))


def blend(x: Many, other: Any, keep: Many) -> Many:
    x = rescale(x, keep)
    if not _is(other, 0):
        torch._foreach_sub_(keep.all, 1)
        add(x, keep, -other)
    return x


def norm1(x: Many, factor: Any) -> list[Tensor]:
    return _norm(x, factor, 1)


def norm2(x: Many, factor: Any) -> list[Tensor]:
    return _norm(x, factor, 2)


def _norm(x: Many, factor: Any, power: int) -> list[Tensor]:
    """Return terms for ``total``. Adding two such lists, as the rules do, costs no op."""
    if _is(factor, 0):
        return []
    wide = wide_dtype(x.all[0].dtype)
    if on_cpu(x.all[0]) or isinstance(factor, Many):  # On a CPU, torch's own norms are slow or lose digits.
        terms = Many(torch._foreach_abs(x.all)) if power == 1 else times(x := widened(x), x)
        if isinstance(factor, Many):
            terms, factor = rescale(widened(terms), factor), 1.0
        return [total([tensor.sum(dtype=wide) for tensor in terms.all], factor)]
    return [factor * torch.stack(torch._foreach_norm(x.all, power, dtype=wide)).pow(power).sum()]


def total(terms: list[Tensor], factor: float) -> Any:
    """Return ``factor`` times the sum of 0-dim tensors."""
    if not terms:
        return 0.0
    found = torch.stack(terms).sum() if len(terms) > 1 else terms[0]
    return found if factor == 1 else found * factor
