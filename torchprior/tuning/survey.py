"""Measures a model and its priors on the training data, for ``EvidenceTuner``."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.curvature import baseline, calibration, familiarity, ranks, running_statistics, scaling, spectrum
from torchprior.curvature.inspection import signs_like
from torchprior.curvature.objective import Objective, Reading
from torchprior.curvature.products import Curvature, Graph, flat
from torchprior.kernels.batch import widened
from torchprior.priors.gaussian import Quadratic
from torchprior.priors.values import distance
from torchprior.tuning.mackay import Measurement, PriorFit

# An exact gamma takes a product for each weight. It is always worth it for the fewest, and never beyond the most.
FEWEST_EXACT, MOST_EXACT = 64, 1024
EXACT_PER_PRIOR = 8  # Random probes cannot tell apart priors on fewer weights than this.
JITTER_PRODUCTS = 8  # An optimizer's jitter sits in the stiffest directions, which Lanczos finds first.
MOST_JITTER = 0.9  # of the loss; the estimate rests on a linear model, which must not explain all of it away
HELD = 1e30  # the curvature that stands for a weight that cannot move
MOST_LOAD = 0.8  # up to which a squared error is calibrated. At 0.9 some normalised networks lose their fit.
FEW_LABELS = 2048  # A baseline from a few hundred says too little about more than this.
NEAR = 2  # times the least loss, from where it starts to bear on the strength


@dataclass(frozen=True)
class Tuned:
    """One Gaussian prior: the part at ``index`` of each of these terms."""

    terms: list[Term]
    index: int

    @property
    def strength(self) -> float:
        return float(self.terms[0].parts[self.index].strength)


class Survey:
    """Each measurement costs about as much as ``epochs`` of training.

    Attributes:
        baseline: For a network that classifies few examples, as it was when the survey was built; otherwise None.
    """

    def __init__(self, terms: Terms, objective: Objective, epochs: float) -> None:
        self._terms, self._objective, self._budget = terms, objective, objective.plan(epochs)
        self.baseline = self._measure_baseline()

    def _measure_baseline(self) -> baseline.Baseline | None:
        objective, rows = self._objective, self._budget.examples
        if not objective.likelihood.is_classifier or objective.observations > FEW_LABELS:
            return None
        if objective.totals(objective.chunk is None)[0]:  # Rows that depend on each other cannot be held out.
            return None
        with objective.inspecting(0), running_statistics.refreshed(objective, rows):
            reading = objective.read(rows)
            directions = {param: signs_like(param.detach()) for param in objective.params}
            is_linear = scaling.is_linear(objective, reading.first_batch, directions)
            return None if is_linear else baseline.measure(objective, reading)

    def measure(self, priors: Sequence[Tuned], seed: int) -> Measurement:
        objective, likelihood = self._objective, self._objective.likelihood
        with objective.inspecting(seed), running_statistics.refreshed(objective, self._budget.examples):
            reading = objective.read(self._budget.examples)
            scale_free, is_linear = self._read_scaling(priors, reading)
            # A prior is judged by the weights whose size matters, if it has any. Stacked priors share theirs.
            judged = [tuple(t for t in prior.terms if t not in scale_free) or tuple(prior.terms) for prior in priors]
            sets = list(dict.fromkeys(judged))
            params = list(dict.fromkeys([*(term.param for terms in sets for term in terms), *objective.params]))
            curvature, ridge = objective.curvature(params, reading), flat([self._ridge(param) for param in params])
            # Lanczos needs a prior on everything. Where there is none, the weakest tuned one stands in.
            proper = torch.where(ridge > 0, ridge, min(prior.strength for prior in priors))
            found = self._count(reading, curvature, ridge, proper, sets)
            gammas, gamma = dict(zip(sets, found.gammas, strict=False)), sum(found.gammas)
            rank = max(curvature.rank, 1)
            load, loss, overconfidence = min(gamma * reading.share / rank, 1), reading.loss, None
            if likelihood.is_quadratic and reading.is_complete:
                loss -= min(self._jitter(curvature, proper), MOST_JITTER * loss)
            unfitted = _unfitted(curvature) if likelihood.is_quadratic and not is_linear else math.inf
            # Left-out errors are overrated near a fit through every point, and far from any fit. Either way the prior
            # would tighten for ever.
            is_saturated = likelihood.has_noise and load > MOST_LOAD
            is_off_centre = not (likelihood.is_classifier or is_linear) and calibration.is_off_centre(curvature)
            if likelihood.is_classifier or not (is_linear or is_saturated or is_off_centre):
                overconfidence = calibration.overconfidence(curvature, proper, gamma, is_linear=is_linear)
            least_loss, most_loss = (0.0, math.inf) if is_linear else self._bounds(loss)
        fits = [
            self._fit(Tuned(list(terms), prior.index), gammas[terms], terms[0] in scale_free)
            for prior, terms in zip(priors, judged, strict=True)
        ]
        return Measurement(
            priors=fits,
            gamma=gamma,
            gamma_at=found.gamma_at,
            stiffest=found.stiffest,
            loss=loss,
            least_loss=least_loss,
            most_loss=most_loss,
            unfitted=unfitted,
            observations=objective.observations,
            weights=len(ridge),
            load=load,
            is_linear=is_linear,
            is_classifier=likelihood.is_classifier,
            is_off_centre=is_off_centre,
            overconfidence=overconfidence,
            rivals=max(rank / max(reading.share * objective.observations, 1), 1),
        )

    def _bounds(self, loss: float) -> tuple[float, float]:
        """Return the least and the most that the training loss should be."""
        if self.baseline is None or self._objective.chunk is None:
            return 0.0, math.inf
        least = self.baseline.least_loss
        is_memorising = loss < NEAR * least and familiarity.knows_its_rows(self._objective)
        return least if is_memorising else 0.0, self.baseline.most_loss

    def _read_scaling(self, priors: Sequence[Tuned], reading: Reading) -> tuple[set[Term], bool]:
        """Return the scale-free terms, and whether the model is linear in the tuned weights.

        Weights before a normalisation are scale-free: they shrink under any prior, and the output stays as it is.
        """
        distances: dict[Tensor, Tensor] = {term.param: term.distance() for prior in priors for term in prior.terms}
        self._objective.refuse_unlike_ranks(distances.values(), "EvidenceTuner")
        effects = scaling.Effects(self._objective, reading.first_batch, distances)
        scale_free: set[Term] = set()
        for prior in priors:
            together = effects.is_negligible([term.param for term in prior.terms])
            scale_free |= {term for term in prior.terms if together or effects.is_negligible([term.param])}
        return scale_free, scaling.is_linear(self._objective, reading.first_batch, distances)

    def _count(
        self, reading: Reading, curvature: Curvature, ridge: Tensor, proper: Tensor, sets: Sequence[Sequence[Term]]
    ) -> spectrum.Spectrum:
        """Return the gamma of each set of terms, and then of all other parameters."""
        ends = accumulate(sum(term.param.numel() for term in terms) for terms in sets)
        slices, products = [slice(*pair) for pair in pairwise([0, *ends, None])], int(self._budget.products)
        if len(ridge) <= min(max(FEWEST_EXACT, products, EXACT_PER_PRIOR * len(sets)), MOST_EXACT):
            return spectrum.exact(curvature, ridge, slices)
        return spectrum.estimate(curvature, proper, slices, products, 1 if reading.is_complete else reading.share)

    def _ridge(self, param: Tensor) -> Tensor:
        """Return the curvature of the priors on ``param``."""
        ridge = torch.zeros_like(widened(param.detach()))
        if (term := self._terms.of.get(param)) and not term.computed:
            ridge += sum(part.curvature() for part in term.placed())
            if term.sparse:
                ridge.masked_fill_(term.distance() == 0, HELD)
        return ridge

    def _jitter(self, curvature: Curvature, ridge: Tensor) -> float:
        """Return how much of the loss is due to where the optimizer has just jumped, and is not noise in the data."""
        gradient, ridge, sizes = curvature.gradient(), ridge.clone(), [param.numel() for param in curvature.params]
        for param, piece, stiffness in zip(curvature.params, gradient.split(sizes), ridge.split(sizes), strict=True):
            if (term := self._terms.of.get(param)) is None:
                continue
            if not term.computed and all(isinstance(part, Quadratic) for part in term.parts):
                piece += self._terms.multiplier * _pull(term).flatten().to(piece)
            else:
                stiffness.fill_(HELD)  # A prior of unknown curvature balances the data's gradient here.
        return spectrum.newton_gain(curvature, ridge, gradient, JITTER_PRODUCTS)

    def _fit(self, prior: Tuned, gamma: float, is_scale_free: bool) -> PriorFit:
        """Describe one prior, given the gamma of its weights.

        Stacked Gaussians act as one, centred between their ``loc``. Each takes its share of gamma, and counts as
        nearer than that centre if the weights lie on its side. A prior that stands alone is its own centre.
        """
        own = joint = apart = share = 0.0
        for term in prior.terms:
            curvature = sum(part.curvature() for part in term.placed())
            from_loc = distance(term.param.detach(), term.placed()[prior.index].loc)
            from_centre = from_loc if len(term.parts) == 1 else _pull(term) / curvature
            own, joint = own + _square(from_loc), joint + _square(from_centre)
            apart += _square(from_loc - from_centre)
            share += float((prior.strength / curvature * torch.ones_like(from_loc)).sum())
        share /= max(sum(term.param.numel() for term in prior.terms), 1)
        square = own * joint / (joint + apart) if apart else own
        if ranks.count() > 1:  # Copies may differ in their last bits, and the strengths must not.
            square = self._objective.totals(square)[0] / ranks.count()
        return PriorFit(prior.strength, gamma * share, square, is_scale_free)


def _unfitted(curvature: Curvature) -> float:
    """Return the squared error of outputs that are all 0."""

    def own(graph: Graph) -> Tensor:
        weights = graph.weights * graph.hessian.diagonal
        return (weights * graph.target.reshape(weights.shape).where(weights > 0, 0) ** 2).sum() / 2

    return float(curvature.sum(own)) or math.inf


def _square(tensor: Tensor) -> float:
    return float(tensor.square().sum())


def _pull(term: Term) -> Tensor:
    """Return the gradient of the quadratic terms in the penalty."""
    first, *others = (part.curvature() * distance(term.param.detach(), part.loc) for part in term.placed())
    return sum(others, first)
