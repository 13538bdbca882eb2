"""The rule that takes the pulls on the candidates to their strengths, and in the end to a verdict.

``progress`` runs from 0 to 1 at the verdict. The constants were chosen on generated problems, by exact recovery.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchprior.curvature.objective import Objective
from torchprior.tuning import missing_bias, removal
from torchprior.tuning.candidates import Candidates, Verdict
from torchprior.tuning.escapes import Escapes
from torchprior.tuning.leftovers import Leftovers
from torchprior.tuning.pulls import Pulls

# A network must learn what an input is for before the input can prove itself, so the strengths start low.
FIRST_SHARE, FULL_AT = 0.1, 0.7  # of the full strength, and the progress at which they have it
FADED = 2.0  # A group has no strength left once its effect is this many times its threshold.
# A deep network can make a useless group seem proven. So there all keep some strength, up to this progress:
DOUBTED_UNTIL, LEAST_SHARE, BEYOND_DOUBT = 0.7, 0.2, 3.0  # this share of the full one, and less above such a proof
# With many rows the strengths are small beside a minibatch's gradient, and would not remove a network's random first
# weights in time. So the groups are also scaled down at this rate. What the data support grows back between updates.
WITHERING = 12.0
DECAY = 2.0  # times the strength that would just stop the later layers from growing
# A model that fits the noise hides it. So the dispersion falls from that of a constant by no more than these factors,
FALL, CROWDED_FALL = 1e-3, 0.03
CROWDED = 0.5  # the second while the free weights are more than this share of the observations.
STRAGGLERS, FEWEST_STRAGGLERS = 0.5, 3  # Of the rejected groups, minibatches keep fewer than this share off zero.
LOUD = 25  # times the median effect, which random first weights on inputs in like units do not reach
# A network can fit a few outliers through any input. So what a group saves must be spread over this many rows,
FEWEST_ROWS, RARE = 50, 2  # or over 1 / RARE of those on which a rare input is large.
MOST_TRIED = 16  # groups that are really taken out at the verdict. Each costs a forward pass over the data.


class Noise(NamedTuple):
    """The dispersion that the tuner goes by, where it must be measured."""

    last: float = 0.0
    progress: float = 0.0

    def after(self, pulls: Pulls, observations: float, progress: float) -> "Noise":
        absorbed = min(float(pulls.freedom[pulls.effect > 0].sum()) / observations, CROWDED)
        measured, least = pulls.dispersion / (1 - absorbed), pulls.unfitted * FALL**progress
        if is_crowded(pulls.breadth[pulls.effect > 0], observations):
            least = max(least, (self.last or pulls.unfitted) * CROWDED_FALL ** max(progress - self.progress, 0))
        return Noise(min(max(measured, least), pulls.unfitted / (1 - absorbed)), progress)


class Pressure(NamedTuple):
    """What the groups are under until the next update, in the units of the summed loss."""

    strengths: Tensor
    penalty: float  # that the escapes are charged
    withering: Tensor  # the fall in the logarithm of each group's size, per unit of progress


def is_crowded(degrees: Tensor, observations: float) -> bool:
    return float(degrees.sum()) > CROWDED * observations


def has_stragglers(pulls: Pulls, kept: Tensor) -> bool:
    """Say whether most of the other groups are still off zero, so that the search has not converged."""
    return int((pulls.effect[~kept] > 0).sum()) > max(STRAGGLERS * int((~kept).sum()), FEWEST_STRAGGLERS)


def hushing(candidates: Candidates, pulls: Pulls) -> Tensor | None:
    """Return a factor on each group's first weights, if some drown the rest, as an input in large units does.

    A network would learn to cancel such an input out among its units, and then could not do without it.
    """
    is_untrained = pulls.slope.sum() > pulls.effect.sum() / 2  # Its loss would be lower with all of them at zero.
    usual = pulls.effect.median()
    is_loud = (pulls.effect > LOUD * usual) & ~candidates.exempt
    return torch.where(is_loud, usual / pulls.effect, 1).sqrt() if is_untrained and usual and is_loud.any() else None


def pressure(
    candidates: Candidates, pulls: Pulls, escapes: Escapes, left: Leftovers, dispersion: float, progress: float
) -> Pressure:
    """Give each group the pull that noise seldom reaches, faded as the group proves itself."""
    noise = (dispersion * pulls.trace * candidates.limits(pulls.freedom) / pulls.freedom).sqrt()
    # A promise is what a group would prove once fitted. An effect that raises the loss, as at random, proves nothing.
    chi_squares = torch.stack([_without(pulls), torch.fmin(pulls.effect, _without(pulls))])
    promise, proof = (chi_squares / dispersion / candidates.limits(pulls.breadth)).nan_to_num(0).sqrt()
    share = FIRST_SHARE ** max(1 - progress / FULL_AT, 0)
    least = min(share, LEAST_SHARE * escapes.room) * (progress < DOUBTED_UNTIL) * (BEYOND_DOUBT / proof).clamp(max=1)
    is_pressed = ~(candidates.exempt | left.judge(candidates.exempt | (proof > FADED), own=pulls.shares).kept)
    strengths = is_pressed * noise * torch.fmax(share * (1 - proof / FADED), least)
    # Only groups that fit something count, or the others' random first weights would keep a network from learning.
    penalty = DECAY * float((strengths * candidates.norms() * proof.clamp(max=1).square()).sum())
    return Pressure(strengths, penalty, WITHERING * share * (1 - promise / FADED).clamp(min=0) * is_pressed)


def degrees_of_freedom(
    objective: Objective, candidates: Candidates, pulls: Pulls, escapes: Escapes, dispersion: float
) -> Tensor:
    """Return the number of directions in which each group can have fitted the noise."""
    if not escapes.powers:
        return pulls.breadth
    sizes = candidates.sizes.to(pulls.breadth)
    worth = objective.mean(_pull_at_zero(candidates, pulls) / pulls.excess / dispersion / candidates.limits(sizes))
    if has_stragglers(pulls, worth > 1):
        return sizes
    # A network's units do much the same, and the decay has kept the fit from using their differences.
    return pulls.breadth * (pulls.freedom / pulls.breadth) ** (escapes.room / 2)


def judge(
    objective: Objective, candidates: Candidates, pulls: Pulls, left: Leftovers, degrees: Tensor, dispersion: float
) -> tuple[Verdict, bool]:
    """Keep the groups on which the data would pull hard enough if they were at zero, or that the errors need.

    Also say whether some were dropped that stood in for a bias.
    """
    chi_square = _pull_at_zero(candidates, pulls)
    limits = candidates.limits(degrees)
    needed = pulls.excess * dispersion * limits
    worth = objective.mean((chi_square / needed).nan_to_num(0))
    # That is by the model's slopes, which a wiggle through the noise makes steep. So the weakest must also show it.
    passed = ((worth > 1) & (pulls.effect > 0) & ~candidates.exempt).nonzero().flatten()
    if len(weakest := passed[worth[passed].argsort(stable=True)[:MOST_TRIED]]):
        most = needed * (RARE * left.concentration()).clamp(min=1 / FEWEST_ROWS)
        saved = removal.savings(objective, candidates, weakest, pulls.means, most[weakest])
        shown, spread = saved.to(worth) / needed[weakest]
        shown = torch.where(spread > 1, shown, spread)
        worth[weakest] = objective.mean(torch.fmin(worth[weakest], shown.clamp(min=0)))
    thresholds = (limits / degrees).sqrt()
    kept = (worth > 1) | candidates.exempt
    verdict = Verdict(kept, worth.sqrt() * thresholds, thresholds)
    if left.is_empty:
        return verdict, False
    stand_ins = missing_bias.stand_ins(objective, candidates, left, verdict, needed, pulls.means)
    verdict = verdict._replace(kept=kept & ~stand_ins)
    errors = removal.leftovers(objective, candidates, ~verdict.kept, pulls.means)
    verdict = verdict.or_else(errors.judge(verdict.kept))
    return verdict, bool((stand_ins & ~verdict.kept).any())


def _pull_at_zero(candidates: Candidates, pulls: Pulls) -> Tensor:
    return torch.where(pulls.effect > 0, _without(pulls), pulls.chi_square(candidates, pulls.gradient))


def _without(pulls: Pulls) -> Tensor:
    """Return the squared pull along each group's weights if they were zero, over the curvature there."""
    return (pulls.effect - pulls.slope).clamp(min=0).square() / pulls.effect
