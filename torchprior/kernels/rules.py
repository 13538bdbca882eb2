"""Every rule, written once as a function of numbers. Numba, Triton and torch each run this same source.

So the rules use only arithmetic, comparisons, ``&``, ``|``, ``abs``, each other, and the first three functions, which
each back end replaces. They keep float literals out of the hot arithmetic, where Numba would widen them.

Shared arguments: ``l1`` and ``l2`` are strengths, and ``scale`` is the factor by which ``grad`` differs from
the true gradient: the loss scale, negated under ``maximize``.
"""

import math
from typing import Any as Number

import torch

INF = math.inf
GROWTH = 0.3  # The average of the data's pull spans this share of the steps so far,
WINDOW = 1000.0  # and at most this many steps.
FREE = 2  # The side of a weight whose strength is 0.
CAPTURE = 0.1  # See group_factors.


def where(condition: Number, yes: Number, no: Number) -> Number:
    return torch.where(condition, yes, no)


def as_int(x: Number) -> Number:
    return x.view(torch.int32)


def as_float(x: Number) -> Number:
    return x.view(torch.float32)


def dithered(x: Number, noise: Number, spacing: Number) -> Number:
    """Round a float32 to a multiple of ``spacing`` in its bits. Over noise from 0 to there, this has no bias."""
    return where(x == x, as_float((as_int(x) + noise) & -spacing), x)


def clamp(x: Number, bound: Number) -> Number:
    return where(x > bound, bound, where(x < -bound, -bound, x))


def value(d: Number, l1: Number, half_l2: Number) -> Number:
    return l1 * abs(d) + half_l2 * d * d


def slope(d: Number, l1: Number, l2: Number) -> Number:
    # The last branch gives 0 at 0, and keeps a NaN.
    return where(d > 0, l1, where(d < 0, -l1, d)) + l2 * d


def decay(grad: Number, d: Number, l2: Number, scale: Number) -> Number:
    return where(l2 > 0, grad + scale * l2 * d, grad)


def older(age: Number) -> Number:
    """Return the length of the average after one more step."""
    return where(age + GROWTH < WINDOW, age + GROWTH, WINDOW)


def rate(age: Number) -> Number:
    """Return the share of this step's gradient in the average."""
    return 1 / where(older(age) > 1, older(age), 1)


def average(pull: Number, grad: Number, share: Number, scale: Number) -> Number:
    """Update the average of how hard the data pull. It is in the units of a gradient, not of a strength."""
    new = pull - (share / scale * grad + share * pull)
    return where(abs(new) < INF, new, pull)


def steer(grad: Number, d: Number, pull: Number, l1: Number, scale: Number, held: Number) -> Number:
    """Add the subgradient of ``l1 * abs(d)``, and note the side of ``loc`` on which the weight may end."""
    push = where(d > 0, l1, where(d < 0, -l1, clamp(pull, l1)))
    side = where(push >= l1, 1, where(push <= -l1, -1, 0))
    pushed = where(l1 > 0, grad + scale * push, grad)
    return where(held, grad - grad, pushed), where(held, 0, where(l1 > 0, side, FREE))


def crossed(along: Number) -> Number:
    """Say whether a step crossed ``loc``, given the new distance times the side. Never for NaN or infinity."""
    return along <= along - along  # The right side is 0 for a finite number, and NaN otherwise.


def settle(w: Number, loc: Number, side: Number) -> Number:
    return where(crossed((w - loc) * side) & (side != FREE), loc, w)


def group_slope(norm: Number, l1: Number) -> Number:
    """Return the factor that turns a group's weights into the gradient of ``l1 * norm``."""
    return where(norm > 0, l1 / where(norm > 0, norm, 1), norm)


def group_factors(norm: Number, pull: Number, peak: Number, l1: Number, root: Number) -> Number:
    """Return a group's three factors for ``group_steer`` and its new peak, from the norms of weights and pull.

    Noise keeps a large group circling zero without ever crossing it. So a group is also captured once the data
    fall short of the prior and it has shrunk to a small share of its own peak. That share goes to 0 as the pull
    nears the strength, so no solution of the group lasso is disturbed. ``root`` is the root of the group's size.
    """
    peak = where((norm > peak) & (norm < INF), norm, peak)
    captured = (pull < l1) & (norm * l1 <= CAPTURE * peak * (l1 - pull))
    back = where(norm > 0, 0, where(pull > l1, group_slope(pull, l1), 1))
    # The direction is stored in int8, with a root mean square of 32.
    code = where(captured, 0, group_slope(l1, 32 * root))
    return group_slope(norm, l1), back, code, peak


def group_steer(
    grad: Number, w: Number, pull: Number, out: Number, back: Number, code: Number, keep: Number, scale: Number
) -> Number:
    """Add a group's subgradient, and note its direction. ``keep`` is 0 for a group that is held, else 1."""
    push = out * w + back * pull
    side = keep * code * push
    return keep * where(push != 0, grad + scale * push, grad), where(side > 127, 127, where(side > -127, side, -127))


def group_crossed(along: Number, l1: Number, keep: Number) -> Number:
    return crossed(along) & ((l1 > 0) | (keep == 0))
