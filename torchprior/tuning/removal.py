"""What becomes of the fit when some groups are really put at zero."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchprior.curvature import scaling, summed
from torchprior.curvature.objective import Objective
from torchprior.tuning.candidates import Candidates
from torchprior.tuning.centring import Means
from torchprior.tuning.leftovers import Leftovers
from torchprior.tuning.reading import Reads, slices


def leftovers(objective: Objective, candidates: Candidates, groups: Tensor, means: Means) -> Leftovers:
    """Return the errors that a network makes without the groups in this mask."""
    left, reads = Leftovers(objective, candidates), Reads(candidates)
    with at_zero(candidates, groups, means):
        for batch in objective.batches(int(objective.rows)):
            with reads:
                residuals = _output_and_residuals(objective, batch)[1]
            left.add(reads.found(), residuals)
    return left


@torch.no_grad()
def savings(objective: Objective, candidates: Candidates, groups: Tensor, means: Means, most: Tensor) -> Tensor:
    """Return twice the rise in the loss when each of these groups is put at zero, and that with no row above ``most``.

    A row's rise is the move of its outputs times their mean slope on the way, which is exact for a squared error.
    """
    numbers, pieces = torch.arange(len(candidates.sizes), device=groups.device), []
    for batch in objective.batches(int(objective.rows)):
        (output, residuals), trials = _output_and_residuals(objective, batch), []
        for group in groups:
            with at_zero(candidates, numbers == group, means):
                other_output, other_residuals = _output_and_residuals(objective, batch)
            move, slope = other_output - output, other_residuals + residuals
            parts = torch.stack([move * slope, move, slope, torch.ones_like(move)])
            trials.append(parts.reshape(4, len(move), -1).sum(2).cpu().double())
        pieces.append(torch.stack(trials, 1))
    rises, moves, slopes, counts = rows = torch.cat(pieces, 2)
    if objective.likelihood.has_noise:  # A bias would take up the mean error.
        sums = objective.total(rows.sum(2, keepdim=True))
        mean_move, mean_slope = sums[1:3] / sums[3]
        rises = rises - mean_move * slopes - mean_slope * moves + mean_move * mean_slope * counts
    most = most.cpu()[:, None] / objective.copies
    return objective.total(torch.stack([rises, rises.clamp(-most, most)]).sum(2))


def _output_and_residuals(objective: Objective, batch: Any) -> tuple[Tensor, Tensor]:
    output, target = objective.forward(batch)
    residuals = summed.Summed(objective, output, target).residuals
    return output.detach().to(residuals, copy=True), residuals


def at_zero(candidates: Candidates, groups: Tensor, means: Means) -> AbstractContextManager:
    return scaling.moved(moves(candidates, groups, means), 1)


def moves(candidates: Candidates, shares: Tensor, means: Means) -> dict[Tensor, Tensor]:
    """Return the changes that take these shares off the groups, and leave to the biases what their means gave."""
    found: dict[Tensor, Tensor] = {}
    for term, share in zip(candidates.terms, candidates.spread(shares, 0), strict=True):
        found[term.param] = -term.distance() * share
        if term.param in means:
            bias, mean = means[term.param]
            found[bias.param] = found.get(bias.param, 0) - slices(found[term.param] * mean, bias.dim).sum(1)
    return found
