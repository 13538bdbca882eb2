"""The Triton kernel for priors that act on each element. ``cuda`` describes its arguments."""

import triton
import triton.language as tl
from triton.language import tensor as Value  # one number or many

from torchprior.kernels.cuda_primitives import ALIGNMENT, addresses, at, column, is_many, operand, rules

BLOCK, WARPS = tl.constexpr(1024), 4  # This gives each thread 8 weights, which is 128 bits in half precision.
PIECE = tl.constexpr(128)  # of a block that is short or unaligned, at a time: one weight for each thread


def programs(row: list[int], interleaved: bool) -> int:
    return triton.cdiv(row[column.SIZE.value], BLOCK.value)


@triton.jit
def sweep(
    row: Value, number: Value, grad: Value, result: Value, sums: Value, multiplier: Value, scale: Value, noise: Value,
    spacing: Value, tensors: Value, passes: Value, OP: tl.constexpr, REAL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Loads and stores can be 128 bits wide only in a full block of tensors that are all aligned to that."""
    every = addresses(row, grad)
    for cell in tl.static_range(column.LOC, column.HELD + 1):
        every |= tl.where(is_many(tensors, cell), tl.load(row + cell), 0)
    given = row, grad, multiplier, scale, noise, spacing, tensors
    start, size = number * BLOCK, tl.load(row + column.SIZE)
    if (every % ALIGNMENT == 0) & (start + BLOCK <= size):
        total = stretch(start, *given, OP, REAL, WIDE, BLOCK, True)
    else:
        total = tl.zeros([], WIDE)
        for first in range(start, tl.minimum(start + BLOCK, size), PIECE):
            total += stretch(first, *given, OP, REAL, WIDE, PIECE, False)
    if OP == "VALUE":
        tl.store(result, total)
    if OP == "SETTLE":
        age_at = at(tl.load(row + column.AGE), WIDE)
        tl.store(age_at, rules.older(tl.load(age_at)), number == 0)


@triton.jit
def stretch(
    start: Value, row: Value, grad_address: Value, multiplier: Value, scale: Value, noise: Value, spacing: Value,
    tensors: Value, OP: tl.constexpr, REAL: tl.constexpr, WIDE: tl.constexpr, LENGTH: tl.constexpr, WHOLE: tl.constexpr,
) -> Value:  # fmt: skip
    i, total = start + tl.arange(0, LENGTH), tl.zeros([], WIDE)
    live = tl.full([LENGTH], True, tl.int1) if WHOLE else i < tl.load(row + column.SIZE)
    w_at, grad_at = at(tl.load(row + column.WEIGHT), REAL, WHOLE) + i, at(grad_address, REAL, WHOLE) + i
    w = tl.load(w_at, live).to(WIDE)
    loc = operand(row, column.LOC, REAL, i, live, tensors, WHOLE).to(WIDE)
    d = w - loc
    l1 = multiplier * operand(row, column.L1, WIDE, i, live, tensors, WHOLE)
    l2 = multiplier * operand(row, column.L2, WIDE, i, live, tensors, WHOLE)
    if OP == "STEER" or OP == "SETTLE":
        side_at = at(tl.load(row + column.SIDE), tl.int8, WHOLE) + i
        movable = (operand(row, column.HELD, tl.int8, i, live, tensors, WHOLE) == 0).to(WIDE)
    if OP == "VALUE":
        total = tl.sum(tl.where(live, rules.value(d, l1, l2), 0))
    elif OP == "SLOPE":
        tl.store(grad_at, rules.slope(d, l1, l2, scale), live)
    elif OP == "SETTLE":
        tl.store(w_at, rules.settle(w, d, loc, tl.load(side_at, live), movable * (l1 == 0)), live)
    else:
        grad = rules.decay(tl.load(grad_at, live).to(WIDE), d, l2, scale)
        if OP == "STEER":
            pull_at = at(tl.load(row + column.PULL), WIDE, WHOLE) + i
            kept, taken = rules.shares(tl.load(at(tl.load(row + column.AGE), WIDE)), scale)
            pull = rules.average(tl.load(pull_at, live), grad, kept, taken)
            tl.store(pull_at, pull, live)
            grad, side = rules.steer(grad, d, pull, l1, scale, movable)
            tl.store(side_at, side, live)
        tl.store(grad_at, grad if REAL == WIDE else rules.dithered(grad, noise, spacing), live)
    return total
