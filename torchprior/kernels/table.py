"""The table of addresses through which one compiled kernel reaches all the tensors of a batch."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchprior.kernels.batch import Batch, Call, Op, Operands, laid_out_like

# The columns. LOC, L1 and L2 address one number, or a tensor laid out as the weights (or the groups) are.
WEIGHT, SIZE, LOC, L1, L2, PULL, SIDE, AGE, PEAK, GROUPS, INNER = range(11)
COLUMNS = 11
SHORT = 128  # Groups whose stretches of memory are shorter than this count as interleaved.


def variant(item: Operands) -> tuple[bool, ...]:
    """Return what kernels are specialised on: which of loc, l1 and l2 are tensors, and whether groups interleave."""
    groups, inner = (0, 0) if item.dim is None else _groups(item.weight, item.dim)
    interleaved = inner < SHORT and 0 < groups * inner < item.weight.numel()
    return *(isinstance(value, Tensor) for value in (item.loc, item.l1, item.l2)), interleaved


class TableBatch(Batch):
    """A batch whose kernel works on raw memory. It keeps alive everything that its table addresses."""

    def __init__(self, items: Sequence[Operands]) -> None:
        super().__init__(items)
        self.variant = variant(items[0])
        self._kept: list[Tensor] = []
        values = zip(
            self._addresses([item.loc for item in items], self.dtype),
            self._addresses([item.l1 for item in items], self.wide),
            self._addresses([item.l2 for item in items], self.wide),
            strict=True,
        )
        rows = []
        for item, addresses in zip(items, values, strict=True):
            w = item.weight
            memory = [0 if part is None else part.data_ptr() for part in item.memory or [None] * 4]
            groups = (0, 0) if item.dim is None else _groups(w, item.dim)
            rows.append([w.data_ptr(), w.numel(), *addresses, *memory, *groups])
        self.table = torch.tensor(rows, dtype=torch.int64, device=self.device)
        # One tensor's state stands for that of all: they are sent together.
        self._kept += [item.memory.pull for item in items[:1] if item.memory]
        self._kept_at = list(map(Tensor.data_ptr, self._kept))

    def is_in_place(self) -> bool:
        return list(map(Tensor.data_ptr, self._kept)) == self._kept_at

    def _addresses(self, values: Sequence[float | Tensor | None], dtype: torch.dtype) -> list[int]:
        tensors = [value for value in values if isinstance(value, Tensor)]
        if not tensors:
            numbers = torch.tensor([value or 0.0 for value in values], dtype=dtype, device=self.device)
            self._kept.append(numbers)
            return [numbers.data_ptr() + row * dtype.itemsize for row in range(len(values))]
        if self.grouped:
            tensors = [value.to(dtype).contiguous() for value in tensors]
        else:
            tensors = [laid_out_like(value, w, dtype) for value, w in zip(tensors, self.weights, strict=True)]
        self._kept += tensors
        return [value.data_ptr() for value in tensors]

    def run(self, op: Op, call: Call) -> float | Tensor:
        result = self._launch(op, call)
        if op > Op.SLOPE:
            written: Sequence = self.weights if op == Op.SETTLE else call.grads
            if 0 in call.pointers:
                written = [tensor for tensor, at in zip(written, call.pointers, strict=True) if at]
            increment_version(written)
        return result

    @abstractmethod
    def _launch(self, op: Op, call: Call) -> float | Tensor: ...


def _groups(w: Tensor, dim: int) -> tuple[int, int]:
    """View dense memory as (outer, groups, inner), and return the last two."""
    return w.shape[dim], w.stride(dim) if w.shape[dim] > 1 else w.numel()
