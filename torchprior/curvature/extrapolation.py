"""Takes gamma from a sample to the whole data set. A sample of ``n`` observations can never show more than ``n``.

Random matrix theory gives the way: ``n`` observations under a ridge ``r`` determine as many parameters as endless
data would under the larger ridge ``k``, where ``k * (1 - gamma / n) = r``. So a sample traces out ``gamma(k)`` for
all data sets, up to nearly ``n``. Beyond that it is continued as a power law, which is how networks' spectra fall.
"""

import math
from collections.abc import Callable

NEAR, EDGE = 0.4, 0.8  # The power law passes through the points where gamma is these shares of the sample.
RANGE = 1e8  # Factors on the ridge are sought between this and its inverse,
BISECTIONS = 16  # to within 0.1%.


def whole_gamma(sampled: Callable[[float], float], size: float, share: float, most: float) -> Callable[[float], float]:
    """Return the whole data's gamma as a function of a factor on the ridge, given the same for a sample.

    The sample holds ``size`` observations, which are ``share`` of all. The result is at most ``most``.
    """
    near, edge = _solve(lambda f: sampled(f) < NEAR * size), _solve(lambda f: sampled(f) < EDGE * size)

    def seen(factor: float) -> tuple[float, float]:
        gamma = sampled(factor)
        return factor / (1 - gamma / size), gamma

    (near_k, near_gamma), (edge_k, edge_gamma) = seen(near), seen(edge)
    power = math.log(edge_gamma / near_gamma) / math.log(edge_k / near_k) if edge_k < near_k else 0

    def point(factor: float) -> tuple[float, float]:
        """Return ``k`` and ``gamma(k)``."""
        return seen(factor) if factor >= edge else (edge_k * factor / edge, edge_gamma * (factor / edge) ** power)

    def whole_ridge(factor: float) -> float:
        k, gamma = point(factor)
        return k * (1 - gamma * share / size)

    return lambda wanted: min(most, point(_solve(lambda f: whole_ridge(f) > wanted))[1])


def _solve(is_above: Callable[[float], bool]) -> float:
    """Return the point from which on ``is_above`` holds."""
    low, high = 1 / RANGE, RANGE
    for _ in range(BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_above(middle) else (middle, high)
    return high
