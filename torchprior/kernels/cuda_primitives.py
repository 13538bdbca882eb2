"""The rules and the table's columns as Triton sees them, and how its kernels read that table."""

import triton
import triton.language as tl
from triton.language import tensor as Value  # one number or many

from torchprior.kernels import rules as plain_rules
from torchprior.kernels import table

ALIGNMENT = tl.constexpr(16)  # bytes


@triton.jit
def _where(condition: Value, yes: Value, no: Value) -> Value:
    return tl.where(condition, yes, no)


@triton.jit
def _abs(x: Value) -> Value:
    return tl.abs(x)


@triton.jit
def _as_int(x: Value) -> Value:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _as_float(x: Value) -> Value:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def _like(x: Value, value: Value) -> Value:
    return tl.zeros_like(x) + value if isinstance(value, tl.constexpr) else tl.cast(value, x.dtype)


_SUPPLIED = {"where": _where, "like": _like, "abs": _abs, "as_int": _as_int, "as_float": _as_float}
rules = plain_rules.twin(plain_rules, triton.jit, tl.constexpr, **_SUPPLIED, tl=tl, Number=tl.tensor)
column = plain_rules.twin(table, triton.jit, tl.constexpr, tl=tl)


@triton.jit
def at(address: Value, KIND: tl.constexpr, ALIGNED: tl.constexpr = False) -> Value:
    """Return a pointer. Loads and stores can be 128 bits wide only through one that is known to be aligned."""
    pointer = address.to(tl.int64).to(tl.pointer_type(KIND))
    return tl.multiple_of(pointer, ALIGNMENT) if ALIGNED else pointer


@triton.jit
def optional(address: Value, KIND: tl.constexpr, default: tl.constexpr) -> Value:
    """Return the number at ``address``, or ``default`` if that is 0."""
    return tl.load(at(address, KIND), address != 0, other=default)


@triton.jit
def addresses(row: Value, grad: Value) -> Value:
    """Return a number that is a multiple of ``ALIGNMENT`` if the weights, the gradient and the state are aligned."""
    return grad | tl.load(row + column.WEIGHT) | tl.load(row + column.PULL) | tl.load(row + column.SIDE)


@triton.jit
def is_many(tensors: Value, COLUMN: tl.constexpr) -> Value:
    """Say whether an operand is a tensor, and not one number. ``tensors`` has a bit for each column."""
    return (tensors >> COLUMN) & 1 != 0


@triton.jit
def operand(
    row: Value, COLUMN: tl.constexpr, KIND: tl.constexpr, i: Value, live: Value, tensors: Value,
    ALIGNED: tl.constexpr = False,
) -> Value:  # fmt: skip
    """Return an operand's values at ``i``. A tensor and a number share this code, so a tuner never recompiles it."""
    address, many = tl.load(row + COLUMN), is_many(tensors, COLUMN)
    return tl.where(many, tl.load(at(address, KIND, ALIGNED) + i, live & many), tl.load(at(address, KIND)))


@triton.jit
def root(x: Value) -> Value:
    """Triton's plain root of a float32 is approximate, and takes denormal numbers for 0."""
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)
