"""Tests which columns of a table some residuals depend on, by trying a few curves in each and products of two."""

from statistics import NormalDist

import torch
from torch import Tensor

FURTHEST = 3.0  # standard deviations. An outlier counts as no further out.
FREQUENCIES = 1.5, 3.0  # per standard deviation: about one and two waves over the range of a uniform column
# Columns are tried in a product with every other: as many as these multiply-adds allow, which take a few milliseconds.
WORK, FEWEST_PARTNERS = 1 << 25, 16
MOST_FOUND = 16  # curves or products. Each takes another pass over the table.
RIDGE = 1e-6  # per row. The curves of a column with two values are all the same.


def find(table: Tensor, residuals: Tensor, is_known: Tensor, chance: float, copies: float) -> tuple[Tensor, float]:
    """Return each column's chi-square, or 0 unless it is above the limit, and that limit.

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
    squares = curves.square()
    # Where a product is missing from the fit, the residuals are large when either of its factors is.
    widening = residuals.square().sum(1) @ curves[1] / squares[1].sum(0).sqrt()
    affordable = max(WORK // (z.numel() * residuals.shape[1]), FEWEST_PARTNERS)
    partners = widening.nan_to_num(0).abs().topk(min(affordable, len(widening))).indices
    tests = (len(curves) + len(partners)) * z.shape[1] * residuals.shape[1]
    limit = NormalDist().inv_cdf(chance / tests / 2) ** 2
    found, taken = z.new_zeros(z.shape[1]), []
    for _ in range(MOST_FOUND):
        alone = _chi_squares(residuals, z.new_ones(1, 1, len(z)), curves, squares)
        scores = torch.cat([alone, _chi_squares(residuals, z.T[partners, None], z, squares[0])]) / copies
        is_open = ~is_known & (found == 0)
        is_new = is_open | torch.cat([is_open.new_zeros(len(curves)), is_open[partners]])[:, None]
        if not (scores * is_new).max() > limit:
            break
        kind, column = divmod(int(scores.argmax()), z.shape[1])
        columns = [column] if kind < len(curves) else [column, int(partners[kind - len(curves)])]
        found[columns] = found[columns].clamp(min=scores.max())
        taken += [*(curves[..., each] for each in columns), _centred(z[:, columns].prod(1, keepdim=True)).T]
        residuals = _unexplained(residuals, torch.cat(taken))
    return found, limit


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
