"""The Numba back end: one call for all the float32 or float64 tensors of a batch."""

import weakref
import zlib
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache
from torch import Tensor

from torchprior.kernels import cpu_loops, rules, table, threads
from torchprior.kernels.batch import Call, Op, Operands
from torchprior.kernels.table import TableBatch

LARGE = 1 << 20  # elements in a batch


class NumbaBatch(TableBatch):
    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        super().__init__(weights, items)
        self._size = sum(w.numel() for w in weights)
        self._head = (len(items), self.table.data_ptr())
        self._kernels: dict[Op, Any] = {}
        self._lent: dict[int, tuple[np.ndarray, weakref.ref]] = {}

    def new_gradients(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Reuse the last call's memory where it has been let go: fresh pages cost more than the kernel does."""
        if self._size < LARGE:
            return super().new_gradients(weights)
        grads = []
        for row, w in enumerate(weights):
            last = self._lent.pop(row, None)
            memory = last[0] if last and last[1]() is None else torch.empty_like(w).numpy()
            loan = memory.view()  # It lives as long as any tensor that shares the memory.
            grads.append(torch.from_numpy(loan))
            self._lent[row] = memory, weakref.ref(loan)
        return grads

    def _launch(self, op: Op, call: Call) -> float:
        _, multiplier, _, pointers, scale, skip, _ = call
        if skip is not None and skip.tolist():
            return 0.0
        if (kernel := self._kernels.get(op)) is None:
            kernel = self._kernels[op] = _kernel(op, self.dtype, self.grouped, self.variant)
        count = threads.threads_for(self._size)
        factor: Any = scale if isinstance(scale, float) else scale.tolist()
        numbers = array("d", [multiplier, factor] + [0.0] * count)
        job = array("q", [0, count, *self._head, numbers.buffer_info()[0], *pointers])
        threads.run(kernel, job.buffer_info()[0], count)
        return sum(numbers[2:])


@cache
def _kernel(op: Op, dtype: torch.dtype, grouped: bool, variant: tuple[bool, ...]) -> Any:
    real = np.float64 if dtype == torch.float64 else np.float32
    many_loc, many_l1, many_l2, masked, interleaved = variant
    if grouped:
        function = cpu_loops.over_groups(op, real, many_l1, masked, interleaved)
    else:
        function = cpu_loops.over_elements(op, real, many_loc, many_l1, many_l2, masked)
    # Numba's cache watches only the function's own file, and two processes that compile different closures
    # under one name can swap them. So each closure gets a name of its own, which covers the other sources.
    stamp = zlib.crc32(b"".join(Path(str(module.__file__)).read_bytes() for module in (rules, table)))
    flags = "".join(str(int(flag)) for flag in (grouped, *variant))
    function.__qualname__ = f"{op.name}_{real.__name__}_{flags}_{stamp:x}"
    signature = numba.void(numba.int64)
    for _ in range(2):
        try:
            return numba.cfunc(signature, cache=True, error_model="numpy")(function)
        except Exception:  # The cache is damaged, which can fail in any way, or there is nowhere to write one.
            with suppress(RuntimeError, OSError):
                FunctionCache(function).flush()
    return numba.cfunc(signature, error_model="numpy")(function)
