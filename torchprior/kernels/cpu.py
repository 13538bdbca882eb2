"""The Numba back end: one call for all the tensors of a batch."""

import weakref
import zlib
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache
from torch import Tensor

from torchprior.kernels import cpu_loops, cpu_primitives, rules, table, threads
from torchprior.kernels.batch import SPACING, Call, Early, Op, Operands
from torchprior.kernels.table import BOTH, TableBatch

LARGE = 1 << 20  # elements in a batch


class Launch(NamedTuple):
    """A kernel and its arguments, laid out as ``cpu_loops`` describes. They are kept from one call to the next."""

    kernel: Any
    words: array
    address: int  # of the words
    numbers: array
    sums: array


class NumbaBatch(TableBatch):
    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        super().__init__(weights, items, table.SHORT)
        self._size = sum(w.numel() for w in weights)
        self._launches: dict[tuple, Launch] = {}
        self._last_scale = 1.0
        self._lent: dict[int, tuple[np.ndarray, weakref.ref]] = {}

    def value(self, weights: Sequence[Tensor], multiplier: float, early: "Early | None") -> Tensor:
        if early is None:
            total = self._launch(Op.VALUE, Call(weights, multiplier))
        else:  # The backward pass will most likely bring the scale that the last one brought.
            early[self] = scale, grads = self._last_scale, self._new_gradients(weights)
            total = self._launch(Op.SLOPE, Call(weights, multiplier, grads, list(map(Tensor.data_ptr, grads)), scale))
        return torch.scalar_tensor(total, dtype=self.wide, device=self.device)

    def gradients(self, weights: Sequence[Tensor], multiplier: float, scale: Tensor, early: Early) -> list[Tensor]:
        guessed, grads = early.pop(self, None) or (None, self._new_gradients(weights))
        self._last_scale = wanted = scale.item()
        if guessed != wanted:
            self._launch(Op.SLOPE, Call(weights, multiplier, grads, list(map(Tensor.data_ptr, grads)), wanted))
        return grads

    def _new_gradients(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Reuse the last call's memory where it has been let go: fresh pages cost more than the kernel does."""
        if self._size < LARGE:
            return super()._new_gradients(weights)
        grads, stored = [], torch.int16 if self.dtype == torch.bfloat16 else self.dtype  # NumPy has no bfloat16.
        for row, w in enumerate(weights):
            last = self._lent.pop(row, None)
            memory = last[0] if last and last[1]() is None else torch.empty_like(w, dtype=stored).numpy()
            loan = memory.view()  # It lives as long as any tensor that shares the memory.
            grad = torch.from_numpy(loan)
            grads.append(grad if stored == self.dtype else grad.view(self.dtype).data)
            self._lent[row] = memory, weakref.ref(loan)
        return grads

    def _launch(self, op: Op, call: Call, passes: tuple[int, ...] = BOTH, sums: Tensor | None = None) -> float:
        _, multiplier, _, pointers, scale, skip, dither = call
        if skip is not None and skip.tolist():
            return 0.0
        key = op, passes, threads.available() if self._size >= threads.GRAIN else 1
        # It is taken out while it runs, so that another thread would make its own.
        kernel, words, address, numbers, _ = kept = self._launches.pop(key, None) or self._new_launch(*key)
        factor: Any = scale if isinstance(scale, float) else scale.tolist()
        words[0], numbers[0], numbers[1] = 0, multiplier, factor
        if dither is not None and self.dtype in SPACING:
            numbers[2], numbers[3] = dither * SPACING[self.dtype], SPACING[self.dtype]
        if sums is not None:
            words[5] = sums.data_ptr()
        if pointers:
            words[6:] = array("q", pointers)
        if key[2] == 1:
            kernel.ctypes(address)
        else:
            threads.run(kernel, address, key[2])
        total = numbers[4] if key[2] == 1 else sum(numbers[4:])
        self._launches[key] = kept
        return total

    def _new_launch(self, op: Op, passes: tuple[int, ...], tickets: int) -> Launch:
        kernel = _kernel(op, self.dtype, passes if self.grouped else (), self.variant)
        numbers = array("d", [1.0, 1.0, 0.0, 1.0] + [0.0] * tickets)
        sums = array("d" if self.wide == torch.float64 else "f", [0]) * (3 * self.groups * (passes == BOTH))
        rows, addresses = len(self.items), (self.table.data_ptr(), numbers.buffer_info()[0], sums.buffer_info()[0])
        words = array("q", [0, tickets, rows, *addresses] + [0] * rows)
        return Launch(kernel, words, words.buffer_info()[0], numbers, sums)


@cache
def _kernel(op: Op, dtype: torch.dtype, passes: tuple[int, ...], variant: tuple[bool, ...]) -> Any:
    """Compile the loop over elements, or if there are ``passes`` those over groups."""
    many_loc, many_l1, many_l2, masked, tiled = variant
    over_groups = cpu_loops.reducing(op, dtype, tiled), cpu_loops.applying(op, dtype, many_l1, masked, tiled)
    loops = [over_groups[each] for each in passes] or [
        cpu_loops.elements(op, dtype, many_loc, many_l1, many_l2, masked)
    ]
    function = cpu_loops.over_rows(op, dtype, bool(passes), loops)
    # Numba's cache watches only the function's own file, and two processes that compile different closures
    # under one name can swap them. So each closure gets a name of its own, which covers the other sources.
    stamp = zlib.crc32(b"".join(Path(str(module.__file__)).read_bytes() for module in (rules, table, cpu_primitives)))
    function.__qualname__ = f"{op.name}_{str(dtype)[6:]}_{bytes(passes).hex()}_{bytes(variant).hex()}_{stamp:x}"
    signature = numba.void(numba.int64)
    for _ in range(2):
        try:
            return numba.cfunc(signature, cache=True, error_model="numpy")(function)
        except Exception:  # The cache is damaged, which can fail in any way, or there is nowhere to write one.
            with suppress(RuntimeError, OSError):
                FunctionCache(function).flush()
    return numba.cfunc(signature, error_model="numpy")(function)
