"""Every rule, written once as a function of numbers. Numba, Triton and torch each run this same source.

The rules for single weights are built from a few primitives, which ``many`` supplies again for whole lists of tensors.
There a primitive that "may overwrite" its first argument does so. The rules for whole groups run on short vectors,
and may also compare and use ``where``. All keep float literals away from the weights, where Numba would widen them.

Shared arguments: ``d`` is a weight's distance from ``loc``, and ``l1`` and ``l2`` are strengths. ``scale`` is the
factor by which ``grad`` differs from the true gradient: the loss scale, negated under ``maximize``. ``movable`` is 0
for what a mask holds at ``loc``, and otherwise 1.
"""

import inspect
import math
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any
from typing import Any as Number

import torch

INF = math.inf
GROWTH = 0.3  # The average of the data's pull spans this share of the steps so far,
WINDOW = 1000.0  # and at most this many steps.
CAPTURE = 0.1  # See group_factors.
ABOVE_ONE = 1 + 2**-20  # x * (ABOVE_ONE / x) is not below 1, however a device rounds.
TINY = 1e-30  # keeps that finite at a strength of 0


def twin(module: ModuleType, wrap: Callable, constant: Callable, **names: Any) -> Any:
    """Return a copy of ``module`` for a back end: the same code, in which ``names`` have other meanings."""
    copy = ModuleType(module.__name__)
    for name, item in vars(module).items():
        if inspect.isfunction(item) and item is not twin and item.__module__ == module.__name__:
            setattr(copy, name, wrap(FunctionType(item.__code__, vars(copy))))
        elif name.isupper():
            setattr(copy, name, constant(item))
    vars(copy).update(names, __builtins__=vars(module)["__builtins__"])
    return copy


# What Numba and Triton each supply in their own way


def where(condition: Number, yes: Number, no: Number) -> Number:
    return torch.where(condition, yes, no)


def like(x: Number, value: Number) -> Number:
    """Return ``value`` in the type of ``x``."""
    return value


def as_int(x: Number) -> Number:
    return x.view(torch.int32)


def as_float(x: Number) -> Number:
    return x.view(torch.float32)


# The primitives


def times(x: Number, factor: Number) -> Number:
    return x * like(x, factor)


def rescale(x: Number, factor: Number) -> Number:
    """As ``times``, but may overwrite ``x``."""
    return x * like(x, factor)


def add(x: Number, y: Number, factor: Number) -> Number:
    """Return ``x + factor * y``. May overwrite ``x``."""
    return where(factor != 0, x + like(x, factor) * y, x)


def either(x: Number, y: Number) -> Number:
    """Return the larger of two numbers that are each 0 or 1. May overwrite ``x``."""
    return where(y > 0, like(x, 1), x)


def clamp(x: Number, bound: Number) -> Number:
    """Return ``x``, but no further from 0 than ``bound``. May overwrite ``x``."""
    return where(x > like(x, bound), like(x, bound), where(x < -like(x, bound), -like(x, bound), x))


def signed(x: Number, size: Number) -> Number:
    """Return ``size`` with the sign of ``x``, or 0 where ``x`` is 0 or NaN."""
    return where(x > 0, like(x, size), where(x < 0, -like(x, size), like(x, 0)))


def on_side(x: Number, side: Number) -> Number:
    """Return 1 where ``x`` has the sign of ``side``, and 0 elsewhere."""
    return where(times(x, side) > 0, like(x, 1), like(x, 0))


def finite(x: Number) -> Number:
    """Replace NaN and infinity with 0."""
    return where(abs(x) < like(x, INF), x, like(x, 0))


def overrule(x: Number, by: Number) -> Number:
    """Return ``x`` where ``by`` is 0, NaN where it is NaN, and elsewhere its sign, beyond any strength."""
    return where(by > 0, like(x, INF), where(by < 0, -like(x, INF), x + by))


def blend(x: Number, other: Number, keep: Number) -> Number:
    """Return ``x`` where ``keep`` is 1 and ``other`` where it is 0, but never hide a NaN. May overwrite ``x``."""
    return x * keep + other * (like(x, 1) - keep)


def norm1(x: Number, factor: Number) -> Number:
    """Return what ``x`` adds to the sum of ``factor * abs(x)``."""
    return add(like(x, 0), abs(x), factor)


def norm2(x: Number, factor: Number) -> Number:
    """Return what ``x`` adds to the sum of ``factor * x**2``."""
    return add(like(x, 0), x * x, factor)


# The rules for single weights


def value(d: Number, l1: Number, l2: Number) -> Number:
    return norm1(d, l1) + norm2(d, l2 / 2)


def slope(d: Number, l1: Number, l2: Number, scale: Number) -> Number:
    return add(signed(d, times(l1, scale)), d, times(l2, scale))


def decay(grad: Number, d: Number, l2: Number, scale: Number) -> Number:
    return add(grad, d, times(l2, scale))


def average(pull: Number, grad: Number, kept: Number, taken: Number) -> Number:
    """Update the average of how hard the data pull. It is in the units of a gradient, not of a strength."""
    return add(rescale(pull, kept), finite(grad), taken)


def steer(grad: Number, d: Number, pull: Number, l1: Number, scale: Number, movable: Number) -> Number:
    """Add the subgradient of ``l1 * abs(d)``. Also return the side of ``loc`` on which the weight may end.

    The side is 1 or -1 where the push has the full strength. Anything less becomes 0 when it is stored as an integer.
    """
    push = clamp(overrule(pull, d), l1)
    grad = rescale(add(grad, push, scale), movable)
    return grad, rescale(rescale(push, ABOVE_ONE / (l1 + TINY)), movable)


def settle(w: Number, d: Number, loc: Number, side: Number, free: Number) -> Number:
    """Put at ``loc`` a weight that is not on its side, unless ``free`` is 1."""
    return blend(w, loc, either(on_side(d, side), free))


def group_steer(
    grad: Number, w: Number, pull: Number, out: Number, back: Number, code: Number, scale: Number, movable: Number
) -> Number:
    """Add a group's subgradient, and return its direction as the side. See ``group_factors``."""
    push = add(times(w, out), pull, back)
    grad = rescale(add(grad, push, scale), movable)
    return grad, clamp(rescale(push, code), 127)


def dithered(x: Number, noise: Number, spacing: Number) -> Number:
    """Round a float32 to a multiple of ``spacing`` in its bits. Over noise from 0 to there, this has no bias."""
    return where(x == x, as_float((as_int(x) + noise) & -spacing), x)


# The rules for whole tensors and groups


def older(age: Number) -> Number:
    """Return the length of the average after one more step."""
    return clamp(age + GROWTH, WINDOW)


def shares(age: Number, scale: Number) -> Number:
    """Return the factors on the old average and on this step's gradient."""
    share = clamp(1 / older(age), 1)
    return 1 - share, share / -scale


def group_slope(norm: Number, l1: Number) -> Number:
    """Return the factor that turns a group's weights into the gradient of ``l1 * norm``."""
    return where(norm > 0, l1 / norm, norm)


def group_factors(norm: Number, pull: Number, peak: Number, l1: Number, root: Number, movable: Number) -> Number:
    """Return a group's three factors for ``group_steer`` and its new peak, from the norms of weights and pull.

    Noise keeps a large group circling zero without ever crossing it. So a group is also captured once the data
    fall short of the prior and it has shrunk to a small share of its own peak. That share goes to 0 as the pull
    nears the strength, so no solution of the group lasso is disturbed. ``root`` is the root of the group's size.
    """
    peak = where((norm > peak) & (norm < INF), norm, peak)
    captured = (pull < l1) & (norm * l1 <= peak * CAPTURE * (l1 - pull))
    back = where(norm > 0, 0, where(pull > l1, l1 / pull, 1))
    # The direction is stored in int8, with a root mean square of 32.
    code = where(captured, 0, root * (32 * movable / (l1 + TINY)))
    return group_slope(norm, l1), back, code, peak


def group_crossed(along: Number, free: Number) -> Number:
    """Say whether a group crossed zero, given the sum of its weights times their sides. Never for NaN or infinity."""
    return (along <= along - along) & (free == 0)  # The difference is 0 for a finite number, and NaN otherwise.
