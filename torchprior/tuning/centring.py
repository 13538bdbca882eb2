"""Keeps an input from seeming useful for its mean, which a network can use as one more bias."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from torchprior.curvature.objective import Objective
from torchprior.curvature.products import Jacobian
from torchprior.tuning.reading import Read

CONSTANT = 1e-6  # An input that varies by less than this share of its square only repeats the bias.
Means = Mapping[Tensor, tuple[Tensor, Tensor]]  # for each weight with a bias: that, and the means of its inputs


class Centring:
    """Takes out of a weight's gradient what a bias could make up for, as centring its inputs would.

    A list of gradients has the weights' and then, for each that is centred, its *offset*: the gradient that it would
    have if all its inputs were 1. That is its layer's bias's, if it has one. Each has a leading dimension.
    """

    def __init__(self, objective: Objective, weights: list[Tensor]) -> None:
        self._weights, known = weights, set(weights)
        self._biases: dict[Tensor, Tensor] = {}
        self._dims: dict[Tensor, int] | None = None  # of the columns of the other weights, once a pass has shown them
        self._sums: dict[Tensor, Tensor] = {}  # over draws and units, of weight * offset, offset**2 and weight**2
        # A loss that compares rows, as Cox's does, is blind to a bias, whose gradient is then only rounding. And if
        # the model has no other parameters, a mean is of real use.
        if 0 in objective.likelihood.mixed or known.issuperset(objective.params):
            self._dims = {}
            return
        for module in objective.model.modules():
            for name, weight in module._parameters.items():
                bias = module._parameters.get(name.replace("weight", "bias"))
                if weight is None or bias is None or weight not in known or bias in known:
                    continue
                if bias.requires_grad and weight.ndim > 1 and bias.shape == weight.shape[:1]:
                    self._biases[weight] = bias

    def gradients_of(self, output: Tensor, reads: Mapping[Tensor, Read]) -> Callable[[Tensor], list[Tensor]]:
        """Return a function from some cotangents of ``output`` to such a list."""
        if self._dims is None:
            others = (weight for weight in self._weights if weight in reads and weight not in self._biases)
            self._dims = {weight: reads[weight].dim for weight in others if reads[weight].call.result is not None}
        # In a pass that skips the layer, a stand-in that the output does not depend on gives zeros.
        layers = [reads[weight].on_ones() if weight in reads else _unused(weight) for weight in self._dims]
        jacobian = Jacobian(output, [*self._weights, *self._biases.values(), *(result for result, _ in layers)])
        named = len(self._weights) + len(self._biases)

        def gradients(cotangents: Tensor) -> list[Tensor]:
            found = jacobian.each_transposed(cotangents)
            pairs = zip(layers, found[named:], strict=True)
            return found[:named] + [layer.each_transposed(at_result)[0] for (_, layer), at_result in pairs]

        return gradients

    def _pairs(self, gradients: Sequence[Tensor]) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """Return each centred weight's gradient and offset."""
        own = dict(zip(self._weights, gradients, strict=False))
        offsets = zip([*self._biases, *(self._dims or ())], gradients[len(own) :], strict=True)
        return {w: (own[w], each.view(*each.shape, *[1] * (own[w].ndim - each.ndim))) for w, each in offsets}

    def learn(self, draws: list[Tensor]) -> list[Tensor]:
        for weight, (own, offset) in self._pairs(draws).items():
            column = (self._dims or {}).get(weight)
            over = [0, 1] if column is None else [dim for dim in range(own.ndim) if dim != column + 1]
            products = own * offset, offset.square(), own.square()
            sums = torch.broadcast_tensors(*(each.sum(over, keepdim=True) for each in products))
            self._sums[weight] = self._sums.get(weight, 0) + torch.stack(sums)
        return draws

    def means(self, objective: Objective) -> Means:
        sums = {weight: objective.total(self._sums[weight][:2, 0]) for weight in self._biases}
        return {weight: (self._biases[weight], torch.div(*each).nan_to_num(0, 0, 0)) for weight, each in sums.items()}

    def centred(self, gradients: list[Tensor], over_ranks: Objective | None = None) -> list[Tensor]:
        found = dict(zip(self._weights, gradients, strict=False))
        for weight, (own, offset) in self._pairs(gradients).items():
            sums = over_ranks.total(self._sums[weight]) if over_ranks else self._sums[weight]
            product, offset_square, square = sums
            means = (product / offset_square).nan_to_num(0, 0, 0)
            varies = square - means * product > CONSTANT * square
            # In a layer without a bias, a constant input may be there to stand for one.
            found[weight] = (own - means * offset).where(varies, 0 if weight in self._biases else own)
        return list(found.values())


def _unused(weight: Tensor) -> tuple[Tensor, Jacobian]:
    return torch.zeros_like(weight, requires_grad=True), Jacobian(weight.clone(), [weight])
