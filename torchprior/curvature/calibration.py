"""Tells from the training data alone whether a model will be overconfident on new data.

Had an example been left out, its output would lie at ``f + v * g``, where ``g`` is its loss's gradient and ``v`` is
how freely the other examples let it move. In a network that classifies, ``v`` is taken in proportion to the output's
variance under the prior, which is far larger for an example that it has learned by heart. The common factor follows
from gamma, which is the sum of ``v * b / (1 + v * b)`` over the eigenvalues ``b`` of the examples' Hessians.
"""

import math
import sys

import numpy as np
import torch
from torch import Tensor

from torchprior.curvature.inspection import signs_like
from torchprior.curvature.likelihood import Likelihood
from torchprior.curvature.products import Curvature, Graph
from torchprior.kernels.batch import widened

DRAWS = 4  # from the prior. The variances differ by orders of magnitude, so a rough figure for each will do.
DOUBLINGS = 24  # of the common factor, from the least that it can be, among which it is sought
SUREST = 1.5  # the most that leaving an example out makes of a network's output, over the typical size of a fitted one
OFF_CENTRE = 0.1  # of the squared spread. An optimizer's jitter often passes 0.05, and at 0.2 some fits are lost.


def is_off_centre(curvature: Curvature) -> bool:
    """Say whether the mean error is large beside the targets' spread, as when a prior holds the outputs near 0."""

    def moments(graph: Graph) -> Tensor:
        errors, fitted = graph.output_gradient, _centred(curvature.likelihood, graph.jacobian.output)
        each = torch.ones_like(errors), errors, (errors - graph.hessian.times(fitted)).square()
        return torch.stack([(graph.weights * values).sum() for values in each])

    count, total, squares = curvature.sum(moments, 3).tolist()
    return total * total > OFF_CENTRE * count * squares


def overconfidence(curvature: Curvature, ridge: Tensor, gamma: float, *, is_linear: bool) -> float:
    """Return the share by which the outputs for left-out examples are too large; below 0 if they are too small."""
    likelihood = curvature.likelihood
    variances: dict[int, Tensor] = {}  # by the id of each batch in the sample

    def trace_and_squares(graph: Graph) -> Tensor:
        squares = _squares(likelihood, _centred(likelihood, graph.jacobian.output))
        if is_linear or not likelihood.is_classifier:  # The variances differ by less than a few draws would.
            variance = torch.ones_like(squares)
        else:
            moves = (graph.jacobian.times(signs_like(ridge) * ridge.rsqrt()) for _ in range(DRAWS))
            variance = torch.stack([_squares(likelihood, _centred(likelihood, move)) for move in moves]).mean(0)
        variances[id(graph.examples)] = variance
        each = (
            graph.weights * variance * graph.hessian.diagonal,
            graph.copies * squares,
            graph.copies.expand_as(squares),
        )
        return torch.stack([values.sum() for values in each])

    trace, squares, count = curvature.sum(trace_and_squares, 3).tolist()
    if not (gamma > 0 and trace > 0):
        return 0.0
    factors = (gamma / trace * 2.0 ** np.arange(DOUBLINGS)).tolist()

    def gammas(graph: Graph) -> Tensor:
        values = graph.weights / graph.copies * variances[id(graph.examples)] * graph.hessian.eigenvalues()
        return torch.stack([(graph.copies * values / (values + 1 / factor)).sum() for factor in factors])

    factor = float(np.exp(np.interp(gamma, curvature.sum(gammas, DOUBLINGS).tolist(), np.log(factors))))

    def slope_and_curvature(graph: Graph) -> Tensor:
        """Of the loss on the left-out examples, in a factor on their outputs."""
        fitted = _centred(likelihood, graph.jacobian.output)
        moved = fitted + factor * variances[id(graph.examples)] * graph.weights / graph.copies * graph.output_gradient
        moved = moved if likelihood.is_classifier else _centred(likelihood, moved)
        if not is_linear:  # The step is then right only in its direction: a normalisation bounds the output.
            most = _squares(likelihood, fitted).clamp(min=SUREST**2 * squares / count)
            moved *= (most / _squares(likelihood, moved)).nan_to_num(1).clamp(max=1).sqrt()
        at, hessian = likelihood.derivatives(graph.jacobian.output.detach() - fitted + moved, graph.target)
        return torch.stack([(graph.weights * moved * each).sum() for each in (at.gradient, hessian.times(moved))])

    slope, bend = curvature.sum(slope_and_curvature, 2).tolist()
    return slope / max(bend, sys.float_info.min) if math.isfinite(slope + bend) else 0.0  # Saturation leaves no bend.


def _centred(likelihood: Likelihood, output: Tensor) -> Tensor:
    """Return the output less the one that shows no confidence: equal logits, or the same value for each example."""
    output = widened(output.detach())
    if likelihood.is_softmax:
        return output - output.mean(likelihood.mixed, keepdim=True)
    return output if likelihood.is_classifier else output - output.mean(0)


def _squares(likelihood: Likelihood, output: Tensor) -> Tensor:
    """Return the mean square for each term of the loss."""
    return output.square().mean(likelihood.mixed, keepdim=True) if likelihood.mixed else output.square()
