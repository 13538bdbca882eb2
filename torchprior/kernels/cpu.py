"""The Numba back end: one call for all the float32 or float64 tensors of a batch."""

import zlib
from array import array
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from torch import Tensor

from torchprior.kernels import cpu_loops, rules, table, threads
from torchprior.kernels.batch import Call, Op, Operands
from torchprior.kernels.table import TableBatch


class NumbaBatch(TableBatch):
    def __init__(self, items: Sequence[Operands]) -> None:
        super().__init__(items)
        self._size = sum(w.numel() for w in self.weights)
        self._head = (len(items), self.table.data_ptr())
        self._real = np.float64 if self.dtype.itemsize == 8 else np.float32

    def _launch(self, op: Op, call: Call) -> float:
        if call.skip is not None and call.skip.tolist():
            return 0.0
        count = threads.threads_for(self._size)
        scale = call.scale.tolist() if isinstance(call.scale, Tensor) else call.scale
        numbers = array("d", (*call.gains, scale, *[0.0] * count))  # type: ignore[type-var]
        job = array("q", (0, count, *self._head, numbers.buffer_info()[0], *call.pointers))
        threads.run(_kernel(op, self._real, self.grouped, self.varying), job.buffer_info()[0], count)
        return sum(numbers[3:])


@cache
def _kernel(op: Op, real: Any, grouped: bool, varying: tuple[bool, ...]) -> Any:
    if grouped:
        function = cpu_loops.over_groups(op, real, varying[1])
    else:
        function = cpu_loops.over_elements(op, real, *varying)
    # Numba's cache watches only the function's own file, and two processes that compile different closures
    # under one name can swap them. So each closure gets a name of its own, which covers the other sources.
    stamp = zlib.crc32(b"".join(Path(str(module.__file__)).read_bytes() for module in (rules, table)))
    flags = "".join(str(int(flag)) for flag in (grouped, *varying))
    function.__qualname__ = f"{op.name}_{real.__name__}_{flags}_{stamp:x}"
    signature = numba.void(numba.int64)
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # There is nowhere to write a cache.
        return numba.cfunc(signature, error_model="numpy")(function)
