"""Group priors in torch ops: reduce each slice, work out the factors on short vectors, and apply them per slice."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from torchprior.kernels import many
from torchprior.kernels.batch import SETTLE, STEER, VALUE, Call, Op, Operands
from torchprior.kernels.eager import EagerBatch, Round, rules
from torchprior.kernels.many import Many, widened
from torchprior.kernels.pieces import Slabs


class GroupRound(Round):
    """Its vectors have one entry for each slice of each piece. ``index`` says where those are in the batch's."""

    def __init__(self, batch: "EagerGroups", parts: Slabs) -> None:
        super().__init__(batch, parts)
        spans = [(row, start, batch.counts[row] if length is None else length) for row, _, start, length in parts.slabs]
        self.counts = [count for _, _, count in spans]
        self.index = _index([(batch.starts[row] + at, n) for row, at, n in spans], batch.device)
        self.l1, self.roots = batch.l1[self.index], batch.roots[self.index]
        self.movable: Any = 1.0 if batch.movable is None else batch.movable[self.index].clone()
        self.peaks = [batch.peaks[row].view(-1)[at : at + n] for row, at, n in spans] if batch.sparse else []
        self._within, self._layouts = [], []  # the other dimensions of each piece, and how its slices lie in a vector
        for (row, _, count), offset in zip(spans, accumulate([0, *self.counts]), strict=False):
            axes, dim = range(batch.ndims[row]), batch.items[row].dim
            self._within.append([axis for axis in axes if axis != dim])
            self._layouts.append(([count if axis == dim else 1 for axis in axes], [1] * len(axes), offset))

    def slices(self, vector: Tensor) -> Many:
        """Return the views of a vector, in memory of its own, that broadcast to the pieces."""
        return Many([vector.as_strided(*layout) for layout in self._layouts])

    def per_slice(self, x: Many, norm: bool) -> Tensor:
        """Return the norm of each slice of ``x``, or else its sum."""
        found, wide = [], self.l1.dtype
        for tensor, within in zip(x.all, self._within, strict=True):
            if not within:  # Each slice is one element, and an empty list would mean all dimensions.
                found.append(tensor.to(wide).abs() if norm else tensor)
            elif not norm:
                found.append(tensor.sum(within))
            elif within[0] == 1 or not many.on_cpu(tensor):
                found.append(torch.linalg.vector_norm(tensor, 2, within, dtype=wide))
            else:  # On a CPU, torch's norm down the columns takes ten times as long as this.
                found.append(tensor.to(wide).square().sum(within).sqrt_())
        return torch.cat(found) if len(found) > 1 else found[0]


class EagerGroups(EagerBatch):
    """Its vectors have one entry for each slice of each tensor."""

    round_type = GroupRound

    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        super().__init__(weights, items)
        self.ndims = [w.ndim for w in weights]
        self.counts = [w.shape[item.dim or 0] for w, item in zip(weights, items, strict=True)]
        self.starts = [0, *accumulate(self.counts)]
        self.l1 = self._vector([item.l1 for item in items])
        self.roots = self._vector([math.sqrt(w.numel() / max(n, 1)) for w, n in zip(weights, self.counts, strict=True)])
        self.movable = None if items[0].held is None else 1 - self._vector([item.held for item in items])

    def _prepared(self, weights: Sequence[Tensor]) -> list:
        return []

    def _vector(self, values: Sequence[Any]) -> Tensor:
        options: dict[str, Any] = {"dtype": self.wide, "device": self.device}
        pairs = zip(values, self.counts, strict=True)
        return torch.cat(
            [v.flatten().to(**options) if isinstance(v, Tensor) else torch.full([n], v, **options) for v, n in pairs]
        )

    def _slopes(self, each: GroupRound, weights: Sequence[Tensor], scale: float | Tensor, sums: Tensor | None) -> Many:
        w = each.of(weights).read()
        norms = each.per_slice(w, True) if sums is None else sums[each.index, 0].sqrt()
        factors = scale * rules.group_slope(norms, each.l1)
        factors = factors if self.dtype == torch.float16 else factors.to(self.dtype)  # float16 lacks the range.
        return w * each.slices(factors)

    def _run(self, op: Op, call: Call, rounds: list[GroupRound]) -> float | Tensor:
        if op == VALUE:
            values = [each.per_slice(each.of(call.weights).read(), True).dot(each.l1) for each in rounds]
            return many.total(values, call.multiplier)
        shares = self.shares(call) if op == STEER else None
        for each in reversed(rounds) if op == SETTLE else rounds:
            w, grad = _operands(op, call, each)
            w = widened(w) if op == STEER else w  # Both passes read them, and each would convert them anew.
            self._act(op, call, each, w, grad, *_measure(op, each, w, grad, shares), each.roots)
        return 0.0

    @torch.no_grad()
    def reduce(self, op: Op, call: Call) -> Tensor:
        call, rows = self._begin(call)
        shares, (own, pulled) = self.shares(call) if op == STEER else None, self.l1.new_zeros(2, len(self.l1))
        for each in self._rounds[rows]:
            own[each.index], pulled[each.index] = _measure(op, each, *_operands(op, call, each), shares)
        return torch.stack([own if op == SETTLE else own.square(), pulled.square(), self.roots.square()], 1)

    @torch.no_grad()
    def apply(self, op: Op, call: Call, sums: Tensor) -> None:
        (call, rows), vectors = self._begin(call), (sums if op == SETTLE else sums.sqrt()).T.contiguous()
        for each in self._rounds[rows]:
            self._act(op, call, each, *_operands(op, call, each), *vectors[:, each.index].unbind())
        self._end(op, call, rows)

    def _act(
        self, op: Op, call: Call, each: GroupRound, w: Many, grad: Any, own: Tensor, pulled: Tensor, roots: Tensor
    ) -> None:
        l1 = each.l1 if call.multiplier == 1 else call.multiplier * each.l1
        if op == SETTLE:
            keep = ~rules.group_crossed(own, (l1 == 0) * each.movable)
            many.rescale(w, each.slices((keep if call.skip is None else keep | call.skip).to(self.dtype)))
            return
        old = torch.cat(each.peaks)
        out, back, code, new = rules.group_factors(own, pulled, old, l1, roots, each.movable)
        torch._foreach_copy_(each.peaks, (new if call.skip is None else old.where(call.skip, new)).split(each.counts))
        movable = each.slices(each.movable) if isinstance(each.movable, Tensor) else 1.0
        factors = map(each.slices, (out, back, code))
        steered, side = rules.group_steer(grad, w, each.pull, *factors, call.scale, movable)
        each.side.write(side)
        if self.dtype != self.wide:
            each.of(call.grads).write(self.rounded(steered, call))


def _index(spans: Sequence[tuple[int, int]], device: torch.device) -> slice | Tensor:
    """Return what picks these rising starts and lengths from a vector. Only a tensor with no gradient leaves a gap."""
    first, stop = spans[0][0], sum(spans[-1])
    if stop - first == sum(length for _, length in spans):
        return slice(first, stop)
    return torch.cat([torch.arange(start, start + length, device=device) for start, length in spans])


def _operands(op: Op, call: Call, each: GroupRound) -> tuple[Many, Many | None]:
    """Return the round's weights, and before a step its widened gradients."""
    return each.of(call.weights).read(), widened(each.of(call.grads).read()) if op == STEER else None


def _measure(op: Op, each: GroupRound, w: Many, grad: Many | None, shares: Any) -> tuple[Tensor, Tensor]:
    """Return each slice's norm, or after a step its weights times their sides. Before one, also its pull's norm."""
    if op == SETTLE:
        along = each.per_slice(many.rescale(Many([side.type_as(each.l1) for side in each.side.read().all]), w), False)
        return along, along
    norms = each.per_slice(w, True)
    if op == VALUE:
        return norms, norms
    return norms, each.per_slice(rules.average(each.pull, grad, *map(each.spread, shares)), True)
