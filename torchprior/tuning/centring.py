"""Keeps an input from seeming useful for its mean, which a network can use as one more bias."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchprior.curvature.objective import Objective

CONSTANT = 1e-6  # An input that varies by less than this share of its square only repeats the bias.


class Centring:
    """Takes out of a layer's gradient what its bias could make up for, as centring its inputs would.

    ``params`` are the weights and then those biases. Gradients have a leading dimension.
    """

    def __init__(self, objective: Objective, weights: list[Tensor]) -> None:
        places = {param: place for place, param in enumerate(weights)}
        self._weights, self.params = len(weights), list(weights)
        self._biases: dict[int, int] = {}  # by the places of their weights
        # A loss that compares rows, as Cox's does, is blind to a bias, whose gradient is then only rounding.
        for module in () if 0 in objective.likelihood.mixed else objective.model.modules():
            weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
            if weight is None or bias is None or weight not in places or bias in places:
                continue
            if bias.requires_grad and weight.ndim > 1 and bias.shape == weight.shape[:1]:
                self._biases[places[weight]] = len(self.params)
                self.params.append(bias)
        self._sums: dict[int, Tensor] = {}  # over draws and units, of weight * bias, bias**2 and weight**2

    def _bias(self, gradients: Sequence[Tensor], place: int) -> Tensor:
        return gradients[self._biases[place]].view(*gradients[place].shape[:2], *[1] * (gradients[place].ndim - 2))

    def learn(self, draws: list[Tensor]) -> list[Tensor]:
        for place in self._biases:
            weight, bias = draws[place], self._bias(draws, place)
            products = weight * bias, bias.square(), weight.square()
            sums = torch.broadcast_tensors(*(each.sum((0, 1)) for each in products))
            self._sums[place] = self._sums.get(place, 0) + torch.stack(sums)
        return draws

    def centred(self, gradients: list[Tensor], over_ranks: Objective | None = None) -> list[Tensor]:
        found = gradients[: self._weights]
        for place, sums in self._sums.items():
            product, bias_square, square = over_ranks.total(sums) if over_ranks else sums
            means = (product / bias_square).nan_to_num(0, 0, 0)
            varies = square - means * product > CONSTANT * square
            found[place] = (found[place] - means * self._bias(gradients, place)) * varies
        return found
