"""Keeps an input from seeming useful for its mean, which a network can use as one more bias."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchprior.curvature.inspection import signs_like
from torchprior.curvature.objective import Objective
from torchprior.curvature.products import Jacobian
from torchprior.tuning.reading import Read, slices

CONSTANT = 1e-6  # An input that varies by less than this share of its square only repeats the bias.
ROUNDING = 0.02  # by which two sums of the same terms may differ in bfloat16


class Bias(NamedTuple):
    param: Tensor
    dim: int  # of the weight, along which there is a bias for each slice


Means = Mapping[Tensor, tuple[Bias, Tensor]]  # for each weight with a bias: that, and the means of its inputs


class Centring:
    """Takes out of a weight's gradient what a bias could make up for, as centring its inputs would.

    A list of gradients has the weights' and then, for each that is centred, its *offset*: the gradient that it would
    have if all its inputs were 1. That is its layer's bias's, if it has one. Each has a leading dimension.
    """

    def __init__(self, objective: Objective, weights: list[Tensor]) -> None:
        self._objective, self._weights = objective, weights
        self._biases: dict[Tensor, Bias] = {}
        self._without_bias: dict[Tensor, int] = {}  # the other weights that are centred, with their columns' dimension
        self._sums: dict[Tensor, Tensor] = {}  # over draws and units, of weight * offset, offset**2 and weight**2
        self._has_looked = False

    def _find_biases(self, output: Tensor, reads: Mapping[Tensor, Read]) -> None:
        objective, sparse = self._objective, set(self._weights)
        free = dict.fromkeys(param for param in objective.params if param not in sparse)
        # A loss that compares rows, as Cox's does, is blind to a bias, whose gradient is then only rounding. And if
        # the model has no other parameters, a mean is of real use.
        if 0 in objective.likelihood.mixed or not free:
            return
        named = _biases_by_name(objective.model)
        for weight in self._weights:
            read = reads.get(weight)
            if named.get(weight) in free and not (read and read.dim == 0):
                self._biases[weight] = Bias(named[weight], 0)
            elif read and read.call.result is not None:
                if found := _bias_by_its_gradient(output, read, list(free)):
                    self._biases[weight] = found
                else:
                    self._without_bias[weight] = read.dim

    def gradients_of(self, output: Tensor, reads: Mapping[Tensor, Read]) -> Callable[[Tensor], list[Tensor]]:
        """Return a function from some cotangents of ``output`` to such a list."""
        if not self._has_looked:
            self._find_biases(output, reads)
            self._has_looked = True
        # In a pass that skips the layer, a stand-in that the output does not depend on gives zeros.
        layers = [reads[weight].on_ones() if weight in reads else _unused(weight) for weight in self._without_bias]
        params = [*self._weights, *(bias.param for bias in self._biases.values())]
        jacobian = Jacobian(output, [*params, *(result for result, _ in layers)])

        def gradients(cotangents: Tensor) -> list[Tensor]:
            found = jacobian.each_transposed(cotangents)
            pairs = zip(layers, found[len(params) :], strict=True)
            return found[: len(params)] + [layer.each_transposed(at_result)[0] for (_, layer), at_result in pairs]

        return gradients

    def _pairs(self, gradients: Sequence[Tensor]) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """Return each centred weight's gradient and offset."""
        own = dict(zip(self._weights, gradients, strict=False))
        offsets = dict(zip([*self._biases, *self._without_bias], gradients[len(own) :], strict=True))
        for weight, bias in self._biases.items():
            offsets[weight] = offsets[weight].view(*offsets[weight].shape, *[1] * (weight.ndim - 1))
            offsets[weight] = offsets[weight].movedim(1, 1 + bias.dim)
        return {weight: (own[weight], offset) for weight, offset in offsets.items()}

    def learn(self, draws: list[Tensor]) -> list[Tensor]:
        for weight, (own, offset) in self._pairs(draws).items():
            if weight in self._biases:
                over = [0, 1 + self._biases[weight].dim]
            else:
                over = [dim for dim in range(own.ndim) if dim != 1 + self._without_bias[weight]]
            products = own * offset, offset.square(), own.square()
            sums = torch.broadcast_tensors(*(each.sum(over, keepdim=True) for each in products))
            self._sums[weight] = self._sums.get(weight, 0) + torch.stack(sums)
        return draws

    def means(self) -> Means:
        sums = {weight: self._objective.total(self._sums[weight][:2, 0]) for weight in self._biases}
        return {weight: (self._biases[weight], torch.div(*each).nan_to_num(0, 0, 0)) for weight, each in sums.items()}

    def centred(self, gradients: list[Tensor], *, over_ranks: bool = False) -> list[Tensor]:
        found = dict(zip(self._weights, gradients, strict=False))
        for weight, (own, offset) in self._pairs(gradients).items():
            sums = self._objective.total(self._sums[weight]) if over_ranks else self._sums[weight]
            product, offset_square, square = sums
            means = (product / offset_square).nan_to_num(0, 0, 0)
            varies = square - means * product > CONSTANT * square
            # In a layer without a bias, a constant input may be there to stand for one.
            found[weight] = (own - means * offset).where(varies, 0 if weight in self._biases else own)
        return list(found.values())


def _biases_by_name(model: nn.Module) -> dict[Tensor, Tensor]:
    """Return those that are named after their weights, as in torch's own layers. Only this finds a recurrent one's."""
    found: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, weight in module._parameters.items():
            bias = module._parameters.get(name.replace("weight", "bias"))
            if weight is not None and bias is not None and weight.ndim > 1 and bias.shape == weight.shape[:1]:
                found[weight] = bias
    return found


def _bias_by_its_gradient(output: Tensor, read: Read, params: Sequence[Tensor]) -> Bias | None:
    """Return the parameter that moves the output as a matrix's weights on an input of 1 would, if there is one."""
    weight, dim = read.call.weight, 1 - read.dim
    if weight.ndim != 2:
        return None
    (result, layer), fitting = read.on_ones(), [param for param in params if param.shape == (weight.shape[dim],)]
    at_result, *gradients = Jacobian(output, [result, *fitting]).each_transposed(signs_like(output, seed=0)[None])
    offsets = slices(layer.each_transposed(at_result)[0][0], read.dim)
    misses = ((offsets - gradient).norm() / offsets.norm() for gradient in gradients)
    return next((Bias(param, dim) for param, miss in zip(fitting, misses, strict=True) if miss < ROUNDING), None)


def _unused(weight: Tensor) -> tuple[Tensor, Jacobian]:
    return torch.zeros_like(weight, requires_grad=True), Jacobian(weight.clone(), [weight])
