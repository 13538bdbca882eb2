"""Group priors in torch ops: reduce each slice, work out the factors on short vectors, and apply them per slice."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from torchprior.kernels import many, pieces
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
        self._flat_peaks = [peak.view(-1) for peak in self.peaks] if self.sparse else []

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

    def _reduce(self, each: Round, x: Many, into: Tensor, norm: bool) -> None:
        """Write the norm of each slice of ``x``, or else its sum."""
        for (row, *_), tensor, out in zip(each.parts, x.all, self._slices(each, into), strict=True):
            within = [axis for axis in range(tensor.ndim) if axis != self.items[row].dim]
            if not norm:
                torch.sum(tensor, within, True, dtype=self.wide, out=out)
            elif self.items[row].dim == 0 or not pieces.on_cpu(tensor):
                torch.linalg.vector_norm(tensor, 2, within, True, dtype=self.wide, out=out)
            else:  # On a CPU, torch's norm down the columns takes ten times as long as this.
                torch.sum(tensor.to(self.wide).square(), within, True, out=out).sqrt_()

    def _norms(self, weights: Sequence[Tensor], rounds: list[Round]) -> Tensor:
        norms = torch.zeros_like(self._l1)
        for each in rounds:
            self._reduce(each, each.take(weights), norms, True)
        return norms

    def _slopes(self, weights: Sequence[Tensor], scale: Tensor) -> Iterator[Many]:
        factors = scale * rules.group_slope(self._norms(weights, self.whole_rounds), self._l1)
        factors = factors if self.dtype == torch.float16 else factors.to(self.dtype)  # float16 lacks the range.
        for each in self.whole_rounds:
            yield each.take(weights) * Many(self._slices(each, factors))

    def _run(self, op: Op, call: Call, rounds: list[Round]) -> float | Tensor:
        l1 = call.multiplier * self._l1
        if op == Op.VALUE:
            return self._norms(call.weights, rounds).dot(l1)
        (self._steer if op == Op.STEER else self._settle)(call, rounds, l1)
        return 0.0

    def _steer(self, call: Call, rounds: list[Round], l1: Tensor) -> None:
        (kept, taken), pulled = self.shares(call), torch.zeros_like(l1)
        for each in rounds:
            grad = widened(each.take(call.grads))
            self._reduce(
                each, rules.average(each.take(self.pulls), grad, each.spread(kept), each.spread(taken)), pulled, True
            )
        old, norms = torch.cat(self._flat_peaks), self._norms(call.weights, rounds)
        *factors, new = rules.group_factors(norms, pulled, old, l1, self._roots, self._movable)
        torch._foreach_copy_(
            self._flat_peaks, (new if call.skip is None else old.where(call.skip, new)).split(self._counts)
        )
        for each in rounds:
            w, given, pull = each.take(call.weights), each.take(call.grads), each.take(self.pulls)
            out, back, code = (Many(self._slices(each, factor)) for factor in factors)
            movable = Many(self._slices(each, self._movable)) if isinstance(self._movable, Tensor) else 1.0
            grad, side = rules.group_steer(widened(given), w, pull, out, back, code, call.scale, movable)
            each.put(self.sides, side)
            each.put_gradients(call, grad, given)

    def _settle(self, call: Call, rounds: list[Round], l1: Tensor) -> None:
        along = torch.zeros_like(l1)
        for each in rounds:
            sides = Many(side.to(self.wide) for side in each.take(self.sides).all)
            self._reduce(each, many.rescale(sides, each.take(call.weights)), along, False)
        keep = ~rules.group_crossed(along, (l1 == 0) * self._movable)
        keep = (keep if call.skip is None else keep | call.skip).to(self.dtype)
        for each in rounds:
            many.rescale(each.take(call.weights), Many(self._slices(each, keep)))
