"""The signs that ``SelectionTuner``'s choice, or the weights that it ends with, cannot be trusted."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchprior.tuning import annealing
from torchprior.tuning.candidates import Candidates
from torchprior.tuning.leftovers import Leftovers
from torchprior.tuning.pulls import Pulls

EXACT_FIT = 0.1  # of the assumed dispersion. A model that leaves less has learned the targets by heart.
# A network has learned too little if its largest group changes by less than this share, up to that progress.
LEAST_MOVEMENT, EARLY = 0.15, 0.55
MARGIN = 2.0  # A chi-square at the end must be this many times its limit, since the fit has moved after the verdict.
CLOSE = 0.01  # A weight that is within this share of its best value has converged, however small the noise.

FITS_NOISE = (
    "the model can fit the noise, so useless inputs may have been kept. Use more data, a smaller model, or a "
    "GaussianPrior on its other weights"
)
TOO_SLOW = (
    "the search had not converged, and useful inputs may have been dropped: most rejected weights were still off zero. "
    "Train for longer, or change the learning rate"
)
HARDLY_MOVED = (
    "the weights hardly moved during the search, so inputs may have been dropped before the network had learned to use "
    "them. Train for longer, or raise the learning rate"
)
NOT_CONVERGED = (
    "the fit has not converged: the data still pull on the kept weights. Train for longer, let the learning rate "
    "decay, and bring the inputs to like units"
)
UNLEARNED = (
    "the network has learned less than half the effect of an input that was kept. Train for longer, raise the learning "
    "rate, or standardise the inputs and targets"
)
UNSEEN = (
    "no op was seen to read the data with the sparse weights, so inputs without a straight-line effect may have been "
    "dropped. Keep that layer out of TorchScript and torch.vmap, and pad sequences in place of packing them"
)
MISSED = "the data pull hard on an input that was dropped. Train for longer, so that the search can converge"
LACKS_BIAS = (
    "the first layer has no bias, and the network used useless inputs in place of one. They were dropped, which costs "
    "some of the fit and can hide weak inputs. Give that layer a bias"
)
AT_VERDICT = FITS_NOISE, TOO_SLOW, HARDLY_MOVED, LACKS_BIAS  # More training can settle the others, but not these.


class Movement(NamedTuple):
    """Of a network's largest group, by the optimizer alone."""

    largest: float = 0.0  # its norm, as the last update left it
    total: float | None = None  # of its relative changes, once there has been one

    def after(self, found: Tensor, left: Tensor, progress: float) -> "Movement":
        """Take in the groups' norms as an update has ``found`` them, and as it has ``left`` them."""
        if not self.largest or progress > EARLY:
            return self._replace(largest=float(left.max()))
        return Movement(float(left.max()), (self.total or 0) + abs(float(found.max()) / self.largest - 1))


def at_verdict(pulls: Pulls, kept: Tensor, is_crowded: bool, dispersion: float, movement: Movement) -> list[str]:
    fits_noise = is_crowded or pulls.dispersion < EXACT_FIT * dispersion
    signs = {
        FITS_NOISE: fits_noise and bool(kept.any()),
        TOO_SLOW: annealing.has_stragglers(pulls, kept),
        HARDLY_MOVED: movement.total is not None and movement.total < LEAST_MOVEMENT and not kept.all(),
    }
    return [doubt for doubt, is_seen in signs.items() if is_seen]


def at_end(
    candidates: Candidates, pulls: Pulls, left: Leftovers, kept: Tensor, dispersion: float, of_priors: list[Tensor]
) -> list[str]:
    """``of_priors`` is the gradient of the smooth priors, which balances the data's in a fit that has converged."""
    if not pulls.is_finite():
        return [NOT_CONVERGED]
    kept = kept.to(pulls.trace.device)
    chi_square = pulls.chi_square(candidates, list(map(torch.add, pulls.gradient, of_priors)))
    # A poor fit inflates the noise that is seen now. That excuses a pull on a dropped input, but not on a kept one.
    noise = torch.where(kept, dispersion, max(dispersion, pulls.dispersion) * pulls.excess)
    is_pulled = chi_square > MARGIN * noise * candidates.limits(pulls.breadth)
    is_pulled &= chi_square > CLOSE**2 * torch.where(kept, pulls.effect, pulls.effect.max())
    errors = left.judge(candidates.exempt)
    is_needed = errors.scores.square() > MARGIN * errors.thresholds.square()
    signs = {
        NOT_CONVERGED: (is_pulled & kept).any(),
        UNLEARNED: (is_needed & kept & (errors.scores.square() > pulls.effect / dispersion)).any(),
        UNSEEN: left.is_blind and not kept.all(),
        MISSED: ((is_pulled | is_needed) & ~kept).any(),
    }
    return [doubt for doubt, is_seen in signs.items() if is_seen]
