"""The table of addresses through which one compiled kernel reaches all the tensors of a batch."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchprior.kernels.batch import SETTLE, VALUE, Batch, Call, Op, Operands, laid_out_like

# The columns. LOC, L1, L2 and HELD address one number, or a tensor laid out as the weights (or the groups) are.
# FIRST is the number of groups in the rows above.
WEIGHT, SIZE, LOC, L1, L2, HELD, PULL, SIDE, AGE, PEAK, GROUPS, INNER, FIRST = range(13)
COLUMNS = 13
REDUCE, APPLY, BOTH = (0,), (1,), (0, 1)  # the passes over groups
# Groups whose stretches of memory are shorter than this count as interleaved: for Numba, and for Triton.
SHORT, WARP = 128, 32


def variant(w: Tensor, item: Operands, short: int) -> tuple[bool, ...]:
    """Return what kernels are specialised on: which operands are tensors, and whether groups interleave."""
    groups, inner = _groups(w, item.dim)
    interleaved = inner < short and 0 < groups * inner < w.numel()
    return *(isinstance(value, Tensor) for value in (item.loc, item.l1, item.l2, item.held)), interleaved


class TableBatch(Batch):
    """A batch whose kernel works on raw memory. It keeps alive the priors' tensors that its table addresses."""

    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands], short: int) -> None:
        super().__init__(weights, items)
        self.variant = variant(weights[0], items[0], short)
        self._numbers: list[Tensor] = []
        dtypes = {"loc": self.dtype, "l1": self.wide, "l2": self.wide, "held": torch.bool}
        columns = [self._addresses([getattr(item, name) for item in items], weights, dtypes[name]) for name in dtypes]
        self.rows: list[list[int]] = []
        self.groups = 0
        for w, item, *addresses in zip(weights, items, *columns, strict=True):
            memory = [0 if part is None else part.data_ptr() for part in item.memory or [None] * 4]
            self.rows.append([w.data_ptr(), w.numel(), *addresses, *memory, *_groups(w, item.dim), self.groups])
            self.groups += self.rows[-1][GROUPS]
        self.table = torch.tensor(self.rows, dtype=torch.int64, device=self.device)

    def _addresses(self, values: list, weights: Sequence[Tensor], dtype: torch.dtype) -> list[int]:
        if not isinstance(values[0], Tensor):
            numbers = torch.tensor([value or 0.0 for value in values], dtype=dtype, device=self.device)
            self._numbers.append(numbers)
            return [numbers.data_ptr() + row * dtype.itemsize for row in range(len(values))]
        if self.grouped:
            tensors = [value.to(dtype).contiguous() for value in values]
        else:
            tensors = [laid_out_like(value, w, dtype) for value, w in zip(values, weights, strict=True)]
        self.addressed += tensors
        return [value.data_ptr() for value in tensors]

    def run(self, op: Op, call: Call) -> float | Tensor:
        result = self._launch(op, call)
        if op != VALUE:
            self.mark_written(op, call)
        return result

    def reduce(self, op: Op, call: Call) -> Tensor:
        sums = torch.zeros(self.groups, 3, dtype=self.wide, device=self.device)
        self._launch(op, call, REDUCE, sums)
        return sums

    def apply(self, op: Op, call: Call, sums: Tensor) -> None:
        self._launch(op, call, APPLY, sums)
        self.mark_written(op, call)

    def slopes(self, weights: Sequence[Tensor], multiplier: float, scale: Tensor, sums: Tensor | None) -> list[Tensor]:
        grads = self._new_gradients(weights)
        call = Call(weights, multiplier, grads, list(map(Tensor.data_ptr, grads)), scale)
        self._launch(Op.SLOPE, call, BOTH if sums is None else APPLY, sums)
        return grads

    def _new_gradients(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return list(map(torch.empty_like, weights))

    def mark_written(self, op: Op, call: Call) -> None:
        written: Sequence = call.weights if op == SETTLE else call.grads
        if 0 in call.pointers:
            written = [tensor for tensor, at in zip(written, call.pointers, strict=True) if at]
        increment_version(written)

    @abstractmethod
    def _launch(self, op: Op, call: Call, passes: tuple[int, ...] = BOTH, sums: Tensor | None = None) -> float | Tensor:
        """Run the kernel. One pass over groups writes or reads ``sums``."""


def _groups(w: Tensor, dim: int | None) -> tuple[int, int]:
    """View dense memory as (outer, groups, inner), and return the last two."""
    return (0, 0) if dim is None else (w.shape[dim], w.stride(dim) if w.shape[dim] > 1 else w.numel())
