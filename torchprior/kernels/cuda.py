"""The Triton back end: one launch for all the tensors of a batch, for priors that act on each element."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import compress

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchprior.kernels import rules as plain_rules
from torchprior.kernels import table
from torchprior.kernels.batch import SPACING, Call, Early, Op, Operands

BLOCK = 2048  # 16 elements for each of 128 threads, which is 128 bits of the narrowest tensor
ALIGNMENT = tl.constexpr(16)  # bytes
_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}


@triton.jit
def _where(condition, yes, no):  # type: ignore[no-untyped-def]
    return tl.where(condition, yes, no)


@triton.jit
def _abs(x):  # type: ignore[no-untyped-def]
    return tl.abs(x)


@triton.jit
def _as_int(x):  # type: ignore[no-untyped-def]
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _as_float(x):  # type: ignore[no-untyped-def]
    return x.to(tl.float32, bitcast=True)


@triton.jit
def _like(x, value):  # type: ignore[no-untyped-def]
    return tl.zeros_like(x) + value if isinstance(value, tl.constexpr) else tl.cast(value, x.dtype)


_SUPPLIED = {"where": _where, "like": _like, "abs": _abs, "as_int": _as_int, "as_float": _as_float}
rules = plain_rules.twin(plain_rules, triton.jit, tl.constexpr, **_SUPPLIED, tl=tl, Number=tl.tensor)
column = plain_rules.twin(table, triton.jit, tl.constexpr, tl=tl)


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    rows, blocks, grads, numbers, results,
    OP: tl.constexpr, REAL: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
    MANY_LOC: tl.constexpr, MANY_L1: tl.constexpr, MANY_L2: tl.constexpr, MASKED: tl.constexpr, SPACING: tl.constexpr,
):  # fmt: skip
    """Loads and stores can be 128 bits wide only in a full block of tensors that are all aligned to that."""
    program = tl.program_id(0)
    index, start = tl.load(blocks + 3 * program), tl.load(blocks + 3 * program + 1)
    whole = tl.load(blocks + 3 * program + 2) != 0
    if OP != "VALUE":
        whole = whole & (tl.load(grads + index) % ALIGNMENT == 0)
    where = rows + column.COLUMNS * index, start, grads + index, numbers, results + program
    if whole:
        _block(*where, OP, REAL, WIDE, BLOCK, MANY_LOC, MANY_L1, MANY_L2, MASKED, SPACING, True)
    else:
        _block(*where, OP, REAL, WIDE, BLOCK, MANY_LOC, MANY_L1, MANY_L2, MASKED, SPACING, False)


@triton.jit
def _block(  # type: ignore[no-untyped-def]
    row, start, grad_cell, numbers, result,
    OP: tl.constexpr, REAL: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
    MANY_LOC: tl.constexpr, MANY_L1: tl.constexpr, MANY_L2: tl.constexpr, MASKED: tl.constexpr, SPACING: tl.constexpr,
    WHOLE: tl.constexpr,
):  # fmt: skip
    i = start * BLOCK + tl.arange(0, BLOCK)
    live = tl.full([BLOCK], True, tl.int1) if WHOLE else i < tl.load(row + column.SIZE)
    if OP != "VALUE":
        grad_at = _pointer(grad_cell, REAL, WHOLE) + i
        scale = tl.load(numbers + 1)
        active = (tl.load(grad_cell) != 0) & (tl.load(numbers + 2) == 0)
        live = live & active
    w_at = _pointer(row + column.WEIGHT, REAL, WHOLE) + i
    w = tl.load(w_at, live, other=0).to(WIDE)
    loc = _operand(row + column.LOC, REAL, i, live, MANY_LOC, WHOLE).to(WIDE)
    d = w - loc
    l1 = tl.load(numbers) * _operand(row + column.L1, WIDE, i, live, MANY_L1, WHOLE)
    l2 = tl.load(numbers) * _operand(row + column.L2, WIDE, i, live, MANY_L2, WHOLE)
    if OP == "STEER" or OP == "SETTLE":
        side_at, age_at = _pointer(row + column.SIDE, tl.int8, WHOLE) + i, _pointer(row + column.AGE, WIDE, False)
        movable = (_operand(row + column.HELD, tl.int8, i, live, MASKED, WHOLE) == 0).to(WIDE)
    if OP == "VALUE":
        tl.store(result, tl.sum(tl.where(live, rules.value(d, l1, l2), 0)))
    elif OP == "SLOPE":
        tl.store(grad_at, rules.slope(d, l1, l2, scale), live)
    elif OP == "SETTLE":
        tl.store(w_at, rules.settle(w, d, loc, tl.load(side_at, live, other=0), movable * (l1 == 0)), live)
        tl.store(age_at, rules.older(tl.load(age_at)), active & (start == 0))
    else:
        grad = rules.decay(tl.load(grad_at, live, other=0).to(WIDE), d, l2, scale)
        if OP == "STEER":
            pull_at = _pointer(row + column.PULL, WIDE, WHOLE) + i
            kept, taken = rules.shares(tl.load(age_at), scale)
            pull = rules.average(tl.load(pull_at, live, other=0), grad, kept, taken)
            tl.store(pull_at, pull, live)
            grad, side = rules.steer(grad, d, pull, l1, scale, movable)
            tl.store(side_at, side, live)
        if SPACING:
            grad = rules.dithered(grad, (tl.load(numbers + 3) * SPACING).to(tl.int32), SPACING)
        tl.store(grad_at, grad, live)


@triton.jit
def _pointer(cell, KIND: tl.constexpr, ALIGNED: tl.constexpr):  # type: ignore[no-untyped-def]
    pointer = tl.load(cell).to(tl.pointer_type(KIND))
    return tl.multiple_of(pointer, ALIGNMENT) if ALIGNED else pointer


@triton.jit
def _operand(cell, KIND: tl.constexpr, i, live, MANY: tl.constexpr, WHOLE: tl.constexpr):  # type: ignore[no-untyped-def]
    if MANY:
        return tl.load(_pointer(cell, KIND, WHOLE) + i, live, other=0)
    else:
        return tl.load(_pointer(cell, KIND, False))


class TritonBatch(table.TableBatch):
    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        super().__init__(weights, items)
        operands = (table.LOC, table.L1, table.L2, table.HELD)
        swept = [table.WEIGHT, table.PULL, table.SIDE, *compress(operands, self.variant)]
        blocks = []  # a row, the number of a block in it, and whether that is full and aligned
        for index, row in enumerate(self.rows):
            aligned = all(row[cell] % ALIGNMENT.value == 0 for cell in swept)
            full = row[table.SIZE] // BLOCK if aligned else 0
            blocks += [(index, number, number < full) for number in range(triton.cdiv(row[table.SIZE], BLOCK))]
        self._blocks = torch.tensor(blocks, dtype=torch.int64, device=self.device)
        self._sent: dict[torch.dtype, tuple[list, Tensor]] = {}

    def _send(self, values: list, dtype: torch.dtype) -> Tensor:
        """Put numbers on the device, unless they are there from the last call. Pinned memory avoids a stall."""
        if dtype not in self._sent or self._sent[dtype][0] != values:
            host = torch.tensor(values, dtype=dtype, pin_memory=self.device.type == "cuda")
            self._sent[dtype] = values, host.to(self.device, non_blocking=True)
        return self._sent[dtype][1]

    def gradients(self, weights: Sequence[Tensor], multiplier: float, scale: Tensor, early: Early) -> list[Tensor]:
        grads = list(map(torch.empty_like, weights))
        self._launch(Op.SLOPE, Call(weights, multiplier, grads, list(map(Tensor.data_ptr, grads)), scale))
        return grads

    def _launch(self, op: Op, call: Call) -> float | Tensor:
        spacing = 0 if call.dither is None else SPACING.get(self.dtype, 0)
        scale, dither = call.scale if isinstance(call.scale, float) else 0.0, call.dither if spacing else 0.0
        numbers = self._send([call.multiplier, scale, 0.0, dither], self.wide)
        for position, value in ((1, call.scale), (2, call.skip)):
            if isinstance(value, Tensor):
                numbers = numbers.clone()
                numbers[position].copy_(value.reshape(()))
        grads = self._blocks if op == Op.VALUE else self._send(list(call.pointers), torch.int64)
        results = numbers.new_empty(len(self._blocks)) if op == Op.VALUE else numbers
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            _kernel[(len(self._blocks),)](
                *(self.table, self._blocks, grads, numbers, results),
                *(op.name, _TYPES[self.dtype], _TYPES[self.wide], BLOCK, *self.variant[:4], spacing),
            )
        return results.sum() if op == Op.VALUE else 0.0
