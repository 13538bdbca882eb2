"""The rules in torch ops, for every device and dtype, and as the reference for the other back ends.

Tensors are cut and joined into flat buckets of bounded size. So the number of ops follows the number of
weights and not of tensors, and no temporary is as large as a large model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from torchprior.kernels import rules
from torchprior.kernels.batch import SPACING, Batch, Call, Op, Operands, narrowed

BUCKET = {"cpu": 1 << 16, "other": 1 << 22}  # elements


class Piece(NamedTuple):
    """Part of a tensor, with any groups along its first dimension."""

    row: int
    cut: Callable[[Tensor], Tensor]  # takes the same part of a tensor that is shaped like the weights
    views: dict[str, Tensor]


class EagerBatch(Batch):
    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        super().__init__(weights, items)
        self._numbers: dict[tuple[float, torch.dtype], Tensor] = {}
        self._lengths: dict[tuple[int, ...], Tensor] = {}
        # A value that all tensors share stays 0-dim, and is not gathered.
        self._shared = {
            name: self._number(values[0], name).to(self.wide)
            for name in ("loc", "l1", "l2", "held")
            for values in [[getattr(item, name) for item in items]]
            if not any(isinstance(value, Tensor) for value in values) and len(set(values)) == 1
        }
        self._plain = all(
            isinstance(item.loc, float) and item.loc == 0 and isinstance(item.l2, float) for item in items
        )
        limit = BUCKET.get(self.device.type, BUCKET["other"])
        self._buckets: list[list[Piece]] = []
        filled = limit
        for row, item in enumerate(items):
            for piece in self._pieces(row, weights[row], item, limit):
                if filled >= limit:
                    self._buckets.append([])
                    filled = 0
                self._buckets[-1].append(piece)
                filled += piece.cut(weights[row]).numel()

    def _number(self, value: float | None, name: str) -> Tensor:
        key = (value or 0.0, self.dtype if name == "loc" else self.wide)
        if key not in self._numbers:
            self._numbers[key] = torch.full((), key[0], dtype=key[1], device=self.device)
        return self._numbers[key]

    def _pieces(self, row: int, w: Tensor, item: Operands, limit: int) -> Iterator[Piece]:
        if w.numel() == 0:
            return
        whole = {} if item.held is None else {"held": item.held}
        for name in {"loc", "l1", "l2"} - self._shared.keys():
            value = getattr(item, name)
            whole[name] = (value if isinstance(value, Tensor) else self._number(value, name)).expand_as(w)
        if memory := item.memory:
            whole |= {"pull": memory.pull, "side": memory.side}
            if memory.peak is not None:
                whole["peak"] = memory.peak
        dim = item.dim or 0
        length = w.shape[dim] if w.ndim else 1
        step = max(1, limit * length // w.numel())
        for start in range(0, length, step):

            def cut(tensor: Tensor, start: int = start) -> Tensor:
                if dim == 0 and step >= length:
                    return tensor
                return tensor.movedim(dim, 0)[start : start + step]

            views = {name: cut(tensor) for name, tensor in whole.items()}
            if self.grouped and "l1" in views:
                views["l1"] = views["l1"].as_strided(views["l1"].shape[:1], views["l1"].stride()[:1])
            yield Piece(row, cut, views)

    @torch.no_grad()
    def run(self, op: Op, call: Call) -> float | Tensor:
        exact = call.dither is None or self.dtype not in SPACING
        if op == Op.DECAY and self._plain and exact and isinstance(call.scale, float):
            self._add_weights(call, call.scale * call.multiplier)
            return 0.0
        scale = torch.as_tensor(call.scale, dtype=self.wide)
        scale = scale.to(self.device) if isinstance(call.scale, Tensor) else scale
        skip = None if call.skip is None else call.skip.to(self.device) != 0
        total = torch.zeros((), dtype=self.wide, device=self.device)
        for pieces in self._buckets:
            if op != Op.VALUE:
                pieces = [piece for piece in pieces if call.grads[piece.row] is not None]
            if pieces:
                bucket = _Bucket(self, pieces, call, skip)
                total += (bucket.groups if self.grouped else bucket.elements)(op, scale)
        if op == Op.SETTLE:
            pairs = zip(self.items, call.grads, strict=True)
            ages = [item.memory.age for item, grad in pairs if item.memory and grad is not None]
            if ages:
                _scatter(ages, rules.older(_flatten_dense_tensors(ages)), skip)
        return total

    def _add_weights(self, call: Call, factor: float) -> None:
        """Do what ``weight_decay`` does, with no temporary."""
        alike: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for item, w, grad in zip(self.items, call.weights, call.grads, strict=True):
            if grad is not None and item.l2:
                alike[item.l2][0].append(grad)
                alike[item.l2][1].append(w)
        for l2, (found, weights) in alike.items():
            torch._foreach_add_(found, weights, alpha=factor * l2)


class _Bucket:
    """The pieces of one bucket that take part in one call."""

    def __init__(self, batch: EagerBatch, pieces: list[Piece], call: Call, skip: Tensor | None) -> None:
        self.batch, self.pieces, self.call, self.skip = batch, pieces, call, skip

    def views(self, name: str) -> list[Tensor]:
        if name in ("grad", "w"):
            given = self.call.weights if name == "w" else self.call.grads
            return [piece.cut(given[piece.row]) for piece in self.pieces]  # type: ignore[arg-type]
        return [piece.views[name] for piece in self.pieces]

    def __getitem__(self, name: str) -> Tensor:
        if name in self.batch._shared:
            return self.batch._shared[name]
        return _flatten_dense_tensors(self.views(name)).to(self.batch.wide)

    def __setitem__(self, name: str, flat: Tensor) -> None:
        flat = narrowed(flat, self.batch.dtype, self.call.dither) if name == "grad" else flat
        _scatter(self.views(name), flat, self.skip)

    def pull(self, grad: Tensor, scale: Tensor) -> Tensor:
        ages = [self.batch.items[piece.row].memory.age for piece in self.pieces]  # type: ignore[union-attr]
        share = self.spread(rules.rate(_flatten_dense_tensors(ages)), [w.numel() for w in self.views("w")])
        self["pull"] = pull = rules.average(self["pull"], grad, share, scale)
        return pull

    def lengths(self, lengths: list[int]) -> Tensor:
        # Copying a list to a GPU stalls it, so each list is copied once.
        known, key = self.batch._lengths, tuple(lengths)
        if key not in known:
            if len(known) > 8 * len(self.batch._buckets):
                known.clear()
            known[key] = torch.tensor(lengths, device=self.batch.device)
        return known[key]

    def spread(self, values: Tensor, lengths: list[int]) -> Tensor:
        """Repeat each value for the elements that it covers."""
        if len(lengths) == 1:
            return values
        return values.repeat_interleave(self.lengths(lengths), output_size=sum(lengths))

    def elements(self, op: Op, scale: Tensor) -> float | Tensor:
        w, loc = self["w"], self["loc"]
        if op == Op.SETTLE:
            self["w"] = rules.settle(w, loc, self["side"])
            return 0.0
        d, l1, l2 = w - loc, self["l1"] * self.call.multiplier, self["l2"] * self.call.multiplier
        if op == Op.VALUE:
            return rules.value(d, l1, l2 / 2).sum()
        if op == Op.SLOPE:
            self["grad"] = scale * rules.slope(d, l1, l2)
            return 0.0
        grad = rules.decay(self["grad"], d, l2, scale)
        if op == Op.STEER:
            grad, self["side"] = rules.steer(grad, d, self.pull(grad, scale), l1, scale, self["held"] != 0)
        self["grad"] = grad
        return 0.0

    def groups(self, op: Op, scale: Tensor) -> float | Tensor:
        w, l1, shapes = self["w"], self["l1"] * self.call.multiplier, self.views("w")
        sizes = [size for view in shapes for size in [view.numel() // len(view)] * len(view)]

        def sums(x: Tensor) -> Tensor:
            return torch.cat([part.flatten(1).sum(1) for part in _unflatten_dense_tensors(x, shapes)])

        if op == Op.SETTLE:
            crossed = rules.group_crossed(sums(w * self["side"]), l1, 1 - self["held"])
            self["w"] = w.masked_fill(self.spread(crossed, sizes), 0)
            return 0.0
        norm = sums(w * w).sqrt()
        if op == Op.VALUE:
            return (l1 * norm).sum()
        if op == Op.SLOPE:
            self["grad"] = self.spread(scale * rules.group_slope(norm, l1), sizes) * w
            return 0.0
        grad = self["grad"]
        pull = self.pull(grad, scale)
        root = self.lengths(sizes).to(w.dtype).sqrt()
        *factors, self["peak"] = rules.group_factors(norm, sums(pull * pull).sqrt(), self["peak"], l1, root)
        out, back, code, keep = (self.spread(f, sizes) for f in (*factors, (1 - self["held"]).expand_as(norm)))
        self["grad"], self["side"] = rules.group_steer(grad, w, pull, out, back, code, keep, scale)
        return 0.0


def _scatter(views: list[Tensor], flat: Tensor, skip: Tensor | None) -> None:
    flat = flat.to(views[0].dtype)
    if skip is not None:
        flat = torch.where(skip, _flatten_dense_tensors(views), flat)
    torch._foreach_copy_(views, _unflatten_dense_tensors(flat, views))
