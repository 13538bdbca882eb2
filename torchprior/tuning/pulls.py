"""Measures how hard the data pull on each candidate, and how hard their noise alone would. It suits any model."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchprior.curvature import summed
from torchprior.curvature.objective import Objective
from torchprior.tuning.candidates import Candidates
from torchprior.tuning.centring import Centring, Means
from torchprior.tuning.leftovers import Leftovers
from torchprior.tuning.reading import Reads

ROWS = 256  # in one backward pass. Larger pieces need more draws each, and smaller ones more passes.
FEWEST_DRAWS, USUAL_DRAWS = 2, 4  # for each piece. With many rows the pieces grow to have the second, if they fit.
MOST_EXCESS = 4.0  # of the seen noise's variance over the assumed. More comes from the effect of a rare input itself.


class Pulls(NamedTuple):
    """Of the summed loss, with a value for each candidate. ``H`` is the Gauss-Newton matrix in its weights ``w``."""

    gradient: list[Tensor]  # for each term
    trace: Tensor  # of H
    freedom: Tensor  # the number of directions that share it, and so the noise in the gradient
    breadth: Tensor  # the number of weights that share it, each of which a fit can use on the noise
    effect: Tensor  # w' H w
    shares: Tensor  # that effect, over the squared residuals
    slope: Tensor  # w' gradient
    excess: Tensor  # of its own noise over the usual, as when its inputs are large where the errors are
    dispersion: float
    unfitted: float  # the same if all outputs were equal, for a loss with a level of noise
    means: Means

    def chi_square(self, candidates: Candidates, gradient: Sequence[Tensor]) -> Tensor:
        """Return a gradient's squared size, which noise would make ``dispersion * freedom`` on average."""
        return (candidates.sums(each.square() for each in gradient) / self.trace * self.freedom).nan_to_num(0, 0)

    def is_finite(self) -> bool:
        return math.isfinite(self.dispersion + float(self.trace.sum() + self.slope.sum()))


def measure(
    objective: Objective, candidates: Candidates, draws: int, *, with_excess: bool, leftovers: Leftovers | None = None
) -> Pulls:
    """Read the data once. Only a few draws are held at a time, and their squares are added up."""
    distances = [term.distance() for term in candidates.terms]
    centring, reads = Centring(objective, [term.param for term in candidates.terms]), Reads(candidates)
    gradient: list[Tensor] = []
    squares, seen = ([torch.zeros_like(each) for each in distances] for _ in range(2))
    effect, overlap = (torch.zeros_like(candidates.sizes, dtype=distances[0].dtype) for _ in range(2))
    moments, unfitted, drawn, pairs = [], [], 0.0, 0.0
    constants: dict[torch.Size, Tensor] = {}  # One output serves all the batches, which may be sorted by their targets.
    for batch in objective.batches(max(ROWS, int(USUAL_DRAWS * objective.rows / draws))):
        with reads:
            output, target = objective.forward(batch)
        share, read = summed.Summed(objective, output, target), reads.found()
        gradients = centring.gradients_of(output, read)
        moments.append(share.moments)
        if leftovers:
            leftovers.add(read, share.residuals)
        if objective.likelihood.has_noise:
            constant = constants.setdefault(output.shape[1:], output.detach().mean(0))
            unfitted.append(summed.Summed(objective, constant.expand_as(output), target).moments)
        own = [each[0] for each in gradients(share.residuals[None])]
        gradient = list(map(torch.add, gradient, own)) if gradient else own
        count = max(FEWEST_DRAWS, math.ceil(draws * len(output) / objective.rows))
        block = objective.backward_passes(len(output))
        for noise in share.assumed_noise(count, block):
            pulls = centring.centred(centring.learn(gradients(noise)))
            _add(squares, (each.square().sum(0) for each in pulls))
            effect += candidates.sums(map(torch.mul, pulls, distances)).square().sum(0)
            overlap += candidates.sums(each[1:] * each[:-1] for each in pulls).square().sum(0)
            drawn, pairs = drawn + len(noise), pairs + len(noise) - 1
        for noise in share.seen_noise(count, block) if with_excess and share.has_own_noise else ():
            _add(seen, (each.square().sum(0) for each in centring.centred(gradients(noise))))
    gradient, squares = ([objective.total(each) for each in tensors] for tensors in (gradient, squares))
    gradient = [each[0] for each in centring.centred([each[None] for each in gradient], over_ranks=True)]
    trace, (drawn, pairs) = candidates.sums(squares), objective.totals(drawn, pairs)
    freedom = trace.square() / (objective.total(overlap) * drawn**2 / max(pairs, 1))  # trace(H)**2 / trace(H @ H)
    breadth = (trace.square() / candidates.sums(each.square() for each in squares)).nan_to_num(1, 1).clamp(min=1)
    dispersion = summed.dispersion(objective, moments, centred=True)
    effect = objective.total(effect)
    excess = objective.total(candidates.sums(seen)) / trace / dispersion
    return Pulls(
        gradient=gradient,
        trace=trace,
        freedom=torch.fmin(freedom, breadth).clamp(min=1),
        breadth=breadth,
        effect=effect,
        shares=effect / (dispersion * objective.observations),
        slope=candidates.sums(map(torch.mul, gradient, distances)),
        excess=excess.nan_to_num(1).clamp(1, MOST_EXCESS),
        dispersion=dispersion,
        unfitted=summed.dispersion(objective, unfitted or moments, centred=True),
        means=centring.means(),
    )


def _add(totals: Sequence[Tensor], values: Iterable[Tensor]) -> None:
    for total, value in zip(totals, values, strict=True):
        total += value
