"""The Triton back end: one launch for all the tensors of a batch."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget

from torchprior.kernels import cuda_elements, cuda_groups, table
from torchprior.kernels.batch import SPACING, Call, Early, Op, Operands, wide_dtype
from torchprior.kernels.cuda_primitives import at, column, optional
from torchprior.kernels.table import BOTH, VALUE, TableBatch

_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}


@triton.jit
def _kernel(
    rows: tl.int64, programs: tl.int64, grads: tl.int64, results: tl.int64, scales: tl.int64, skips: tl.int64,
    multiplier: tl.float64, sign: tl.float64, noise: tl.int32, spacing: tl.int32, tensors: tl.int32, passes: tl.int32,
    GROUPED: tl.constexpr, INTERLEAVED: tl.constexpr, OP: tl.constexpr, REAL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Find this program's tensor, and unless that sits the step out, do its part.

    The int64s are addresses: of the table; of each program's row and number in it; of the gradients' addresses; of a
    value per program, or the sums of one pass over groups; and of a call's ``scale`` and ``skip``, or 0.
    """
    program = tl.program_id(0)
    index, number = tl.load(at(programs, tl.int32) + 2 * program), tl.load(at(programs, tl.int32) + 2 * program + 1)
    grad = tl.load(at(grads, tl.int64) + index, grads != 0, other=0)
    if ((grad != 0) | (grads == 0)) & (optional(skips, WIDE, 0) == 0):
        row, sums = at(rows, tl.int64) + column.COLUMNS * index, at(results, WIDE)
        factors = tl.full([], multiplier, WIDE), tl.full([], sign, WIDE) * optional(scales, WIDE, 1)
        given = row, number.to(tl.int64), grad, sums + program, sums
        if GROUPED:
            cuda_groups.sweep(*given, *factors, noise, spacing, tensors, passes, OP, REAL, WIDE, INTERLEAVED)
        else:
            cuda_elements.sweep(*given, *factors, noise, spacing, tensors, passes, OP, REAL, WIDE)


class Kind(NamedTuple):
    """All that a kernel is specialised on, besides its op."""

    dtype: torch.dtype
    grouped: bool
    interleaved: bool

    def constants(self, op: Op) -> dict[str, Any]:
        real, wide = _TYPES[self.dtype], _TYPES[wide_dtype(self.dtype)]
        return {"GROUPED": self.grouped, "INTERLEAVED": self.interleaved, "OP": op.name, "REAL": real, "WIDE": wide}

    def compile(self, op: Op, architecture: int) -> Any:
        signature = {each.name: "constexpr" if each.is_constexpr else each.annotation_type for each in _kernel.params}
        warps = cuda_groups.WARPS[self.interleaved] if self.grouped else cuda_elements.WARPS
        source = triton.compiler.ASTSource(_kernel, signature, self.constants(op))
        return triton.compile(source, GPUTarget("cuda", architecture, table.WARP), {"num_warps": warps})


def kernels_for(w: Tensor, item: Operands) -> dict[Op, Any]:
    """Return each kernel that a batch of such tensors may need. It raises if Triton cannot compile or load one."""
    kind = Kind(w.dtype, item.dim is not None, table.variant(w, item, table.WARP)[-1])
    ops = (Op.VALUE, Op.SLOPE, Op.DECAY)[: 2 if kind.grouped else 3] if item.memory is None else (Op.STEER, Op.SETTLE)
    return _loaded(w.device, kind, ops) if w.is_cuda else dict.fromkeys(ops, _kernel)  # for Triton's interpreter


@cache
def _loaded(device: torch.device, kind: Kind, ops: tuple[Op, ...]) -> dict[Op, Any]:
    major, minor = torch.cuda.get_device_capability(device)
    with ThreadPoolExecutor() as pool, torch.cuda.device(device):
        compiling = {op: pool.submit(kind.compile, op, 10 * major + minor) for op in ops}
        triton.runtime.driver.active.get_current_device()  # At first use, Triton runs a C compiler meanwhile.
        kernels = {op: each.result() for op, each in compiling.items()}
        for kernel in kernels.values():
            kernel[1, 1, 1]  # This loads it, and builds its launcher.
    return kernels


class TritonBatch(TableBatch):
    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        super().__init__(weights, items, table.WARP)
        kind = Kind(self.dtype, self.grouped, self.variant[-1])
        programs = (cuda_groups if kind.grouped else cuda_elements).programs
        counts = np.array([programs(row, kind.interleaved) for row in self.rows])
        rows = np.repeat(np.arange(len(counts)), counts)
        numbers = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        self._programs = torch.tensor(np.stack([rows, numbers], 1), dtype=torch.int32, device=self.device)
        self._tables, self._grid = (self.table.data_ptr(), self._programs.data_ptr()), (len(rows), 1, 1)
        self._tensors = sum(1 << cell for cell in compress((table.LOC, table.L1, table.L2, table.HELD), self.variant))
        self._sent: tuple = None, None, None
        kernels = kernels_for(weights[0], items[0]).items()
        self._runners = {op: (kernel[self._grid], tuple(kind.constants(op).values())) for op, kernel in kernels}

    def gradients(self, weights: Sequence[Tensor], multiplier: float, scale: Tensor, early: Early) -> list[Tensor]:
        return self.slopes(weights, multiplier, scale, None)

    def _launch(self, op: Op, call: Call, passes: tuple[int, ...] = BOTH, sums: Tensor | None = None) -> Any:
        stream = None
        if (index := self.device.index) is not None:
            if index != torch.cuda.current_device():
                with torch.cuda.device(index):
                    return self._launch(op, call, passes, sums)
            stream = triton.runtime.driver.active.get_current_stream(index)
        _, multiplier, _, pointers, scale, skip, dither = call
        sign, scales = (scale, None) if isinstance(scale, float) else (1.0, scale.to(self.device, self.wide))
        skips = None if skip is None else skip.to(self.device, self.wide)
        spacing = 1 if dither is None else SPACING.get(self.dtype, 1)
        is_total = op == VALUE and sums is None
        results = torch.empty(self._grid[0], dtype=self.wide, device=self.device) if is_total else sums
        tensors = self._send(pointers, stream) if pointers else None, results, scales, skips
        runner, constants = self._runners[op]
        runner(
            *self._tables,
            *[0 if tensor is None else tensor.data_ptr() for tensor in tensors],
            *(float(multiplier), sign, int((dither or 0) * spacing), spacing, self._tensors),
            sum(1 << each for each in passes),
            *constants,
            stream=stream,
        )
        return results.sum() if is_total and results is not None else 0.0

    def _send(self, pointers: Sequence[int], stream: int | None) -> Tensor:
        """Put addresses on the device, unless they are there from the last call. Pinned memory avoids a stall."""
        last, last_stream, sent = self._sent
        if pointers != last or stream != last_stream:
            host = torch.tensor(pointers, dtype=torch.int64, device="cpu", pin_memory=stream is not None)
            sent = host.to(self.device, non_blocking=True)
            self._sent = pointers, stream, sent
        return sent
