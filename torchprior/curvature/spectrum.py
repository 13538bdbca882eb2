"""The effective number of parameters, ``gamma = trace(H inverse(H + A))``, and each slice's share of it.

``ridge`` is the diagonal of ``A``, and ``slices`` cut up the flat parameters.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from torchprior.curvature.extrapolation import whole_gamma
from torchprior.curvature.inspection import signs_like
from torchprior.curvature.lanczos import Lanczos
from torchprior.curvature.products import Curvature

SKETCH = 2048  # numbers kept for each slice of each Lanczos vector, which gives its norm to about 3%
SETTING_UP = 4  # products that take as long as it does to draw a probe and to read its result
LONGEST = 100  # products for one probe; later ones are better spent on a new probe
ENOUGH = 5000  # One probe's variance is at most 2 gamma, so gammas that add up to this have an error of 2%.


class Spectrum(NamedTuple):
    gammas: list[float]  # for each slice
    gamma_at: Callable[[float], float]  # the total, if all of the ridge were that many times as large
    stiffest: float  # the largest eigenvalue of H, or a lower bound on it


def exact(curvature: Curvature, ridge: Tensor, slices: Sequence[slice]) -> Spectrum:
    h, ridge = curvature.dense().cpu().double(), ridge.cpu().double()
    if not (h.isfinite().all() and ridge.isfinite().all()):
        return Spectrum([math.nan] * len(slices), lambda _: math.nan, math.nan)
    full = h + ridge.diag()
    size = full.diagonal().sqrt()  # Features in unlike units must not look like a null space.
    outer = size.outer(size).clamp(min=torch.finfo(size.dtype).tiny)
    inverse = torch.linalg.pinv(full / outer, rtol=torch.finfo(curvature.dtype).eps, hermitian=True)
    shares = (inverse * h / outer).sum(1)
    whiten = ridge.clamp(min=ridge[ridge > 0].min()).rsqrt()
    values = torch.linalg.eigvalsh(whiten[:, None] * h * whiten).clamp(min=0)

    def gamma_at(factor: float) -> float:
        return float((values / (values + factor)).sum())

    return Spectrum([float(shares[part].sum()) for part in slices], gamma_at, float(torch.linalg.eigvalsh(h)[-1]))


def estimate(curvature: Curvature, ridge: Tensor, slices: Sequence[slice], products: int, share: float) -> Spectrum:
    """Estimate it from as many random probes as about ``products`` products with ``H`` pay for.

    The result is for the whole data set, of which the curvature's sample is ``share``.
    """
    whiten, runs = ridge.rsqrt(), []
    signs = signs_like(whiten, seed=0)  # All ranks must sketch alike, whatever their probes have drawn.
    total = torch.zeros(len(slices), dtype=torch.float64, device="cpu")
    while True:
        runs.append(run := Lanczos(curvature, whiten, *curvature.probe()))
        total += _shares(run, min(products, LONGEST), signs, slices)
        products -= len(run.diagonal) + SETTING_UP
        if products < max(1, len(run.diagonal)) or len(runs) == LONGEST or not (total[total != 0] < ENOUGH).any():
            break
    gammas = (total / len(runs)).tolist()
    stiffest = float(run.eigen()[0][-1]) * float(ridge.min()) if sum(gammas) > 0 and run.diagonal else 0.0

    def sampled(factor: float) -> float:
        return fmean(_gamma(run, factor) for run in runs)

    if share >= 1 or not stiffest:
        return Spectrum(gammas, sampled, stiffest)
    whole = whole_gamma(sampled, curvature.rank, share, curvature.size)
    growth = whole(1) / sum(gammas)
    return Spectrum([growth * gamma for gamma in gammas], whole, stiffest)


def _gamma(run: Lanczos, factor: float) -> float:
    """Long before the bounds meet, their geometric mean is close. Conjugate gradients give only the lower one."""
    return math.sqrt(math.prod(run.bounds(factor)))


def _shares(run: Lanczos, steps: int, signs: Tensor, slices: Sequence[slice]) -> Tensor | float:
    """Run one probe, and return its gamma for each slice.

    For ``b`` of covariance ``M``, gamma is the mean squared norm of ``(M + 1) ** -0.5 b``. A slice's share is its
    part of that norm, so it cannot be negative. Sketches of the Lanczos vectors give the parts without keeping
    the vectors.
    """
    sketches = [torch.stack([_sketch(signs[part] * v[part]) for part in slices]) for v in run.vectors(steps)]
    if not 0 < (gamma := _gamma(run, 1)) < math.inf:
        return 0 if gamma == 0 else math.nan
    values, vectors = run.eigen()
    combination = vectors @ (vectors[0] * (values + 1).rsqrt())
    norms = (torch.stack(sketches, -1).cpu().double() @ combination).square().sum(1)
    return gamma * norms / norms.sum()


def _sketch(v: Tensor) -> Tensor:
    return torch.nn.functional.pad(v, (0, SKETCH - len(v) % SKETCH)).view(-1, SKETCH).sum(0)


def newton_gain(curvature: Curvature, ridge: Tensor, gradient: Tensor, steps: int) -> float:
    """Return what a Newton step would gain over the stiffest directions, where an optimizer's jitter sits."""
    run = Lanczos(curvature, ridge.rsqrt(), gradient)
    for _ in run.vectors(steps):
        pass
    return run.bounds()[0] / 2
