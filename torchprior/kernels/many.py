"""The primitives of ``rules`` for lists of tensors: one ``_foreach`` call each, in place where that is allowed.

An operand is a ``Many``, a float, or a 0-dim tensor. A float of 0 or 1 costs no pass over memory.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchprior.kernels import pieces
from torchprior.kernels.batch import wide_dtype


class Many:
    """Tensors that stand for one number in the rules."""

    __slots__ = ("all",)

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.all = list(tensors)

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


def widened(x: Many) -> Many:
    """Return ``x`` in float32 at least."""
    wide = wide_dtype(x.all[0].dtype)
    return x if x.all[0].dtype == wide else Many(tensor.to(wide) for tensor in x.all)


def times(x: Any, factor: Any) -> Any:
    if not isinstance(x, Many):
        return x and x * factor
    return Many(torch._foreach_mul(x.all, _plain(factor)))


def rescale(x: Many, factor: Any) -> Many:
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
    if isinstance(x, Tensor):
        return x.clamp_(-bound, bound)
    if pieces.on_cpu(x.all[0]) and not isinstance(
        bound, Many
    ):  # There a _foreach call is only a loop, and this is one pass.
        return Many([clamp(tensor, bound) for tensor in x.all])
    torch._foreach_clamp_max_(x.all, _plain(bound))
    torch._foreach_clamp_min_(x.all, _plain(-bound))
    return x


def on_side(x: Many, side: Many) -> Many:
    if pieces.on_cpu(x.all[0]):
        return Many([way.to(tensor.dtype).mul_(tensor).gt_(0) for tensor, way in zip(x.all, side.all, strict=True)])
    signs = torch._foreach_mul(x.all, side.all)
    torch._foreach_sign_(signs)
    torch._foreach_clamp_min_(signs, 0)
    return Many(signs)


def signed(x: Many, size: Any) -> Any:
    return 0.0 if _is(size, 0) else rescale(Many(torch._foreach_sign(x.all)), size)


def finite(x: Many) -> Many:
    return Many(tensor.nan_to_num(0.0, 0.0, 0.0) for tensor in x.all)


def overrule(x: Many, by: Many) -> Many:
    return Many(torch._foreach_add(x.all, signed(widened(by), 1).all, alpha=torch.finfo(x.all[0].dtype).max))


def blend(x: Many, other: Any, keep: Many) -> Many:
    x = rescale(x, keep)
    if not _is(other, 0):
        torch._foreach_sub_(keep.all, 1)
        add(x, keep, -other)
    return x


def norm1(x: Many, factor: Any) -> Any:
    return _norm(x, factor, 1)


def norm2(x: Many, factor: Any) -> Any:
    return _norm(x, factor, 2)


def _norm(x: Many, factor: Any, power: int) -> Any:
    if _is(factor, 0):
        return 0.0
    if pieces.on_cpu(x.all[0]) or isinstance(factor, Many):  # On a CPU, torch's own norms are slow or lose digits.
        terms = Many(torch._foreach_abs(x.all)) if power == 1 else times(x := widened(x), x)
        if isinstance(factor, Many):
            terms, factor = rescale(widened(terms), factor), 1.0
        sums = [tensor.sum(dtype=wide_dtype(tensor.dtype)) for tensor in terms.all]
        return factor * (torch.stack(sums).sum() if len(sums) > 1 else sums[0])
    return factor * torch.stack(torch._foreach_norm(x.all, power, dtype=wide_dtype(x.all[0].dtype))).pow(power).sum()
