"""The effective number of parameters, ``gamma = trace(H inverse(H + A))``, for groups of parameters.

``ridge`` is the diagonal of ``A``, and ``groups`` are slices of the flat parameters.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchprior.curvature.products import Curvature

SKETCH = 2048  # numbers kept for each group of each Lanczos vector
TOLERANCE = 0.03  # A probe is done when its bounds are this close,
LONGEST = 100  # or after this many products.


def exact(curvature: Curvature, ridge: Tensor, groups: list[slice]) -> list[float]:
    h = curvature.dense().cpu().double()
    full = h + ridge.cpu().double().diag()
    if not full.isfinite().all():
        return [math.nan] * len(groups)
    size = full.diagonal().clamp(min=1e-150).sqrt()  # Features in unlike units must not look like a null space.
    outer = size.outer(size)
    inverse = torch.linalg.pinv(full / outer, rtol=torch.finfo(curvature.dtype).eps)
    return [float((inverse * h / outer)[group].sum()) for group in groups]


def estimate(curvature: Curvature, ridge: Tensor, groups: list[slice], products: int) -> list[float]:
    """Estimate gamma from as many random probes as about ``products`` products with ``H`` pay for."""
    total, probes = torch.zeros(len(groups), dtype=torch.float64), 0
    while True:
        shares, used = _probe(curvature, ridge.rsqrt(), groups, min(products, LONGEST))
        total, probes, products = total + shares, probes + 1, products - used - 1
        # One probe's variance is at most 2 gamma, so a total of 5000 means an error of 2%.
        if products < used or probes == LONGEST or not total[total != 0].lt(5000).any():
            return (total / probes).tolist()


def excess(curvature: Curvature, ridge: Tensor, gradient: Tensor, steps: int) -> float:
    """Return ``gradient' inverse(H + A) gradient`` over the stiffest directions, where an optimizer's noise sits."""
    lanczos = _Lanczos(curvature, ridge.rsqrt(), gradient)
    for _ in lanczos.vectors(steps):
        pass
    return lanczos.lower


def _probe(curvature: Curvature, whiten: Tensor, groups: list[slice], steps: int) -> tuple[Tensor, int]:
    """Return one probe's gamma for each group, and the number of products used.

    For ``b`` of covariance ``M``, gamma is the mean squared norm of ``(M + 1) ** -0.5 b``. A group's share is its
    part of that norm, so it cannot be negative. Sketches of the Lanczos vectors give the parts without keeping
    the vectors.
    """
    lanczos = _Lanczos(curvature, whiten, curvature.probe())
    # All ranks must sketch alike, whatever their probes have drawn.
    bits = torch.randint(2, whiten.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    signs = (2 * bits - 1).to(whiten.device)
    sketches = [torch.stack([_sketch(signs[g] * v[g]) for g in groups]).cpu() for v in lanczos.vectors(steps)]
    # Long before the bounds meet, their geometric mean is close. Conjugate gradients give only the lower one.
    gamma = math.sqrt(lanczos.lower * lanczos.upper)
    if not 0 < gamma < math.inf:
        return torch.full((len(groups),), 0 if gamma == 0 else math.nan), len(sketches)
    diagonal, beside = (torch.tensor(part, dtype=torch.float64) for part in (lanczos.diagonal, lanczos.beside))
    values, vectors = torch.linalg.eigh(diagonal.diag() + beside[1:-1].diag(-1))
    combination = vectors @ (vectors[0] * (values.clamp(min=0) + 1).rsqrt())
    norms = (torch.stack(sketches, -1).double() @ combination).square().sum(1)
    return gamma * norms / norms.sum(), len(sketches)


def _sketch(v: Tensor) -> Tensor:
    return torch.nn.functional.pad(v, (0, SKETCH - len(v) % SKETCH)).view(-1, SKETCH).sum(0)


class _Lanczos:
    """Bounds ``b' inverse(M + 1) b`` from both sides, where ``M = whiten H whiten`` and ``b = whiten start``."""

    def __init__(self, curvature: Curvature, whiten: Tensor, start: Tensor) -> None:
        self.curvature, self.whiten, self.b = curvature, whiten, whiten * start
        self.length = float(self.b.norm())
        self.lower = self.upper = 0 * self.length
        self.diagonal: list[float] = []
        self.beside = [0.0]

    def vectors(self, steps: int) -> Iterator[Tensor]:
        if not 0 < self.length < math.inf:
            return
        v, previous = self.b / self.length, torch.zeros_like(self.b)
        for _ in range(steps):
            yield v
            w = self.whiten * self.curvature.times(self.whiten * v) - self.beside[-1] * previous
            self.diagonal.append(float(w @ v))
            w -= self.diagonal[-1] * v
            self.beside.append(float(w.norm()))
            pivot = math.inf
            for a, b in zip(self.diagonal, self.beside, strict=False):
                pivot = max(a - b * b / pivot, 1e-30)
            # Gauss quadrature ends the continued fraction here. Gauss-Radau adds a row with an eigenvalue of 0.
            self.lower, self.upper = (self._fraction(math.inf), self._fraction(self.beside[-1] ** 2 / pivot + 1))
            if not self.upper > self.lower * (1 + TOLERANCE):
                return
            v, previous = w / self.beside[-1], v

    def _fraction(self, tail: float) -> float:
        for a, b in zip(reversed(self.diagonal), reversed(self.beside), strict=False):
            tail = max(a + 1 - b * b / tail, 1.0)
        return self.length**2 / tail
