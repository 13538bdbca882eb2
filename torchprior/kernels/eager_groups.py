"""Group priors in torch ops: reduce each slice, work out the factors on short vectors, and apply them per slice."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from torchprior.kernels import many
from torchprior.kernels.batch import Call, Op, Operands
from torchprior.kernels.eager import EagerBatch, Round, rules
from torchprior.kernels.many import Many, widened


class EagerGroups(EagerBatch):
    """Its vectors have one entry for each slice of each tensor."""

    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        super().__init__(weights, items)
        pairs = list(zip(weights, items, strict=True))
        self._shapes = [[size if axis == item.dim else 1 for axis, size in enumerate(w.shape)] for w, item in pairs]
        self._counts = [math.prod(shape) for shape in self._shapes]
        self._starts = [0, *accumulate(self._counts)]
        self._l1 = self._vector([item.l1 for item in items])
        self._roots = self._vector(
            [math.sqrt(w.numel() / max(n, 1)) for w, n in zip(weights, self._counts, strict=True)]
        )
        self._movable: Any = 1.0 if items[0].held is None else 1 - self._vector([item.held for item in items])

    def _prepared(self, weights: Sequence[Tensor]) -> list:
        return []

    def _vector(self, values: Sequence[Any]) -> Tensor:
        options: dict[str, Any] = {"dtype": self.wide, "device": self.device}
        pairs = zip(values, self._counts, strict=True)
        return torch.cat(
            [v.flatten().to(**options) if isinstance(v, Tensor) else torch.full([n], v, **options) for v, n in pairs]
        )

    def _slices(self, each: Round, vector: Tensor) -> Iterator[Tensor]:
        """Yield the views of ``vector`` that broadcast to the round's pieces."""
        for row, dim, start, length in each.parts:
            shape = (
                self._shapes[row]
                if length is None
                else [length if axis == dim else 1 for axis in range(len(self._shapes[row]))]
            )
            yield vector.as_strided(shape, [1] * len(shape), self._starts[row] + start)

    def _reduce(self, each: Round, x: Many, into: Tensor) -> None:
        for (row, *_), tensor, out in zip(each.parts, x.all, self._slices(each, into), strict=True):
            torch.sum(tensor, [axis for axis in range(tensor.ndim) if axis != self.items[row].dim], True, out=out)

    def _run(self, op: Op, call: Call, rounds: list[Round]) -> float | Tensor:
        own, pulled, l1 = torch.zeros_like(self._l1), torch.zeros_like(self._l1), call.multiplier * self._l1
        if op == Op.STEER:
            kept, taken = self.shares(call)
        for each in rounds:
            w = widened(each.take(call.weights))
            self._reduce(each, w * (each.take(self.sides) if op == Op.SETTLE else w), own)
            if op == Op.STEER:
                grad = widened(each.take(call.grads))
                pull = rules.average(each.take(self.pulls), grad, each.spread(kept), each.spread(taken))
                self._reduce(each, pull * pull, pulled)
        if op == Op.VALUE:
            return own.sqrt().dot(l1)
        factors = self._factors(op, call, own, pulled, l1)
        for each in rounds:
            w, (out, *rest) = each.take(call.weights), (Many(self._slices(each, factor)) for factor in factors)
            if op == Op.SLOPE:
                each.put(call.grads, w * out)
            elif op == Op.SETTLE:
                many.rescale(w, out)
            else:
                given, (back, code, *movable) = each.take(call.grads), rest
                steered = widened(given), widened(w), each.take(self.pulls), out, back, code, call.scale
                grad, side = rules.group_steer(*steered, movable[0] if movable else 1.0)
                each.put(self.sides, side)
                each.put_gradients(call, grad, given)
        return 0.0

    def _factors(self, op: Op, call: Call, own: Tensor, pulled: Tensor, l1: Tensor) -> list[Tensor]:
        if op == Op.SLOPE:
            return [call.scale * rules.group_slope(own.sqrt(), l1)]
        if op == Op.SETTLE:
            crossed = rules.group_crossed(own, (l1 == 0) * self._movable)
            return [(~crossed if call.skip is None else ~crossed | call.skip).to(self.dtype)]
        old = self._vector(self.peaks)
        *factors, new = rules.group_factors(own.sqrt(), pulled.sqrt(), old, l1, self._roots, self._movable)
        new = new if call.skip is None else old.where(call.skip, new)
        torch._foreach_copy_([peak.view(-1) for peak in self.peaks], new.split(self._counts))
        return [*factors, self._movable] if isinstance(self._movable, Tensor) else factors
