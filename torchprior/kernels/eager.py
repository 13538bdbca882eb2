"""The back end of torch ops, for every device and dtype. It runs the rules over lists of tensors, mostly in place."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchprior.kernels import many, pieces
from torchprior.kernels import rules as plain_rules
from torchprior.kernels.batch import SPACING, Batch, Call, Early, Op, Operands, laid_out_like, narrowed
from torchprior.kernels.many import Many, widened

_PRIMITIVES = (
    "times",
    "rescale",
    "add",
    "either",
    "on_side",
    "clamp",
    "signed",
    "finite",
    "overrule",
    "blend",
    "norm1",
    "norm2",
)
rules = plain_rules.twin(plain_rules, lambda f: f, lambda c: c, torch=torch, **{n: vars(many)[n] for n in _PRIMITIVES})

PATTERNS = 8  # Rounds are kept for this many sets of tensors that have a gradient.


class Round:
    """Pieces that go through the rules together, with their share of the priors' own tensors."""

    def __init__(self, parts: list, constants: list) -> None:
        self.parts = parts
        self.joined = [index for index, part in enumerate(parts) if isinstance(part, pieces.Joined)]
        self.slabs = [index for index, part in enumerate(parts) if isinstance(part, pieces.Slab)]
        self.own = [
            self.take(c) if isinstance(c, list) else self.spread(c) if isinstance(c, Tensor) else c for c in constants
        ]

    def take(self, tensors: Sequence[Any]) -> Many:
        return Many([part.take(tensors) for part in self.parts])

    def spread(self, values: Tensor) -> Many:
        return Many([part.spread(values) for part in self.parts])

    def put(self, tensors: Sequence[Any], value: Many, taken: Many | None = None) -> None:
        """Write ``value`` to ``tensors``. If it is what was ``taken`` from them, only copies need writing."""
        for indices in (self.joined, () if value is taken else self.slabs):
            if indices:
                pairs = [self.parts[index].targets(tensors, value.all[index]) for index in indices]
                torch._foreach_copy_([t for pair in pairs for t in pair[0]], [t for pair in pairs for t in pair[1]])

    def put_gradients(self, call: Call, value: Many, taken: Many) -> None:
        if value is not taken and call.dither is not None:
            value = Many(narrowed(tensor, taken.all[0].dtype, call.dither) for tensor in value.all)
        self.put(call.grads, value, taken)


class EagerBatch(Batch):
    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        super().__init__(weights, items)
        self._rounds: dict[tuple[int, ...], list[Round]] = {}
        self.whole_rounds: list[Round] = []
        self._everything = tuple(range(len(items)))
        self._constants = self._prepared(weights)
        if self.sparse:
            self.pulls, self.sides, self.ages, self.peaks = zip(*(item.memory or () for item in items), strict=True)

    def _prepared(self, weights: Sequence[Tensor]) -> list:
        """Return loc, l1, l2 and movable: each as one float, a vector with a number per row, or a list of tensors."""

        def column(values: list, dtype: torch.dtype) -> Any:
            if isinstance(values[0], Tensor):
                return [laid_out_like(value, w, dtype) for value, w in zip(values, weights, strict=True)]
            rounded = torch.tensor(values, dtype=dtype, device="cpu")
            return rounded.tolist()[0] if len(set(values)) == 1 else rounded.to(self.device)

        locs, l1s, l2s, _, _, helds, _ = map(list, zip(*self.items, strict=True))
        movable = 1.0 if helds[0] is None else column([~held for held in helds], torch.bool)
        return [column(locs, self.dtype), column(l1s, self.wide), column(l2s, self.wide), movable]

    def gradients(self, weights: Sequence[Tensor], multiplier: float, scale: Tensor, early: Early) -> list[Tensor]:
        return self.slopes(weights, multiplier, scale, None)

    def slopes(self, weights: Sequence[Tensor], multiplier: float, scale: Tensor, sums: Tensor | None) -> list[Tensor]:
        if not self.whole_rounds:
            self.whole_rounds = [Round(parts, self._constants) for parts in pieces.whole_rounds(weights)]
        found = self._slopes(weights, multiplier * scale.to(self.device, self.wide), sums)
        return [tensor for slopes in found for tensor in slopes.all]

    def _slopes(self, weights: Sequence[Tensor], scale: Tensor, sums: Tensor | None) -> Iterator[Many]:
        for each in self.whole_rounds:
            loc, l1, l2, _ = each.own
            d = each.take(weights) - loc
            yield rules.slope(d, l1, l2, scale) or Many(map(torch.zeros_like, d.all))  # No strength gives a plain 0.

    @torch.no_grad()
    def run(self, op: Op, call: Call) -> float | Tensor:
        call, rows = self._begin(call)
        result = self._run(op, call, self._rounds[rows])
        self._end(op, call, rows)
        return result

    def _begin(self, call: Call) -> tuple[Call, tuple[int, ...]]:
        """Return the call with its tensors on this device, and the rows that it covers, whose rounds are then ready."""
        rows = self._everything
        if any(grad is None for grad in call.grads):
            rows = tuple(row for row, grad in enumerate(call.grads) if grad is not None)
        if rows not in self._rounds:
            if len(self._rounds) >= PATTERNS:
                self._rounds.clear()
            packs = pieces.rounds(call.weights, rows, [item.dim for item in self.items])
            self._rounds[rows] = [Round(parts, self._constants) for parts in packs]
        if isinstance(call.scale, Tensor):
            call = call._replace(scale=call.scale.to(self.device, self.wide))
        if call.skip is not None:
            call = call._replace(skip=call.skip.to(self.device) != 0)
        return call, rows

    def _end(self, op: Op, call: Call, rows: tuple[int, ...]) -> None:
        if op == Op.SETTLE and rows:
            ages = [self.ages[row] for row in rows]
            new = rules.older(old := torch.stack(ages))
            torch._foreach_copy_(ages, (new if call.skip is None else old.where(call.skip, new)).unbind())

    def shares(self, call: Call) -> tuple[Tensor, Tensor]:
        """Return each tensor's two factors for ``rules.average``."""
        kept, taken = rules.shares(torch.stack(self.ages), call.scale)
        return (kept, taken) if call.skip is None else (kept.masked_fill(call.skip, 1), taken.masked_fill(call.skip, 0))

    def _run(self, op: Op, call: Call, rounds: list[Round]) -> float | Tensor:
        if op == Op.STEER:
            kept, taken = self.shares(call)
        total: Any = 0.0
        for each in rounds:
            loc, l1, l2, movable = each.own
            l1, l2 = (value if call.multiplier == 1 else value * call.multiplier for value in (l1, l2))
            w = each.take(call.weights)
            d = w - loc
            if op == Op.VALUE:
                total += rules.value(d, l1, l2)
            elif op == Op.SETTLE:
                each.put(call.weights, rules.settle(w, d, loc, each.take(self.sides), _free(l1, movable, call, w)), w)
            else:
                given = each.take(call.grads)
                dithers = call.dither is not None and self.dtype in SPACING
                grad = rules.decay(widened(given) if self.sparse or dithers else given, d, l2, call.scale)
                if op == Op.STEER:
                    pull = rules.average(each.take(self.pulls), grad, each.spread(kept), each.spread(taken))
                    grad, side = rules.steer(grad, d, pull, l1, call.scale, movable)
                    each.put(self.pulls, pull, pull)
                    each.put(self.sides, side)
                each.put_gradients(call, grad, given)
        return total


def _free(l1: Any, movable: Any, call: Call, w: Many) -> Any:
    """Return 1 for the weights to leave alone: those with no strength and no mask, or all in a skipped step."""
    free = many.signed(l1, -1) + 1 if isinstance(l1, Many) else float(l1 == 0)
    if isinstance(movable, Many) and (isinstance(free, Many) or free):
        free = many.times(movable, free)
    if call.skip is None:
        return free
    skips = Many([call.skip.to(w.all[0].dtype)] * len(w.all))
    return many.either(free, skips) if isinstance(free, Many) else free or skips
