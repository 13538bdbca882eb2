"""The Triton back end: one launch for all the tensors of a batch, for priors that act on each element."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from types import FunctionType, ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchprior.kernels import rules as plain_rules
from torchprior.kernels import table
from torchprior.kernels.batch import SPACING, Call, Op, Operands

BLOCK = 2048
_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}


def _for_triton(module: ModuleType, **names: Any) -> Any:
    """Return a twin of ``module`` that kernels can use: the same code, with Triton's meaning of its globals."""
    twin = ModuleType(module.__name__)
    for name, item in vars(module).items():
        if inspect.isfunction(item) and item.__module__ == module.__name__:
            setattr(twin, name, triton.jit(FunctionType(item.__code__, vars(twin))))
        elif name.isupper():
            setattr(twin, name, tl.constexpr(item))
    vars(twin).update(names, tl=tl)
    return twin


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


rules = _for_triton(plain_rules, where=_where, abs=_abs, as_int=_as_int, as_float=_as_float, Number=tl.tensor)
column = _for_triton(table)


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    rows, blocks, grads, numbers, results,
    OP: tl.constexpr, REAL: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
    MANY_LOC: tl.constexpr, MANY_L1: tl.constexpr, MANY_L2: tl.constexpr, MASKED: tl.constexpr, SPACING: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    index, start = tl.load(blocks + 2 * program), tl.load(blocks + 2 * program + 1)
    row = rows + column.COLUMNS * index
    i = start + tl.arange(0, BLOCK)
    live = i < tl.load(row + column.SIZE)
    if OP != "VALUE":
        address = tl.load(grads + index)
        grad_at = address.to(tl.pointer_type(REAL)) + i
        scale = tl.load(numbers + 1)
        active = (address != 0) & (tl.load(numbers + 2) == 0)
        live = live & active
    w_at = _pointer(row + column.WEIGHT, REAL) + i
    w = tl.load(w_at, live, other=0).to(WIDE)
    loc = _operand(row + column.LOC, REAL, i, live, MANY_LOC).to(WIDE)
    if OP == "SETTLE":
        side = tl.load(_pointer(row + column.SIDE, tl.int8) + i, live, other=0)
        tl.store(w_at, rules.settle(w, loc, side), live)
        age_at = _pointer(row + column.AGE, WIDE)
        tl.store(age_at, rules.older(tl.load(age_at)), active & (start == 0))
    else:
        d = w - loc
        l1 = tl.load(numbers) * _operand(row + column.L1, WIDE, i, live, MANY_L1)
        l2 = tl.load(numbers) * _operand(row + column.L2, WIDE, i, live, MANY_L2)
        if OP == "VALUE":
            tl.store(results + program, tl.sum(tl.where(live, rules.value(d, l1, l2 / 2), 0)))
        elif OP == "SLOPE":
            tl.store(grad_at, scale * rules.slope(d, l1, l2), live)
        else:
            grad = rules.decay(tl.load(grad_at, live, other=0).to(WIDE), d, l2, scale)
            if OP == "STEER":
                pull_at = _pointer(row + column.PULL, WIDE) + i
                share = rules.rate(tl.load(_pointer(row + column.AGE, WIDE)))
                pull = rules.average(tl.load(pull_at, live, other=0), grad, share, scale)
                tl.store(pull_at, pull, live)
                held = _operand(row + column.HELD, tl.int8, i, live, MASKED) != 0
                grad, side = rules.steer(grad, d, pull, l1, scale, held)
                tl.store(_pointer(row + column.SIDE, tl.int8) + i, side, live)
            if SPACING:
                grad = rules.dithered(grad, (tl.load(numbers + 3) * SPACING).to(tl.int32), SPACING)
            tl.store(grad_at, grad, live)


@triton.jit
def _pointer(cell, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.load(cell).to(tl.pointer_type(KIND))


@triton.jit
def _operand(cell, KIND: tl.constexpr, i, live, MANY: tl.constexpr):  # type: ignore[no-untyped-def]
    if MANY:
        return tl.load(_pointer(cell, KIND) + i, live, other=0)
    else:
        return tl.load(_pointer(cell, KIND))


class TritonBatch(table.TableBatch):
    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        super().__init__(weights, items)
        blocks = [(row, start) for row, w in enumerate(weights) for start in range(0, w.numel(), BLOCK)]
        self._blocks = torch.tensor(blocks, dtype=torch.int64, device=self.device)
        self._sent: dict[torch.dtype, tuple[list, Tensor]] = {}

    def _send(self, values: list, dtype: torch.dtype) -> Tensor:
        """Put numbers on the device, unless they are there from the last call. Pinned memory avoids a stall."""
        if dtype not in self._sent or self._sent[dtype][0] != values:
            host = torch.tensor(values, dtype=dtype, pin_memory=self.device.type == "cuda")
            self._sent[dtype] = values, host.to(self.device, non_blocking=True)
        return self._sent[dtype][1]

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
