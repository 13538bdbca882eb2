"""Searches the subsets of a linear model's groups for the one in which each is worth its price, given the others.

A group's price is the chi-square that noise seldom reaches, and the search lowers the deviance plus the prices. Sets
are proposed from the loss's quadratic expansion, and judged by the loss itself.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchprior.curvature import elimination
from torchprior.curvature.linear import ALL, Expansion, LinearModel
from torchprior.tuning.candidates import Verdict

# Inputs can hide each other. So further searches first pay these shares of each price, for up to so many more groups.
LENIENCES, MOST_SPARE = (0.4, 0.15), 32
# There are k! ways to the same k groups, so a set is less of a coincidence than its prices say. The whole allowance, 2
# log(k!), would let noise run away. It only guides the search, and in the end each group pays in full. A classifier
# gets none, since a few useless inputs together can separate its data.
ALLOWANCE = 1.5
FULLEST, FULLEST_TRIED = 0.5, 0.6  # the most of the observations that go to weights. The rest measures the noise.
INDISPENSABLE = 3.0  # A set is not thinned further once each of its groups is worth this many times its price.
FEWEST_TRIED = 16  # groups that are added at once
ROUNDING = 10  # Errors below this many of the outputs' last digits are not told apart.
NEWTON_STEPS, SETTLED = 25, 1e-3  # A fit ends after so many, or when the next would gain less chi-square than this.
STEP_SIZES = 0.25 ** torch.arange(8, dtype=torch.float64, device="cpu")


class Fit(NamedTuple):
    kept: np.ndarray  # true for each such group
    at: Expansion  # around the best weights for those


class Search:
    """``groups`` has each weight's group, or -1 if it is always kept. ``limits`` gives prices by degrees of freedom."""

    def __init__(self, model: LinearModel, groups: Tensor, count: int, limits: Callable[[Tensor], Tensor]) -> None:
        self._model, self._groups, self._count, self._limits = model, groups.numpy(), count, limits
        self._likelihood, self._free = model.objective.likelihood, (groups < 0).nonzero().flatten()
        self._room = model.objective.observations - len(self._free) - 1
        self._ranks = self._by_group(np.ones(len(groups))).clip(min=1)
        self._prices, self._unranked = limits(torch.from_numpy(self._ranks)).numpy(), self._ranks > 1
        self._empty = self._fit(np.zeros(count, bool), torch.zeros_like(groups, dtype=torch.float64))
        self._floor = (ROUNDING * model.eps) ** 2 * abs(self._empty.at.loss) + np.finfo(float).tiny

    def run(self) -> tuple[Verdict, Expansion, bool]:
        """Return the verdict, the loss around the best weights for it, and whether those have used up the room."""
        fit = cautious = self._descend(self._empty)
        for lenience in LENIENCES if self._likelihood.has_noise else ():
            if ((bold := self._descend(fit, lenience, fit.kept.sum() + MOST_SPARE)).kept != fit.kept).any():
                fit = min(fit, self._descend(bold), key=lambda f: self._criterion(cautious.at, f.kept, f.at.loss))
        while (worth := self._worth(fit))[fit.kept].min(initial=math.inf) < 1:
            fit = self._fit(self._without(fit.kept, np.where(fit.kept, worth, math.inf).argmin()), fit.at.weights)
        thresholds = np.sqrt(self._prices / self._ranks)
        verdict = Verdict(*map(torch.from_numpy, (fit.kept, np.sqrt(worth) * thresholds, thresholds)))
        return verdict, fit.at, self._ranks[fit.kept].sum() + 1 > FULLEST * self._room

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._groups + 1, values, self._count + 1)[1:]

    def _without(self, kept: np.ndarray, group: np.integer) -> np.ndarray:
        return kept & (np.arange(self._count) != group)

    def _columns(self, kept: np.ndarray) -> Tensor:
        return torch.from_numpy(np.append(kept, True)[self._groups].nonzero()[0])

    def _deviance(self, at: Expansion, loss: float) -> float:
        """Return twice the negative log-likelihood, less a constant. A level of noise is taken at its best."""
        if not self._likelihood.has_noise:
            return 2 * loss / at.dispersion
        # This is 1 for a squared error, and gives any other loss the same slope at the present fit.
        slope = 2 * at.loss / at.dispersion / self._model.objective.observations if at.dispersion else 1
        return self._room * slope * math.log(loss + self._floor)

    def _price(self, kept: np.ndarray) -> float:
        """Each weight leaves less to measure the noise by, and makes the next dearer, as in a t-test."""
        used = self._ranks[kept].sum() / self._room
        if used > FULLEST:
            return math.inf
        return self._prices[kept].sum() * -math.log1p(-used) / used if used else 0.0

    def _criterion(self, at: Expansion, kept: np.ndarray, loss: float, lenience: float = 1) -> float:
        allowance = ALLOWANCE * math.lgamma(kept.sum() + 1) if self._likelihood.has_noise else 0
        return self._deviance(at, loss) + lenience * (self._price(kept) - allowance)

    def _fit(self, kept: np.ndarray, start: Tensor) -> Fit:
        """Find the best weights for these groups by Newton's method."""
        columns = self._columns(kept)
        at = Expansion(self._model, torch.zeros_like(start).index_copy_(0, columns, start[columns]))
        for _ in range(NEWTON_STEPS):
            move = -elimination.solve(at.hessian(columns, columns), at.gradient[columns])
            if not -move @ at.gradient[columns] > SETTLED * at.dispersion:
                break
            loss, best = at.losses(columns, STEP_SIZES[:, None] * move).min(0)
            if not loss < at.loss:
                break
            at = Expansion(self._model, at.weights.index_add(0, columns, STEP_SIZES[best] * move))
        return Fit(kept, at)

    def _descend(self, fit: Fit, lenience: float = 1, enough: float = math.inf) -> Fit:
        """Add promising groups and take the weakest out again, for as long as that lowers the criterion."""
        visited = set()  # The dispersion moves with the fit, so there can be cycles.
        while fit.kept.tobytes() not in visited and fit.kept.sum() < enough:
            visited.add(fit.kept.tobytes())
            promising, now = self._promising(fit), self._criterion(fit.at, fit.kept, fit.at.loss, lenience)
            most = max(FEWEST_TRIED, fit.kept.sum())
            for count in (most, most // 4, 1):
                trial = self._best_subset(fit, promising[:count], lenience)
                if trial and self._criterion(fit.at, trial.kept, trial.at.loss, lenience) < now:
                    fit = trial
                    break
        return fit

    def _promising(self, fit: Fit) -> np.ndarray:
        """Return the groups that would add anything to those that are kept, the best first."""
        at, columns = fit.at, self._columns(fit.kept)
        gains = elimination.gains(at.hessian(ALL, columns), columns, at.diagonal(), at.gradient)
        worth = np.where(fit.kept, 0, self._by_group(gains.numpy()) / self._prices)
        return np.argsort(-worth, kind="stable")[: np.count_nonzero(worth)]

    def _best_subset(self, fit: Fit, added: np.ndarray, lenience: float) -> Fit | None:
        """Add these groups, remove the weakest one by one, and fit the best new set along the way."""
        kept, at = fit.kept.copy(), fit.at
        self._rank(at, added)
        kept[added[self._ranks[kept].sum() + self._ranks[added].cumsum() <= FULLEST_TRIED * self._room]] = True
        columns, sets, moves = self._columns(kept), [], []
        hessian, weights = at.hessian(columns, columns), at.weights[columns]
        path = elimination.Path(hessian, at.gradient[columns], weights, self._groups[columns.numpy()])
        while True:
            if (kept != fit.kept).any():
                sets.append(kept)
                moves.append(path.weights)
            worth = np.where(kept, path.harms(self._count) / self._prices, math.inf)
            if worth.min() > INDISPENSABLE * at.dispersion:
                break
            path.drop(weakest := worth.argmin())
            kept = self._without(kept, weakest)
        if not sets:
            return None
        trials = torch.from_numpy(np.stack(moves))
        if not self._likelihood.is_quadratic:  # A full step can overshoot. A shorter one must still reach the zeros.
            trials, sets = torch.cat([trials, weights.lerp(trials, STEP_SIZES[1]) * (trials != 0)]), sets * 2
        pairs = zip(sets, at.losses(columns, trials - weights).tolist(), strict=True)
        criteria = [self._criterion(at, *pair, lenience) for pair in pairs]
        best = int(np.argmin(criteria))
        if self._likelihood.is_quadratic and criteria[best] >= self._criterion(at, fit.kept, at.loss, lenience):
            return None  # Its weights are the best already.
        return (
            self._fit(sets[best], at.weights.index_copy(0, columns, trials[best]))
            if criteria[best] < math.inf
            else None
        )

    def _rank(self, at: Expansion, groups: np.ndarray) -> None:
        """Price groups by what they add to the free weights. All of a category's columns together repeat the bias."""
        for group in groups[self._unranked[groups]]:
            columns = self._columns(np.arange(self._count) == group)
            with_group, without = (elimination.rank(at.hessian(each, each)) for each in (columns, self._free))
            self._ranks[group], self._unranked[group] = max(with_group - without, 1), False
            self._prices[group] = self._limits(torch.from_numpy(self._ranks[[group]])).item()

    def _worth(self, fit: Fit) -> np.ndarray:
        """Return for each kept group the deviance that it saves over its price, allowing for unequal noise."""
        at, columns, worth = fit.at, self._columns(fit.kept), np.zeros(self._count)
        if not fit.kept.any():
            return worth
        groups, hessian = torch.from_numpy(self._groups)[columns], at.hessian(columns, columns)
        inverse = elimination.inverse(hessian)
        # A classifier's deviance flatters each weight as their number nears the bits that its labels still hold.
        flattery = 1 + len(columns) / max(at.loss / math.log(2), len(columns), 1) * self._likelihood.is_classifier
        members = (torch.from_numpy(fit.kept.nonzero()[0])[:, None] == groups).double()  # a row for each kept group
        stiffness = torch.linalg.inv(inverse * (members.T @ members) + (groups < 0).diag())  # a block for each
        directions = stiffness @ inverse  # each group's columns, less what the others can stand in for
        moves = -(members * at.weights[columns]) @ directions  # to the best weights without it, for a quadratic loss
        variances, traces = members @ at.seen_variances(columns, directions), members @ stiffness.diagonal()
        excesses, rises = (variances / traces / at.dispersion).tolist(), (moves @ hessian * moves).sum(1) / 2
        figures = zip(moves, excesses, at.losses(columns, moves).tolist(), (at.loss + rises).tolist(), strict=True)
        for group, (move, excess, without, expected) in zip(fit.kept.nonzero()[0], figures, strict=True):
            others, excess = self._without(fit.kept, group), max(1, excess)
            least = min(without, expected)
            if 2 * (least - at.loss) / at.dispersion > INDISPENSABLE * excess * self._prices[group]:
                without = least  # It is beyond doubt, and a fit without it would be the slowest part of the search.
            elif not self._likelihood.is_quadratic:
                start = at.weights.index_add(0, columns, move) if without < math.inf else at.weights
                without = self._fit(others, start).at.loss
            saved = self._deviance(at, at.loss + max(without - at.loss, 0) / excess) - self._deviance(at, at.loss)
            worth[group] = saved / flattery / (self._price(fit.kept) - self._price(others))
        return worth
