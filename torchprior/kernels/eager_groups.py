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

    def _per_slice(self, each: Round, x: Many, into: Tensor, norm: bool) -> None:
        """Write the norm of each slice of ``x``, or else its sum."""
        for (row, *_), tensor, out in zip(each.parts, x.all, self._slices(each, into), strict=True):
            within = [axis for axis in range(tensor.ndim) if axis != self.items[row].dim]
            if not within:  # Each slice is one element, and an empty list would mean all dimensions.
                out.copy_(tensor.abs() if norm else tensor)
            elif not norm:
                torch.sum(tensor, within, True, dtype=self.wide, out=out)
            elif self.items[row].dim == 0 or not pieces.on_cpu(tensor):
                torch.linalg.vector_norm(tensor, 2, within, True, dtype=self.wide, out=out)
            else:  # On a CPU, torch's norm down the columns takes ten times as long as this.
                torch.sum(tensor.to(self.wide).square(), within, True, out=out).sqrt_()

    def _norms(self, weights: Sequence[Tensor], rounds: list[Round]) -> Tensor:
        norms = torch.zeros_like(self._l1)
        for each in rounds:
            self._per_slice(each, each.take(weights), norms, True)
        return norms

    def _slopes(self, weights: Sequence[Tensor], scale: Tensor, sums: Tensor | None) -> Iterator[Many]:
        norms = self._norms(weights, self.whole_rounds) if sums is None else sums[:, 0].sqrt()
        factors = scale * rules.group_slope(norms, self._l1)
        factors = factors if self.dtype == torch.float16 else factors.to(self.dtype)  # float16 lacks the range.
        for each in self.whole_rounds:
            yield each.take(weights) * Many(self._slices(each, factors))

    def _run(self, op: Op, call: Call, rounds: list[Round]) -> float | Tensor:
        own, pulled = self._measure(op, call, rounds)
        if op == Op.VALUE:
            return own.dot(call.multiplier * self._l1)
        self._act(op, call, rounds, own, pulled, self._roots)
        return 0.0

    @torch.no_grad()
    def reduce(self, op: Op, call: Call) -> Tensor:
        call, rows = self._begin(call)
        own, pulled = self._measure(op, call, self._rounds[rows])
        return torch.stack([own if op == Op.SETTLE else own.square(), pulled.square(), self._roots.square()], 1)

    @torch.no_grad()
    def apply(self, op: Op, call: Call, sums: Tensor) -> None:
        (call, rows), (own, pulled, roots) = self._begin(call), sums.sqrt().unbind(1)
        self._act(op, call, self._rounds[rows], sums[:, 0] if op == Op.SETTLE else own, pulled, roots)
        self._end(op, call, rows)

    def _measure(self, op: Op, call: Call, rounds: list[Round]) -> tuple[Tensor, Tensor]:
        """Return each slice's norm, or after a step its weights times their sides. Before one, also its pull's norm."""
        if op == Op.SETTLE:
            along = torch.zeros_like(self._l1)
            for each in rounds:
                sides = Many(side.to(self.wide) for side in each.take(self.sides).all)
                self._per_slice(each, many.rescale(sides, each.take(call.weights)), along, False)
            return along, along
        pulled = norms = self._norms(call.weights, rounds)
        if op == Op.STEER:
            (kept, taken), pulled = self.shares(call), torch.zeros_like(norms)
            for each in rounds:
                grad = widened(each.take(call.grads))
                pull = rules.average(each.take(self.pulls), grad, each.spread(kept), each.spread(taken))
                self._per_slice(each, pull, pulled, True)
        return norms, pulled

    def _act(self, op: Op, call: Call, rounds: list[Round], own: Tensor, pulled: Tensor, roots: Tensor) -> None:
        l1 = call.multiplier * self._l1
        if op == Op.SETTLE:
            keep = ~rules.group_crossed(own, (l1 == 0) * self._movable)
            keep = (keep if call.skip is None else keep | call.skip).to(self.dtype)
            for each in rounds:
                many.rescale(each.take(call.weights), Many(self._slices(each, keep)))
            return
        old = torch.cat(self._flat_peaks)
        *factors, new = rules.group_factors(own, pulled, old, l1, roots, self._movable)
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
