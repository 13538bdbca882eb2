"""What the Numba loops need of the machine, and the rules made known to Numba."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from torchprior.kernels import rules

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
def scratch(_: Any, kind: Any) -> Any:
    """Return a pointer to room for ``TILE`` numbers on the stack."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(context.get_data_type(kind.instance_type), TILE)

    return types.CPointer(kind.instance_type)(kind), emit


@intrinsic
def _where(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    kind = max(each for each in (yes, no) if isinstance(each, types.Float))
    return kind(types.boolean, kind, kind), lambda c, builder, _, args: builder.select(*args)


@intrinsic
def _like(_: Any, x: Any, value: Any) -> Any:
    return x(x, x), lambda c, builder, _, args: args[1]


@intrinsic
def _as_int(_: Any, x: Any) -> Any:
    return types.int32(types.float32), lambda c, builder, _, args: builder.bitcast(args[0], ir.IntType(32))


@intrinsic
def _as_float(_: Any, x: Any) -> Any:
    return types.float32(types.int32), lambda c, builder, _, args: builder.bitcast(args[0], ir.FloatType())


@intrinsic
def _from_float16(_: Any, bits: Any) -> Any:
    return types.float32(bits), lambda c, b, _, args: b.fpext(b.bitcast(args[0], ir.HalfType()), ir.FloatType())


@intrinsic
def _to_float16(_: Any, x: Any) -> Any:
    return types.int16(types.float32), lambda c, b, _, args: b.bitcast(
        b.fptrunc(args[0], ir.HalfType()), ir.IntType(16)
    )


def _to_bfloat16(x: Any) -> Any:
    """Round to the nearest, and on a tie to the even one."""
    return _as_int(rules.dithered(x, 0x7FFF + ((_as_int(x) >> 16) & 1), 1 << 16)) >> 16


def inlined(function: Callable) -> Any:
    return register_jitable(error_model="numpy", forceinline=True)(function)


# For each dtype: the type in memory, the type to compute in, and the ways from the first to the second and back.
FORMATS: dict[torch.dtype, tuple[Any, ...]] = {
    torch.float64: (np.float64, np.float64, np.float64, np.float64),
    torch.float32: (np.float32, np.float32, np.float32, np.float32),
    torch.float16: (np.int16, np.float32, _from_float16, _to_float16),
    torch.bfloat16: (np.int16, np.float32, inlined(lambda bits: _as_float(bits << 16)), inlined(_to_bfloat16)),
}

_SUPPLIED = {
    "where": lambda condition, yes, no: lambda condition, yes, no: _where(condition, yes, no),
    "like": lambda x, value: lambda x, value: _like(x, value),
    "as_int": lambda x: lambda x: _as_int(x),
    "as_float": lambda x: lambda x: _as_float(x),
}
for _name, _rule in inspect.getmembers(rules, inspect.isfunction):
    if _name in _SUPPLIED:
        overload(_rule, strict=False)(_SUPPLIED[_name])
    elif _rule is not rules.twin:
        inlined(_rule)
