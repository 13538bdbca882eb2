"""The Triton kernel for group priors. ``cuda`` describes its arguments.

Memory is (outer, slices, inner). A program takes one slice, or as many as fit side by side in a tile if they
interleave. So no sum crosses programs, and each is taken in a fixed order, which keeps the ranks of DDP alike.
"""

import triton
import triton.language as tl
from triton.language import tensor as Value  # one number or many

from torchprior.kernels.cuda_primitives import ALIGNMENT, addresses, at, column, operand, root, rules

# A tile has lines of consecutive addresses. Where slices interleave it has many, each as wide as a warp.
LINES, NARROW = tl.constexpr(32), tl.constexpr(column.WARP.value)
WIDTH = tl.constexpr(256)  # of the single line that it has otherwise
WARPS = {True: 4, False: 1}  # by whether they interleave. Either way each thread has 8 weights.


def programs(row: list[int], interleaved: bool) -> int:
    return triton.cdiv(row[column.GROUPS.value], NARROW.value // row[column.INNER.value] if interleaved else 1)


@triton.jit
def sweep(
    row: Value, number: Value, grad: Value, result: Value, sums: Value, multiplier: Value, scale: Value, noise: Value,
    spacing: Value, tensors: Value, passes: Value, OP: tl.constexpr, REAL: tl.constexpr, WIDE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    given = row, number, grad, result, sums, multiplier, scale, noise, spacing, tensors, passes
    if INTERLEAVED:
        _slices(*given, OP, REAL, WIDE, LINES, NARROW, False)
    elif (addresses(row, grad) | tl.load(row + column.INNER)) % ALIGNMENT == 0:
        _slices(*given, OP, REAL, WIDE, 1, WIDTH, True)
    else:
        _slices(*given, OP, REAL, WIDE, 1, WIDTH // 2, False)


@triton.jit
def _slices(
    row: Value, number: Value, grad_address: Value, result: Value, sums: Value, multiplier: Value, scale: Value,
    noise: Value, spacing: Value, tensors: Value, passes: Value, OP: tl.constexpr, REAL: tl.constexpr,
    WIDE: tl.constexpr, LINES: tl.constexpr, WIDTH: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    count, inner = tl.load(row + column.GROUPS), tl.load(row + column.INNER).to(tl.int32)
    if ALIGNED:
        inner = inner // ALIGNMENT * ALIGNMENT  # Now the compiler knows it too.
    outer, lanes = (tl.load(row + column.SIZE) // (count * inner)).to(tl.int32), tl.arange(0, WIDTH)[None, :]
    if LINES == 1:
        first, k, stretch, leads = number, number, inner, number >= 0
    else:  # Each lane works out the factors of its own slice, and the first lane of a slice writes for it.
        fitting = tl.full([], WIDTH, tl.int32) // inner
        first = number * fitting
        k, stretch = first + lanes // inner, tl.minimum(fitting, count - first).to(tl.int32) * inner
        k, leads = tl.minimum(k, count - 1), (lanes % inner == 0) & (lanes < stretch)
    extent = first * inner, count * inner, outer, stretch
    w_at, grad_at = at(tl.load(row + column.WEIGHT), REAL, ALIGNED), at(grad_address, REAL, ALIGNED)
    pull_at, side_at = at(tl.load(row + column.PULL), WIDE, ALIGNED), at(tl.load(row + column.SIDE), tl.int8, ALIGNED)
    age_at, sums_at = at(tl.load(row + column.AGE), WIDE), sums + 3 * (tl.load(row + column.FIRST) + k)
    if passes & 1:
        if OP == "STEER":
            kept, taken = rules.shares(tl.load(age_at), scale)
        if OP == "SETTLE":
            tl.store(age_at, rules.older(tl.load(age_at)), number == 0)
        owns, pulls = tl.zeros([LINES, WIDTH], WIDE), tl.zeros([LINES, WIDTH], WIDE)
        for line in range(0, outer, LINES):
            for start in range(0, stretch, WIDTH):
                i, live = _tile(line, start, *extent, LINES, WIDTH)
                w = tl.load(w_at + i, live, other=0).to(WIDE)
                owns += w * (tl.load(side_at + i, live, other=0).to(WIDE) if OP == "SETTLE" else w)
                if OP == "STEER":
                    grad = tl.load(grad_at + i, live, other=0).to(WIDE)
                    pull = rules.average(tl.load(pull_at + i, live, other=0), grad, kept, taken)
                    tl.store(pull_at + i, pull, live)
                    pulls += pull * pull
        own, pulled = _per_slice(owns, inner), _per_slice(pulls, inner)
        size = tl.zeros_like(own) + outer * inner
    else:
        own, pulled, size = tl.load(sums_at), tl.load(sums_at + 1), tl.load(sums_at + 2)
    if passes & 2:
        l1 = multiplier * operand(row, column.L1, WIDE, k, k >= 0, tensors)
        movable = (operand(row, column.HELD, tl.int8, k, k >= 0, tensors) == 0).to(WIDE)
        if OP == "VALUE":
            tl.store(result, tl.sum(tl.where(leads & (lanes < (1 if LINES == 1 else WIDTH)), l1 * root(own), 0)))
        elif OP == "SLOPE":
            out = scale * rules.group_slope(root(own), l1)
        elif OP == "STEER":
            peak_at = at(tl.load(row + column.PEAK), WIDE) + k
            norms = root(own), root(pulled), tl.load(peak_at)
            out, back, code, peak = rules.group_factors(*norms, l1, root(size), movable)
            tl.debug_barrier()  # Another thread may have written the pull that this one reads.
            tl.store(peak_at, peak, leads)
        else:
            crossed = rules.group_crossed(own, movable * (l1 == 0)).to(tl.int32)
            outer *= tl.max(tl.where(lanes < stretch, crossed, 0))
        if OP != "VALUE":
            for line in range(0, outer, LINES):
                for start in range(0, stretch, WIDTH):
                    i, live = _tile(line, start, *extent, LINES, WIDTH)
                    if OP == "SLOPE":
                        tl.store(grad_at + i, out * tl.load(w_at + i, live).to(WIDE), live)
                    elif OP == "STEER":
                        grad, w = tl.load(grad_at + i, live).to(WIDE), tl.load(w_at + i, live).to(WIDE)
                        is_needed = back + tl.zeros_like(w) != 0  # Only a slice at zero goes by its pull.
                        pull = tl.load(pull_at + i, live & is_needed)
                        grad, side = rules.group_steer(grad, w, pull, out, back, code, scale, movable)
                        tl.store(grad_at + i, grad if REAL == WIDE else rules.dithered(grad, noise, spacing), live)
                        tl.store(side_at + i, side, live)
                    else:
                        tl.store(w_at + i, 0, live & (crossed != 0))
    else:
        tl.store(sums_at, own, leads)
        tl.store(sums_at + 1, pulled, leads)
        tl.store(sums_at + 2, size, leads)


@triton.jit
def _tile(
    line: Value, start: Value, offset: Value, stride: Value, outer: Value, stretch: Value, LINES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """Return where a tile's elements lie, and which of them are this program's."""
    lines, lanes = line + tl.arange(0, LINES)[:, None], start + tl.arange(0, WIDTH)[None, :]
    return offset + lines * stride + lanes, (lines < outer) & (lanes < stretch)


@triton.jit
def _per_slice(tile: Value, inner: Value) -> Value:
    """Sum over each slice. Where slices interleave, each lane gets the sum of its own."""
    if tile.shape[0] == 1:
        return tl.sum(tile)
    else:
        slices = tl.arange(0, tile.shape[1]) // inner
        own = tl.where(slices[:, None] == slices[None, :], tl.sum(tile, 0)[:, None], 0)
        return tl.sum(own, 0, keep_dims=True)
