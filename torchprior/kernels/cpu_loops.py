"""The loops that Numba compiles around the rules.

A job is the address of the int64s (next ticket, tickets, rows, table, numbers, a gradient per row). ``numbers``
addresses the float64s (multiplier, scale, a result per ticket). Each thread takes tickets until none are
left, and ticket ``t`` is the ``t``-th part of every large tensor: the part that torch gives thread ``t`` too.
"""

import inspect
import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from torchprior.kernels import rules
from torchprior.kernels.batch import Op
from torchprior.kernels.table import AGE, COLUMNS, GROUPS, HELD, INNER, L1, L2, LOC, PEAK, PULL, SIDE, SIZE, WEIGHT

SMALL = 4096  # A smaller tensor goes to one thread.
TILE = 1024  # Columns whose sums are gathered in one sweep down a matrix.


@intrinsic
def at(_: Any, address: Any, kind: Any) -> Any:
    """Turn an address into a pointer to ``kind``."""
    pointer = types.CPointer(kind.instance_type)
    return pointer(address, kind), lambda c, b, _, args: b.inttoptr(args[0], c.get_value_type(pointer))


@intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def plus(_: Any, total: Any, term: Any) -> Any:
    """Add in any order, so that a sum vectorises. ``fastmath`` would loosen the rules' arithmetic as well."""
    return total(total, total), lambda c, builder, _, args: builder.fadd(*args, flags=("reassoc",))


@intrinsic
def select(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    floats = [kind for kind in (yes, no) if isinstance(kind, types.Float)]
    kind = max(floats) if floats else types.int8
    return kind(types.boolean, kind, kind), lambda c, builder, _, args: builder.select(*args)


@intrinsic
def scratch(_: Any, kind: Any) -> Any:
    """Return a pointer to room for ``TILE`` numbers on the stack."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(context.get_data_type(kind.instance_type), TILE)

    return types.CPointer(kind.instance_type)(kind), emit


overload(rules.where, strict=False)(lambda condition, yes, no: lambda condition, yes, no: select(condition, yes, no))
for _name, _rule in inspect.getmembers(rules, inspect.isfunction):
    if _name != "where":
        register_jitable(error_model="numpy", forceinline=True)(_rule)


@register_jitable
def part(job: Any, ticket: int, index: int, size: int, units: int) -> tuple[int, int]:
    """Return the range of a tensor's ``units`` (elements or groups) that belongs to ``ticket``."""
    if size < SMALL:
        return 0, units if index % job[1] == ticket else 0
    return units * ticket // job[1], units * (ticket + 1) // job[1]


def over_elements(op: Op, real: Any, many_loc: bool, many_l1: bool, many_l2: bool, masked: bool) -> Any:
    # Numba drops the branches that a closure's booleans rule out, before it compiles.
    value, slope, decay, steer, settle = (op == each for each in Op)

    def kernel(address: int) -> None:
        job = at(address, np.int64)
        numbers = at(job[4], np.float64)
        multiplier, scale = real(numbers[0]), real(numbers[1])
        for _ in range(job[1]):
            ticket, total = take_ticket(job), 0.0
            if ticket >= job[1]:
                break
            for index in range(job[2]):
                row = at(job[3] + 8 * COLUMNS * index, np.int64)
                if not value and job[5 + index] == 0:
                    continue
                w, pull, side = at(row[WEIGHT], real), at(row[PULL], real), at(row[SIDE], np.int8)
                locs, l1s, l2s = at(row[LOC], real), at(row[L1], real), at(row[L2], real)
                loc, l1, l2 = locs[0], multiplier * l1s[0], multiplier * l2s[0]
                if not value:
                    grad = at(job[5 + index], real)
                if steer:
                    share = real(rules.rate(at(row[AGE], real)[0]))
                if settle and ticket == 0:
                    at(row[AGE], real)[0] = rules.older(at(row[AGE], real)[0])
                start, stop = part(job, ticket, index, row[SIZE], row[SIZE])
                for i in range(start, stop):
                    if many_loc:
                        loc = locs[i]
                    if many_l1:
                        l1 = multiplier * l1s[i]
                    if many_l2:
                        l2 = multiplier * l2s[i]
                    d = w[i] - loc
                    if value:
                        total = plus(total, rules.value(d, l1, l2 * real(0.5)))
                    if slope:
                        grad[i] = scale * rules.slope(d, l1, l2)
                    if decay:
                        grad[i] = rules.decay(grad[i], d, l2, scale)
                    if steer:
                        smooth = rules.decay(grad[i], d, l2, scale)
                        pull[i] = mean = rules.average(pull[i], smooth, share, scale)
                        held = masked and at(row[HELD], np.int8)[i] != 0
                        grad[i], side[i] = rules.steer(smooth, d, mean, l1, scale, held)
                    if settle:
                        w[i] = rules.settle(w[i], loc, real(side[i]))
            numbers[2 + ticket] = total

    return kernel


def over_groups(op: Op, real: Any, many_l1: bool, masked: bool, tiled: bool) -> Any:
    """Sweep groups twice while they are in the cache: for their sums, then to apply what follows from those.

    Memory is (outer, groups, inner). Where ``inner`` is short, neighbouring groups are swept as one tile, with
    sums and factors kept per column. Either way the innermost loops run over many consecutive addresses.
    """
    value, slope, _, steer, settle = (op == each for each in Op)

    def kernel(address: int) -> None:
        job = at(address, np.int64)
        numbers = at(job[4], np.float64)
        multiplier, scale, zero = real(numbers[0]), real(numbers[1]), real(0)
        if tiled:
            x, y, z, free = scratch(real), scratch(real), scratch(real), scratch(real)
        for _ in range(job[1]):
            ticket, total = take_ticket(job), 0.0
            if ticket >= job[1]:
                break
            for index in range(job[2]):
                row = at(job[3] + 8 * COLUMNS * index, np.int64)
                if not value and job[5 + index] == 0:
                    continue
                w, pull, side = at(row[WEIGHT], real), at(row[PULL], real), at(row[SIDE], np.int8)
                size, groups, inner = row[SIZE], row[GROUPS], row[INNER]
                if not value:
                    grad = at(job[5 + index], real)
                if steer:
                    share = real(rules.rate(at(row[AGE], real)[0]))
                    peak, root = at(row[PEAK], real), real(math.sqrt(size / groups))
                if settle and ticket == 0:
                    at(row[AGE], real)[0] = rules.older(at(row[AGE], real)[0])
                first, stop = part(job, ticket, index, size, groups)
                step = TILE // inner if tiled else 1
                for start in range(first, stop, step):
                    count = step if step < stop - start else stop - start
                    own = pulled = out = back = code = keep = zero
                    if tiled:
                        for j in range(count * inner):
                            x[j] = y[j] = 0
                    for line in range(start * inner, size, groups * inner):
                        for j in range(count * inner):
                            i = line + j
                            term, mean = w[i] * (real(side[i]) if settle else w[i]), zero
                            if steer:
                                pull[i] = mean = rules.average(pull[i], grad[i], share, scale)
                            if tiled:
                                x[j] += term
                                y[j] += mean * mean
                            else:
                                own, pulled = plus(own, term), plus(pulled, mean * mean)
                    writes = slope or steer
                    for k in range(count):
                        if tiled:
                            own = pulled = zero
                            for j in range(k * inner, (k + 1) * inner):
                                own, pulled = own + x[j], pulled + y[j]
                        l1 = multiplier * at(row[L1], real)[start + k if many_l1 else 0]
                        keep = real(not (masked and at(row[HELD], np.int8)[start + k] != 0))
                        if value:
                            total += l1 * math.sqrt(own)
                        if slope:
                            out = scale * real(rules.group_slope(math.sqrt(own), l1))
                        if steer:
                            out, back, code, peak[start + k] = rules.group_factors(
                                math.sqrt(own), math.sqrt(pulled), peak[start + k], l1, root
                            )
                        if settle:
                            out = real(rules.group_crossed(own, l1, keep))
                            writes |= out > 0
                        if tiled:
                            for j in range(k * inner, (k + 1) * inner):
                                x[j], y[j], z[j], free[j] = out, back, code, keep
                    for line in range(start * inner, size if writes else 0, groups * inner):
                        for j in range(count * inner):
                            i = line + j
                            if tiled:
                                out, back, code, keep = x[j], y[j], z[j], free[j]
                            if slope:
                                grad[i] = out * w[i]
                            if steer:
                                grad[i], side[i] = rules.group_steer(
                                    grad[i], w[i], pull[i], out, back, code, keep, scale
                                )
                            if settle:
                                w[i] = select(out > 0, 0, w[i])
            numbers[2 + ticket] = total

    return kernel
