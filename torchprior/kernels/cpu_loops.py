"""The loops that Numba compiles around the rules.

A job is the address of the int64s (next ticket, tickets, rows, table, numbers, sums, a gradient per row). ``numbers``
addresses the float64s (multiplier, scale, dither's noise, its spacing, a result per ticket). Each thread takes tickets
until none are left, and ticket ``t`` is the part of every large tensor that torch gives thread ``t`` too.

Numba drops the branches that a closure's booleans rule out, before it compiles.
"""

import math
from types import FunctionType
from typing import Any

import numpy as np
import torch

from torchprior.kernels import rules
from torchprior.kernels.batch import Op
from torchprior.kernels.cpu_primitives import FORMATS, TILE, at, inlined, plus, scratch, take_ticket
from torchprior.kernels.table import (
    AGE,
    COLUMNS,
    FIRST,
    GROUPS,
    HELD,
    INNER,
    L1,
    L2,
    LOC,
    PEAK,
    PULL,
    SIDE,
    SIZE,
    WEIGHT,
)

SMALL = 4096  # A smaller tensor goes to one thread.
STRETCH = 4096  # Terms that are summed in the weights' own precision, before they join a float64.
CACHED = 1 << 13  # Elements that stay in the nearest caches from one loop to the next.
_earlier: Any = None  # Each kernel has its own loops.
_loop: Any = None


def over_rows(op: Op, dtype: torch.dtype, grouped: bool, loops: list) -> Any:
    """Return the kernel in which one or two ``loops`` do each thread's part of each tensor: elements, or groups."""
    value, settle, real, two = op == Op.VALUE, op == Op.SETTLE, FORMATS[dtype][1], len(loops) == 2

    def kernel(address: int) -> None:
        job = at(address, np.int64)
        numbers = at(job[4], np.float64)
        for _ in range(job[1]):
            ticket, total = take_ticket(job), 0.0
            if ticket >= job[1]:
                break
            for nth in range(job[2]):
                index = job[2] - 1 - nth if settle else nth  # The step has left its last tensors in the cache.
                row, grad = at(job[3] + 8 * COLUMNS * index, np.int64), job[0 if value else 6 + index]
                count = row[GROUPS] if grouped else row[SIZE]
                start, stop = count * ticket // job[1], count * (ticket + 1) // job[1]
                if row[SIZE] < SMALL:
                    start, stop = 0, count if index % job[1] == ticket else 0
                # Groups that interleave would be cut into stretches too short to be fast.
                step = 1 + CACHED // row[INNER] if two and count * row[INNER] == row[SIZE] else count
                for first in range(start, stop if value or grad != 0 else start, step):
                    if two:
                        _earlier(row, first, min(first + step, stop), grad, numbers, at(job[5], real))
                    total += _loop(row, first, min(first + step, stop), grad, numbers, at(job[5], real))
            numbers[4 + ticket] = total

    # In the closure the loop would be pickled into the key of Numba's cache, and differently in each process.
    own = {"_earlier": inlined(loops[0]), "_loop": inlined(loops[-1])}
    return FunctionType(kernel.__code__, globals() | own, closure=kernel.__closure__)


def elements(op: Op, dtype: torch.dtype, many_loc: bool, many_l1: bool, many_l2: bool, masked: bool) -> Any:
    value, slope, decay, steer, settle = (op == each for each in Op)
    stored, real, load, store = FORMATS[dtype]
    narrow = stored is not real

    def loop(row: Any, start: int, stop: int, address: int, numbers: Any, _: Any) -> float:
        w, grad, pull, side = at(row[WEIGHT], stored), at(address, stored), at(row[PULL], real), at(row[SIDE], np.int8)
        locs, l1s, l2s, held = at(row[LOC], stored), at(row[L1], real), at(row[L2], real), at(row[HELD], np.int8)
        multiplier, scale, noise, spacing = real(numbers[0]), real(numbers[1]), int(numbers[2]), int(numbers[3])
        loc, l1, l2, total = load(locs[0]), multiplier * l1s[0], multiplier * l2s[0], 0.0
        if steer:
            kept, taken = rules.shares(at(row[AGE], real)[0], scale)
        if settle and start == 0:
            at(row[AGE], real)[0] = rules.older(at(row[AGE], real)[0])
        step = STRETCH if value or slope else stop + 1
        for first in range(start, stop, step):
            subtotal = real(0)
            for i in range(first, min(first + step, stop)):
                if many_loc:
                    loc = load(locs[i])
                if many_l1:
                    l1 = multiplier * l1s[i]
                if many_l2:
                    l2 = multiplier * l2s[i]
                d, movable = load(w[i]) - loc, real(not (masked and held[i] != 0))
                if value or slope:
                    subtotal = plus(subtotal, rules.value(d, l1, l2))
                if slope:
                    grad[i] = store(rules.slope(d, l1, l2, scale))
                if decay or steer:
                    new = rules.decay(load(grad[i]), d, l2, scale)
                    if steer:
                        pull[i] = mean = rules.average(pull[i], new, kept, taken)
                        new, way = rules.steer(new, d, mean, l1, scale, movable)
                        side[i] = np.int32(way)
                    grad[i] = store(rules.dithered(new, noise, spacing) if narrow else new)
                if settle:
                    w[i] = store(rules.settle(load(w[i]), d, loc, side[i], movable * real(l1 == 0)))
            total += subtotal
        return total

    return loop


def reducing(op: Op, dtype: torch.dtype, tiled: bool) -> Any:
    """Write three sums for each slice, as ``Sliced.reduce`` describes them.

    Memory is (outer, groups, inner). Where ``inner`` is short, neighbouring groups are swept as one tile, with
    sums kept per column. Either way the innermost loop runs over many consecutive addresses.
    """
    steer, settle = op == Op.STEER, op == Op.SETTLE
    stored, real, load, _ = FORMATS[dtype]

    def loop(row: Any, first: int, stop: int, address: int, numbers: Any, sums: Any) -> float:
        w, grad, pull, side = at(row[WEIGHT], stored), at(address, stored), at(row[PULL], real), at(row[SIDE], np.int8)
        inner, size, x, y = row[INNER], real(row[SIZE] / row[GROUPS]), scratch(real), scratch(real)
        if steer:
            kept, taken = rules.shares(at(row[AGE], real)[0], real(numbers[1]))
        if settle and first == 0:
            at(row[AGE], real)[0] = rules.older(at(row[AGE], real)[0])
        step = TILE // inner if tiled else 1
        for start in range(first, stop, step):
            count, own, pulled = min(step, stop - start), real(0), real(0)
            for j in range(count * inner if tiled else 0):
                x[j] = y[j] = 0
            for line in range(start * inner, row[SIZE], row[GROUPS] * inner):
                for j in range(count * inner):
                    i = line + j
                    term, mean = load(w[i]) * (real(side[i]) if settle else load(w[i])), real(0)
                    if steer:
                        pull[i] = mean = rules.average(pull[i], load(grad[i]), kept, taken)
                    if tiled:
                        x[j] += term
                        y[j] += mean * mean
                    else:
                        own, pulled = plus(own, term), plus(pulled, mean * mean)
            for k in range(count):
                if tiled:
                    own = pulled = real(0)
                    for j in range(k * inner, (k + 1) * inner):
                        own, pulled = own + x[j], pulled + y[j]
                i = 3 * (row[FIRST] + start + k)
                sums[i], sums[i + 1], sums[i + 2] = own, pulled, size
        return 0.0

    return loop


def applying(op: Op, dtype: torch.dtype, many_l1: bool, masked: bool, tiled: bool) -> Any:
    """Turn each slice's sums into factors, and apply those to the slice. Tiles are as in ``reducing``."""
    value, slope, _, steer, settle = (op == each for each in Op)
    stored, real, load, store = FORMATS[dtype]
    narrow = stored is not real

    def loop(row: Any, first: int, stop: int, address: int, numbers: Any, sums: Any) -> float:
        w, grad, pull, side = at(row[WEIGHT], stored), at(address, stored), at(row[PULL], real), at(row[SIDE], np.int8)
        multiplier, scale, noise, spacing = real(numbers[0]), real(numbers[1]), int(numbers[2]), int(numbers[3])
        inner, peak, total = row[INNER], at(row[PEAK], real), 0.0
        outs, backs, codes, movables = scratch(real), scratch(real), scratch(real), scratch(real)
        step = TILE // inner if tiled else 1
        for start in range(first, stop, step):
            count, writes = min(step, stop - start), slope or steer
            out = back = code = movable = real(0)
            for k in range(start, start + count):
                i = 3 * (row[FIRST] + k)
                own, pulled, root = sums[i], sums[i + 1], math.sqrt(sums[i + 2])
                l1 = multiplier * at(row[L1], real)[k if many_l1 else 0]
                movable = real(not (masked and at(row[HELD], np.int8)[k] != 0))
                if value or slope:
                    total += l1 * math.sqrt(own)
                if slope:
                    out = scale * rules.group_slope(math.sqrt(own), l1)
                if steer:
                    found = rules.group_factors(math.sqrt(own), math.sqrt(pulled), peak[k], l1, root, movable)
                    out, back, code, peak[k] = real(found[0]), real(found[1]), real(found[2]), found[3]
                if settle:
                    out = real(not rules.group_crossed(own, movable * (l1 == 0)))
                    writes |= out == 0
                for j in range((k - start) * inner, (k - start + 1) * inner if tiled and not value else 0):
                    outs[j], backs[j], codes[j], movables[j] = out, back, code, movable
            for line in range(start * inner, row[SIZE] if writes else 0, row[GROUPS] * inner):
                for j in range(count * inner):
                    i = line + j
                    if tiled:
                        out, back, code, movable = outs[j], backs[j], codes[j], movables[j]
                    if slope:
                        grad[i] = store(out * load(w[i]))
                    if steer:
                        mean = pull[i] if tiled or back != 0 else real(0)  # Only a slice at zero needs it read.
                        new, way = rules.group_steer(load(grad[i]), load(w[i]), mean, out, back, code, scale, movable)
                        grad[i], side[i] = store(rules.dithered(new, noise, spacing) if narrow else new), np.int32(way)
                    if settle:
                        w[i] = store(rules.blend(load(w[i]), real(0), out))
        return total

    return loop
