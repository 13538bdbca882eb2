"""The back end of torch ops, for every device and dtype. It runs the rules over lists of tensors, mostly in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchprior.kernels import many, pieces
from torchprior.kernels import rules as plain_rules
from torchprior.kernels.batch import (
    SETTLE,
    SPACING,
    STEER,
    VALUE,
    Batch,
    Call,
    Early,
    Op,
    Operands,
    laid_out_like,
    narrowed,
)
from torchprior.kernels.many import Many, widened
from torchprior.kernels.pieces import Pieces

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

    def __init__(self, batch: "EagerBatch", parts: Pieces) -> None:
        self.of, self._parts = parts.of, parts
        self.own = [parts.of(c).read() if isinstance(c, list) else self.spread(c) for c in batch.constants]
        if batch.sparse:
            self.pull, self.side = parts.of(batch.pulls), parts.of(batch.sides)

    def spread(self, values: float | Tensor) -> Any:
        """Given one value for all the batch's tensors, or one for each, return what broadcasts to these pieces."""
        return self._parts.spread(values) if isinstance(values, Tensor) else values


class EagerBatch(Batch):
    round_type: type[Round] = Round

    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        super().__init__(weights, items)
        self._rounds: dict[tuple[int, ...], list] = {}
        self.whole_rounds: list = []
        self._everything = tuple(range(len(items)))
        self.constants = self._prepared(weights)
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
            self.whole_rounds = [self.round_type(self, parts) for parts in pieces.whole_rounds(weights)]
        # A float is quicker. But reading it would stall another device, and half precision would round it.
        as_float = many.on_cpu(weights[0]) and self.dtype == self.wide
        factor = multiplier * (scale.item() if as_float else scale.to(self.device, self.wide))
        return [tensor for each in self.whole_rounds for tensor in self._slopes(each, weights, factor, sums).all]

    def _slopes(self, each: Any, weights: Sequence[Tensor], scale: float | Tensor, sums: Tensor | None) -> Many:
        loc, l1, l2, _ = each.own
        d = each.of(weights) - loc
        return rules.slope(d, l1, l2, scale) or Many(list(map(torch.zeros_like, d.all)))  # No strength gives a plain 0.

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
            self._rounds[rows] = [self.round_type(self, parts) for parts in packs]
        if isinstance(call.scale, Tensor):
            call = call._replace(scale=call.scale.to(self.device, self.wide))
        if call.skip is not None:
            call = call._replace(skip=call.skip.to(self.device) != 0)
        return call, rows

    def _end(self, op: Op, call: Call, rows: tuple[int, ...]) -> None:
        if op != SETTLE or not rows:
            return
        ages = [self.ages[row] for row in rows]
        new = rules.older(old := _stacked(ages, call))
        if isinstance(old, Tensor):
            torch._foreach_copy_(ages, (new if call.skip is None else old.where(call.skip, new)).unbind())
        elif new != old:
            torch._foreach_copy_(ages, [ages[0].fill_(new)] * len(ages))

    def shares(self, call: Call) -> tuple[Any, Any]:
        """Return the two factors for ``rules.average``: of all tensors, or of each."""
        kept, taken = rules.shares(_stacked(self.ages, call), call.scale)
        return (kept, taken) if call.skip is None else (kept.masked_fill(call.skip, 1), taken.masked_fill(call.skip, 0))

    def _run(self, op: Op, call: Call, rounds: list) -> float | Tensor:
        if op == STEER:
            kept, taken = self.shares(call)
        values: list[Tensor] = []
        for each in reversed(rounds) if op == SETTLE else rounds:  # The step has left its last tensors in the cache.
            loc, l1, l2, movable = each.own
            if call.multiplier != 1:
                l1, l2 = l1 * call.multiplier, l2 * call.multiplier
            w = (weights := each.of(call.weights)).read()
            d = w - loc
            if op == VALUE:
                values += rules.value(d, l1, l2)
            elif op == SETTLE:
                weights.write(rules.settle(w, d, loc, each.side.read(), _free(l1, movable, call, w)))
            else:
                grad = (grads := each.of(call.grads)).read()
                grad = rules.decay(widened(grad) if self.sparse or self._dithers(call) else grad, d, l2, call.scale)
                if op == STEER:
                    pull = rules.average(each.pull.read(), grad, each.spread(kept), each.spread(taken))
                    grad, side = rules.steer(grad, d, pull, l1, call.scale, movable)
                    each.pull.write(pull)
                    each.side.write(side)
                grads.write(self.rounded(grad, call))
        return many.total(values, 1)

    def _dithers(self, call: Call) -> bool:
        return call.dither is not None and self.dtype in SPACING

    def rounded(self, grad: Many, call: Call) -> Many:
        """Round widened gradients with the call's dither. Without one, writing them back rounds to the nearest."""
        return Many([narrowed(each, self.dtype, call.dither) for each in grad.all]) if self._dithers(call) else grad


def _stacked(ages: Sequence[Tensor], call: Call) -> float | Tensor:
    """Return the ages as a vector, or as one float where they are equal and reading them costs nothing."""
    is_plain = many.on_cpu(ages[0]) and call.skip is None and not isinstance(call.scale, Tensor)
    if is_plain and len(set(map(Tensor.tolist, ages))) == 1:
        return ages[0].item()
    return torch.stack(list(ages))


def _free(l1: Any, movable: Any, call: Call, w: Many) -> Any:
    """Return 1 for the weights to leave alone: those with no strength and no mask, or all in a skipped step."""
    free = many.signed(l1, -1) + 1 if isinstance(l1, Many) else float(l1 == 0)
    if isinstance(movable, Many) and (isinstance(free, Many) or free):
        free = many.times(movable, free)
    if call.skip is None:
        return free
    skips = Many([call.skip.to(w.all[0].dtype)] * len(w.all))
    return many.either(free, skips) if isinstance(free, Many) else free or skips
