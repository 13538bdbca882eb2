"""Lanczos iterations on ``M = whiten H whiten``, and the bounds that they give on ``b' inverse(M + shift) b``."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchprior.curvature.products import Curvature

TOLERANCE = 0.03  # The iterations stop when the bounds are this close.
TINY = 1e-30  # stands in for a pivot that rounding has taken to 0 or below


class Lanczos:
    """``b = whiten start``. If ``start`` is a probe, ``signs`` is their number, which no bound can then exceed."""

    def __init__(self, curvature: Curvature, whiten: Tensor, start: Tensor, signs: float = math.inf) -> None:
        self._curvature, self._whiten, self._b = curvature, whiten, whiten * start
        self.length = float(self._b.norm())
        self.diagonal: list[float] = []
        self.beside: list[float] = []
        self._signs = signs

    def vectors(self, steps: int) -> Iterator[Tensor]:
        """Iterate, and give each vector before its product is taken."""
        if not 0 < self.length < math.inf:
            return
        v, previous, beside = self._b / self.length, self._b, 0.0
        for _ in range(steps):
            yield v
            w = self._curvature.times(self._whiten * v).mul_(self._whiten).sub_(previous, alpha=beside)
            self.diagonal.append(float(w @ v))
            self.beside.append(beside := float(w.sub_(v, alpha=self.diagonal[-1]).norm()))
            lower, upper = self.bounds()
            if not upper > lower * (1 + TOLERANCE):
                return
            v, previous = w.div_(beside), v

    def bounds(self, shift: float = 1.0) -> tuple[float, float]:
        """Gauss quadrature gives the lower bound. The upper adds a row, as small as the matrix allows."""
        if not self.diagonal:
            return 0 * self.length, 0 * self.length
        # The row makes b' inverse(M) b equal to the number of signs. Without one, it adds an eigenvalue of 0.
        last = self.length**2 / self._signs
        for a, b in zip(self.diagonal, self.beside, strict=True):
            last = b * b / max(a - last, TINY)
        return self._fraction(math.inf, shift), self._fraction(last + shift, shift)

    def _fraction(self, tail: float, shift: float) -> float:
        for a, b in zip(reversed(self.diagonal), reversed(self.beside), strict=True):
            tail = max(a + shift - b * b / tail, shift)
        return self.length**2 / tail

    def eigen(self) -> tuple[Tensor, Tensor]:
        """Return the eigenvalues of ``M`` within the vectors' span, and their eigenvectors in that basis."""
        diagonal, beside = (torch.tensor(p, dtype=torch.float64, device="cpu") for p in (self.diagonal, self.beside))
        values, vectors = torch.linalg.eigh(diagonal.diag() + beside[:-1].diag(-1))
        return values.clamp(min=0), vectors
