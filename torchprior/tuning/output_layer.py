"""Brings an untrained network's output layer to the units of the targets. A trained one is left alone.

An optimizer moves a weight by little in each step. So a network would build a large mean out of its hidden units, or
cancel a first output that is too wide among them. Either way it comes to lean on useless inputs.
"""

import math
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from torchprior.curvature import ranks, scaling
from torchprior.curvature.batches import join
from torchprior.curvature.objective import Objective
from torchprior.kernels.batch import widened
from torchprior.tuning import removal
from torchprior.tuning.candidates import Candidates

SAMPLE, PIECE = 1024, 32  # rows. The pieces are evenly spaced, in case the data are sorted.
FURTHEST, BISECTIONS = 30.0, 24  # The best constant is sought up to sinh(30), or 5e12, and found to five digits.
USUAL, TOO_WIDE = 0.3, 0.6  # of the targets' spread. Torch's first weights give standardised targets 0.15 to 0.5.
TOLERANCE = 0.05  # in telling what a parameter does to the outputs, which allows for bfloat16


@torch.no_grad()
def correct(objective: Objective, candidates: Candidates) -> None:
    """Scale the last weight down if the outputs are too wide, and move the last bias if they are far off."""
    if objective.likelihood.is_classifier or objective.likelihood.mixed:
        return  # Logits have no units.
    sparse = {term.param for term in candidates.terms}
    params = [param for param in reversed(objective.params) if param not in sparse]
    sample = _Sample(objective)
    with removal.at_zero(candidates, ~candidates.exempt, {}):  # as they will be once the random first weights have gone
        flat = sample.outputs()
    with scaling.batch_statistics(objective):
        now = sample.outputs()
        best = flat + sample.best_shift(flat)
        swings = sample.centred(now - flat)
        least, along, against = (sample.loss(best + sign * swings) for sign in (0, 1, -1))
        # An error of one standard deviation adds this much: the targets' own, or else that of the noise.
        deviation = least if objective.likelihood.has_noise else 0.5
        if not deviation > 0:
            return
        width = math.sqrt(max((along + against) / 2 - least, 0) / deviation)
        if along > least and width > TOO_WIDE and (weight := _last_weight(sample, params, now)) is not None:
            weight.mul_(USUAL / width)
    with removal.at_zero(candidates, ~candidates.exempt, {}):
        flat = sample.outputs()
    if min(sample.loss(flat), sample.loss(now)) > least + deviation and (found := _last_bias(sample, params)):
        bias, slope = found
        shift = sample.mean(best - flat) / slope
        bias.add_(shift if bias.shape == shift.shape else shift.mean())


class _Sample:
    """Some of the data. Their outputs are one tensor, with a row for each position and the last dimension kept."""

    def __init__(self, objective: Objective) -> None:
        stride = max(int(objective.rows) // SAMPLE, 1)
        pieces = islice(objective.batches(PIECE), 0, None, stride)
        self.objective, self._batches, self._shapes, self._targets = objective, [], [], []
        for batch in join(pieces, objective.chunk):
            output, target = objective.forward(batch)
            if len(output) > 1 or objective.batch_size == 1:  # A last row on its own has no batch statistics.
                self._batches.append(batch)
                self._shapes.append(output.shape)
                self._targets.append(target)
        lasts = [shape[1:][-1:].numel() for shape in self._shapes]
        usual = round(objective.totals(lasts[0])[0] / ranks.count())
        self._columns = 1 if objective.totals(set(lasts) != {usual})[0] else usual  # Sequences may differ in length.

    def outputs(self) -> Tensor:
        outputs = (self.objective.forward(batch)[0] for batch in self._batches)
        return torch.cat([widened(each).reshape(-1, self._columns) for each in outputs])

    def _loss(self, outputs: Tensor) -> Tensor:
        pieces = outputs.flatten().split([shape.numel() for shape in self._shapes])
        triples = zip(pieces, self._shapes, self._targets, strict=True)
        losses = [len(piece) * self.objective.likelihood.loss(piece.view(shape), y) for piece, shape, y in triples]
        return torch.stack(losses).nansum() / outputs.numel()  # A piece whose targets are all masked has none.

    def loss(self, outputs: Tensor) -> float:
        return float(self.objective.mean(self._loss(outputs)))

    def mean(self, outputs: Tensor) -> Tensor:
        return self.objective.mean(outputs.mean(0))

    def centred(self, outputs: Tensor) -> Tensor:
        return outputs - self.mean(outputs)

    @torch.enable_grad()
    def best_shift(self, outputs: Tensor) -> Tensor:
        """Return the constant for each column that lowers the loss most."""
        place = outputs.new_zeros(self._columns)
        for step in range(1, BISECTIONS + 1):
            shift = place.sinh().requires_grad_()
            slope = self.objective.total(torch.autograd.grad(self._loss(outputs + shift), shift)[0])
            place = place - FURTHEST / 2**step * slope.sign()
        return place.sinh()

    def is_close(self, found: Tensor, expected: Tensor) -> bool:
        error, size = self.objective.totals(float((found - expected).square().sum()), float(expected.square().sum()))
        return error < TOLERANCE**2 * size


def _last_weight(sample: _Sample, params: Iterable[Tensor], now: Tensor) -> Tensor | None:
    """Return a parameter to which the outputs' spread is proportional."""
    for param in params:
        with scaling.moved({param: param}, 1):
            if sample.is_close(sample.centred(sample.outputs()), 2 * sample.centred(now)):
                return param
    return None


def _last_bias(sample: _Sample, params: Iterable[Tensor]) -> tuple[Tensor, float] | None:
    """Return a parameter that is added to the outputs, and the factor by which it is."""
    now = sample.outputs()
    step = 1 + float(sample.mean(now.abs()).max())  # A smaller one could be lost to rounding.
    for param in params:
        if param.ndim <= 1 and param.numel() in (1, now.shape[1]):
            steps = step * torch.linspace(1, 2, param.numel(), device=now.device)
            with scaling.moved({param: steps.view_as(param).to(param.device)}, 1):
                slopes = (sample.outputs() - now) / steps
            if sample.is_close(slopes, (slope := sample.mean(slopes).mean()).expand_as(slopes)):
                return param, float(slope)
    return None
