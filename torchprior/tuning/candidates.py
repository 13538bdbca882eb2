"""The weights or groups among which ``SelectionTuner`` chooses, as one vector."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchprior.core.grouping import Grouping, LabelGrouping, groupings
from torchprior.core.terms import Terms
from torchprior.kernels.batch import wide_dtype

GRID = 100  # numbers of degrees of freedom, between which thresholds are interpolated
BISECTIONS = 40


class Verdict(NamedTuple):
    """A value for each candidate. Scores and thresholds are in standard deviations of the noise."""

    kept: Tensor
    scores: Tensor
    thresholds: Tensor

    def or_else(self, other: "Verdict") -> "Verdict":
        """Also keep what only ``other`` does, with its scores."""
        return Verdict(*(torch.where(other.kept & ~self.kept, b, a) for a, b in zip(self, other, strict=True)))


class Candidates:
    """All the groups under the sparse priors.

    Attributes:
        terms: Those with a sparse prior. Lists of tensors are in their order.
        sizes: The number of weights in each group.
        exempt: Which groups were given a strength of 0 beside others that were not. They are kept without a test.
        pairings: What ``reading`` has found out about each op that takes one of their weights.
    """

    def __init__(self, terms: Terms, significance: float) -> None:
        self._groupings = groupings(terms.live())
        if not self._groupings:
            raise ValueError(
                "SelectionTuner needs a sparse prior on trainable parameters: a LaplacePrior, ElasticNetPrior or "
                "GroupLaplacePrior."
            )
        self.significance = significance
        self.pairings: dict[tuple, tuple[int, int] | None] = {}
        self.terms = [term for grouping in self._groupings for term in grouping.terms]
        self.dtype = wide_dtype(self.terms[0].param.dtype)
        self._counts = [math.prod(grouping.shape) for grouping in self._groupings]
        self.sizes = self._joined(grouping.sizes() for grouping in self._groupings)
        stated = self._joined(g.common([t.stated_centre().strength for t in g.terms]).float() for g in self._groupings)
        self.exempt = (stated == 0) & stated.any()
        # By Bonferroni's bound, each test may take an equal share of the significance.
        self._grid = np.geomspace(1, int(self.sizes.max()) + 1, GRID)
        self._limits = _chi_square_limits(self._grid, significance / int((~self.exempt).sum())) / self._grid

    def _joined(self, values: Iterable[Tensor]) -> Tensor:
        device, pairs = self._groupings[0].device, zip(values, self._groupings, strict=True)
        return torch.cat(
            [each.flatten(-len(g.shape)).to(device) if g.shape else each[..., None] for each, g in pairs], -1
        )

    def sums(self, values: Iterable[Tensor]) -> Tensor:
        """Add up over each group one tensor per term. Further leading dimensions stay."""
        each = iter(values)
        return self._joined(grouping.sums([next(each) for _ in grouping.terms]) for grouping in self._groupings)

    def norms(self) -> Tensor:
        """Return each group's distance from ``loc``."""
        return self._joined(grouping.norms() for grouping in self._groupings)

    def spread(self, values: Tensor, rest: Any = 0) -> list[Tensor]:
        """Given a value per group, return one per slice of each term, with ``rest`` for slices in no group."""
        pairs = zip(self._groupings, values.split(self._counts), strict=True)
        return [each for g, own in pairs for each in g.spread(own.view(g.shape).to(g.device, copy=True), rest)]

    def limits(self, freedom: Tensor) -> Tensor:
        """Return the chi-square, with so many degrees of freedom, that a group must exceed."""
        per_degree = np.interp(freedom.cpu().numpy(), self._grid, self._limits)
        return freedom * torch.as_tensor(per_degree, device="cpu").to(freedom.dtype).to(freedom.device)

    def described(self, verdict: Verdict) -> tuple[dict[str, Any], ...]:
        """Return a row for each group that has passed the test."""
        columns = verdict.kept & ~self.exempt, verdict.scores, verdict.thresholds
        rows = []
        for grouping, *own in zip(self._groupings, *(each.split(self._counts) for each in columns), strict=True):
            places = own[0].nonzero().flatten()
            found = _indices(grouping, places), own[1][places].tolist(), own[2][places].tolist()
            for index, score, threshold in zip(*found, strict=True):
                rows.append({"name": grouping.terms[0].name, "index": index, "score": score, "threshold": threshold})
        return tuple(rows)


def _indices(grouping: Grouping, places: Tensor) -> Sequence[int | tuple[int, ...]]:
    """Return what the user calls these groups: a label, the index of a slice, or that of a weight."""
    if isinstance(grouping, LabelGrouping):
        term = grouping.terms[0]
        return term.parts[term.centred].prior._used[grouping.labels[places].cpu()].tolist()
    if sum(size > 1 for size in grouping.shape) <= 1:
        return places.tolist()
    return list(zip(*(each.tolist() for each in torch.unravel_index(places, grouping.shape)), strict=True))


def _chi_square_limits(freedoms: np.ndarray, chance: float) -> np.ndarray:
    half = torch.as_tensor(freedoms, device="cpu") / 2
    low, high = 0 * half, 2 * half - 3 * math.log(chance)  # Laurent and Massart's bound is below this.
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        is_rare = torch.special.gammaincc(half, middle) < chance
        low, high = torch.where(is_rare, low, middle), torch.where(is_rare, middle, high)
    return 2 * high.numpy()
