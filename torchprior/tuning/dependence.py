"""Tests which columns of a table some residuals depend on, by trying a few curves in each and some products."""

from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

FURTHEST = 3.0  # standard deviations. An outlier counts as no further out.
FREQUENCIES = 1.5, 3.0  # per standard deviation: about one and two waves over the range of a uniform column
# Columns are tried in a product with every other: as many as these multiply-adds allow, which take a few milliseconds.
WORK, FEWEST_PARTNERS = 1 << 25, 16
PAIRED = 4  # So many of those are also multiplied by each other first, for effects such as x * y**2 and x * y * z.
MOST_FOUND = 16  # curves or products. Each takes another pass over the table.
RIDGE = 1e-6  # per row. The curves of a column with two values are all the same.


class Found(NamedTuple):
    """Each column has the values of its best curve or product, or 0 if none passes."""

    chi_squares: Tensor
    shares: Tensor  # of the squared residuals, that it explains
    limit: float  # that a chi-square must exceed


def find(table: Tensor, residuals: Tensor, is_known: Tensor, chance: float, copies: float) -> Found:
    """Find the columns on which the residuals depend.

    The best fit is taken out of the residuals before the next is tried, so that a column does not pass for being
    correlated with a better one.

    Args:
        table: Positions, examples and columns. A curve is averaged over the positions, of which a plain table has one.
        residuals: The same rows, with a column for each output.
        is_known: The columns that need no test.
        chance: That any column passes although the residuals are independent of it.
        copies: How many times each row may be there.
    """
    z = (table - table.mean((0, 1))).div_(table.std((0, 1))).nan_to_num_(0, 0, 0).clamp_(-FURTHEST, FURTHEST)
    z = z.sub_(z.mean((0, 1)))
    angles = z * z.new_tensor(FREQUENCIES).view(-1, 1, 1, 1)
    curves = _centred(torch.cat([z[None], z.square()[None], angles.sin(), angles.cos()]).mean(1))
    z, residuals = curves[0], _centred(residuals)
    squares, square_norms = curves.square(), curves[1].norm(dim=0)
    affordable = min(max(WORK // (z.numel() * residuals.shape[1]), FEWEST_PARTNERS), z.shape[1])
    (found, shares), taken, whole = z.new_zeros(2, z.shape[1]), [], residuals.square().sum()
    for _ in range(MOST_FOUND):
        # Where a product is missing from the fit, the residuals are large when any of its factors is.
        widening = residuals.square().sum(1) @ curves[1] / square_norms
        partners = widening.nan_to_num(0).abs().topk(affordable).indices
        pairs = torch.combinations(partners[:PAIRED], with_replacement=True)
        factors = torch.cat([z.T[partners], _centred(z[:, pairs].prod(2)).T])
        # Each kind of test takes these two columns as well as its own, or -1 for none.
        others = torch.cat([pairs.new_full((len(curves), 2), -1), partners[:, None].expand(-1, 2), pairs])
        limit = NormalDist().inv_cdf(chance / (len(others) * z.shape[1] * residuals.shape[1]) / 2) ** 2
        alone = _chi_squares(residuals, z.new_ones(1, 1, len(z)), curves, squares)
        scores = torch.cat([alone, _chi_squares(residuals, factors[:, None], z, squares[0])]) / copies
        scores[-len(pairs) :].scatter_(1, pairs, 0)  # With a square that is not centred, y alone would pass x * y * x.
        is_open = ~is_known & (found == 0)
        is_new = is_open | (is_open[others] & (others >= 0)).any(1, keepdim=True)
        if not (scores * is_new).max() > limit:
            break
        kind, column = divmod(int(scores.argmax()), z.shape[1])
        columns = sorted({column, *others[kind].tolist()} - {-1})
        taken += [curves[..., each] for each in columns]
        if kind >= len(curves):
            taken.append(_centred(factors[kind - len(curves), :, None] * z[:, [column]]).T)
        before, residuals = residuals, _unexplained(residuals, torch.cat(taken))
        found[columns] = found[columns].clamp(min=scores.max())
        shares[columns] = shares[columns].clamp(min=(before - residuals).square().sum() / whole)
    return Found(found, shares, limit)


def _chi_squares(residuals: Tensor, factors: Tensor, curves: Tensor, squares: Tensor) -> Tensor:
    """Return, for each product of a factor and a curve, the largest over the outputs."""
    noise, weights = residuals.T.square(), factors.square()
    # Each row's own residual allows for unequal noise. Their mean allows for a rare column whose few rows fit well.
    variance = torch.maximum((noise * weights) @ squares, noise.mean(1, keepdim=True) * (weights @ squares))
    return ((residuals.T * factors) @ curves).square_().div_(variance).nan_to_num_(0, 0).amax(1)


def _unexplained(residuals: Tensor, curves: Tensor) -> Tensor:
    wide = curves.double()
    gram = wide @ wide.T
    gram.diagonal().add_(RIDGE * len(residuals))
    return residuals - (wide.T @ torch.linalg.solve(gram, wide @ residuals.double())).float()


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(-2, keepdim=True)
