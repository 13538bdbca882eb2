"""Tells from the training data alone whether a classifier will be overconfident on new data.

Had an example been left out, its logits would lie at ``f + v * g``, where ``g`` is its loss's gradient and ``v`` is
how freely the other examples let them move. One ``v`` is taken for all. It follows from gamma, which is the sum of
``v * b / (1 + v * b)`` over the eigenvalues ``b`` of the examples' Hessians.
"""

import math
import sys

import numpy as np
import torch
from torch import Tensor

from torchprior.curvature.products import Curvature, Graph

DOUBLINGS = 16  # of v, from the least that it can be, among which it is sought


def overconfidence(curvature: Curvature, gamma: float) -> float:
    """Return the share by which the logits of left-out examples are too large; below 0 if they are too small."""
    trace = float(curvature.sum(lambda graph: (graph.weights * graph.hessian.diagonal).sum()))
    if not (gamma > 0 and trace > 0):
        return 0.0
    freedoms = (gamma / trace * 2.0 ** np.arange(DOUBLINGS)).tolist()

    def gammas(graph: Graph) -> Tensor:
        values = graph.weights / graph.copies * graph.hessian.eigenvalues()
        return torch.stack([(graph.copies * values / (values + 1 / v)).sum() for v in freedoms])

    freedom = float(np.exp(np.interp(gamma, curvature.sum(gammas, DOUBLINGS).tolist(), np.log(freedoms))))

    def slope_and_curvature(graph: Graph) -> Tensor:
        """Of the loss on the left-out examples, in a factor on their logits."""
        logits = graph.jacobian.output.detach() + freedom * graph.weights / graph.copies * graph.output_gradient
        at, hessian = curvature.likelihood.derivatives(logits, graph.target)
        return torch.stack([(graph.weights * logits * each).sum() for each in (at.gradient, hessian.times(logits))])

    slope, bend = curvature.sum(slope_and_curvature, 2).tolist()
    return slope / max(bend, sys.float_info.min) if math.isfinite(slope + bend) else 0.0  # Saturation leaves no bend.
