"""The rule that takes a measurement to new strengths. It works on plain numbers, in the units of the mean loss."""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

FIRST_CHANGE, CHANGE = 1e4, 4.0  # The most by which one update moves a strength. The first has the start to undo.
FEWEST_RESIDUALS = 0.05  # Of the observations, at least this share counts as left over to measure the noise.
MOST_NOISE = 2  # times the targets' mean square. At 1, the first update is too weak for normalised networks.
FIRST_GAMMA, MOST_GAMMA = 0.5, 0.9  # The first update, and any other, leaves gamma within this share of them.
TIGHTENING = 1.2  # the factor between the strengths that are tried for that
LEAST_REACH = 0.5  # of gamma, which the priors must then be able to lower. Behind BatchNorm they have up to a third.
OUTWEIGHING = 100  # A prior this many times as stiff as the data has switched its weights off, and tightens no more.

# The factor on MacKay's strength that follows calibration. These were chosen by held-out loss.
FIRST_FACTOR, LEAST_FACTOR = 0.5, 0.1  # A classifier's starts low, since too strong a prior kills units for good.
# One that is more overconfident than this by then has far to go, and starts higher, by up to the second.
BY_HEART, MOST_HEAD_START = 3.0, 30.0
RESPONSE = 1.5  # the change in the strength's logarithm that undoes a unit of overconfidence
RISE = 3.0  # the most by which one update raises it; at 5, SGD overshoots to a dead network
WARY_RISE = 1.5  # That, for a regression whose training loss has begun to climb. Its weights may be about to collapse.
PESSIMISM = 0.3  # the overconfidence that the estimate shows when held-out loss is at its lowest
# In a network that classifies, it lets a left-out example slip toward any rival class, and errs more if there are many.
ONE_RIVAL, EACH_DOUBLING = 0.13, 0.35


class PriorFit(NamedTuple):
    """One tuned prior, and the weights under it."""

    strength: float
    gamma: float
    square: float  # the squared distance from loc
    is_scale_free: bool  # Their size does not reach the output, as before a normalisation.


class Measurement(NamedTuple):
    priors: list[PriorFit]
    gamma: float  # of all parameters, tuned or not
    gamma_at: Callable[[float], float]  # the same, if all strengths were that many times as large
    stiffest: float  # the loss's largest curvature
    loss: float
    least_loss: float  # Below this a classifier is memorising, and above the next it fails to fit.
    most_loss: float
    unfitted: float  # the squared error of outputs that are all 0, for a network; otherwise infinity
    observations: float
    weights: int
    load: float  # gamma over the most that the data could determine: 1 where the model has learned them by heart
    is_linear: bool  # in the tuned weights
    is_classifier: bool
    is_off_centre: bool  # A network's outputs have not reached the targets' mean.
    overconfidence: float | None  # on left-out examples, as a share of the outputs; None if it is not measured
    rivals: float  # the directions in which each term's outputs are in doubt: under a softmax, the other likely classes

    def is_finite(self) -> bool:
        return math.isfinite(self.gamma + self.loss + sum(prior.square for prior in self.priors))


def noise_variance(found: Measurement) -> float:
    """Return the loss that the noise alone would give. The fit has absorbed ``gamma`` observations' worth of it.

    Much more than the targets' own size is a network's failure to fit, which a tighter prior would only worsen.
    """
    return min(found.loss / max(1 - found.gamma / found.observations, FEWEST_RESIDUALS), MOST_NOISE * found.unfitted)


def strengths(
    found: Measurement, unit: float, *, last_loss: float, is_first: bool, has_noise: bool, is_stable: bool
) -> list[float]:
    """Return each prior's new strength. ``unit`` is the strength that a precision of 1 amounts to.

    ``last_loss`` is from the update before. ``is_stable`` says that no strength can make the optimizer diverge.
    Otherwise it is trusted only with as much curvature again as the data already give it.
    """
    ceiling = found.stiffest * (OUTWEIGHING if is_stable else 1)
    can_interpolate = has_noise or not (found.is_linear or found.is_classifier)
    least = _least_change(found, is_first) if can_interpolate else 0
    correction = _correction(found, unit, is_first, last_loss)
    bound = FIRST_CHANGE if is_first else CHANGE

    def moved(prior: PriorFit) -> float:
        if not (prior.square > 0 and prior.gamma > 0):
            return prior.strength
        change = correction * unit * prior.gamma / prior.square / prior.strength
        # Scale-free weights shrink under any prior, which would then tighten for ever.
        change = min(max(change, least, 1 / bound), 1 if prior.is_scale_free else bound)
        return min(change * prior.strength, max(prior.strength, ceiling))

    return [moved(prior) for prior in found.priors]


def _correction(found: Measurement, unit: float, is_first: bool, last_loss: float) -> float:
    """Return a factor for what MacKay's update leaves out: that the curvature itself moves with the strength.

    Under a weaker prior a network's layers grow and give more curvature, so the evidence wants it tighter. But a
    classifier's logits grow too, and give less. Either can win, so there the factor follows its calibration. It has
    no upper bound, since a normalised network can need a hundred times MacKay's strength.
    """
    depth = 1 if found.is_linear else 1 + found.load
    if found.overconfidence is None:
        return depth
    gamma = sum(prior.gamma for prior in found.priors)
    shortfall, room = (bound / max(found.loss, sys.float_info.min) for bound in (found.least_loss, found.most_loss))
    if is_first or not gamma > 0:
        head_start = min(math.sqrt(max(found.overconfidence / BY_HEART, 1)), MOST_HEAD_START)
        return max(FIRST_FACTOR * head_start * depth, min(shortfall, MOST_HEAD_START)) if found.is_classifier else depth
    present = sum(prior.strength * prior.square for prior in found.priors) / unit / gamma
    pessimism = PESSIMISM
    if found.is_classifier and not found.is_linear:
        pessimism = ONE_RIVAL + EACH_DOUBLING * math.log2(found.rivals)
    rise = WARY_RISE if found.loss > last_loss and not found.is_classifier else RISE
    step = math.exp(min(RESPONSE * (found.overconfidence - pessimism), math.log(rise)))
    calibrated = max(present * step, LEAST_FACTOR if found.is_classifier else depth)
    # A small training loss is about proportional to the strength, so these steps take it to its bounds.
    return max(min(calibrated, present * room), present * min(shortfall, CHANGE))


def _least_change(found: Measurement, is_first: bool) -> float:
    """Return the least factor on the strengths that keeps the model from interpolating, or 0 if any will do.

    A fit that passes through the data shows no noise, so the evidence would weaken the prior further. The first
    update goes well clear of that, and later ones approach it from the safe side. But a prior cannot lower the gamma
    of weights before a normalisation, and would tighten for ever if it tried. It then only stops weakening.
    """
    if found.weights < found.observations or (found.is_off_centre and not is_first):
        return 0
    is_in_reach = is_first or sum(prior.gamma for prior in found.priors) >= LEAST_REACH * found.gamma
    start, share = (1.0, FIRST_GAMMA) if is_first else (1 / CHANGE, MOST_GAMMA)
    factor = start
    while factor < FIRST_CHANGE and found.gamma_at(factor) > share * found.observations:
        factor *= TIGHTENING
    return min(factor, math.inf if is_in_reach else 1) if factor > start else 0
