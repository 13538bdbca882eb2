"""Collects gradients in a form that is safe to change in place."""

import ctypes
from collections.abc import Sequence
from operator import add, le
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from torchprior.core.grouping import share_a_group
from torchprior.core.plan import Plan
from torchprior.kernels.batch import same_layout
from torchprior.model import sharding

SAMPLE = 2048  # bytes: enough to hold an element that changes, and too few to cost anything


class Gradients:
    """The gradients of a plan's parameters: each laid out as its weights are, in memory of its own."""

    def __init__(self, plan: Plan, neighbours: Sequence[Tensor]) -> None:
        self.plan = plan
        own = set(map(id, plan.params))
        self._neighbours = [param for param in neighbours if id(param) not in own]
        self._layouts: list[tuple | None] = []  # of the gradients, when they were last found to be right
        self._apart: list[int] = []  # the addresses at which gradients were last seen not to overlap
        # The last layer's gradient is the least often 0.
        self._markable = [(param, _window(param)) for param in reversed(plan.params) if param.numel()]

    def collect(self) -> tuple[list[Tensor | None], list[int]]:
        """Return the gradients and their addresses."""
        params = self.plan.params
        grads: list = list(map(sharding.local_gradient, params)) if self.plan.sharded else [p.grad for p in params]
        try:
            pointers = list(map(Tensor.data_ptr, grads))
            usual = [(grad.stride(), grad.nbytes) for grad in grads] == self._layouts
        except (TypeError, RuntimeError):  # A gradient is None or sparse.
            usual = False
        if not usual:
            self._complete_groups(grads)
            grads = [None if grad is None else self._conform(row, grad) for row, grad in enumerate(grads)]
            pointers = [0 if grad is None else grad.data_ptr() for grad in grads]
            self._layouts = [None if grad is None else (grad.stride(), grad.nbytes) for grad in grads]
        others, everywhere = [], pointers
        if self._neighbours:
            others = [
                sharding.local(g) for p in self._neighbours if (g := p.grad) is not None and g.layout == torch.strided
            ]
            everywhere = pointers + list(map(Tensor.data_ptr, others))
        if everywhere != self._apart:
            shared = _overlapping(everywhere, self.plan.sizes + [grad.nbytes for grad in others])
            self._apart = [] if shared else everywhere.copy()
            for row in shared:
                if row < len(grads):
                    grads[row] = self._copy(row)
                    pointers[row] = grads[row].data_ptr()
        return grads, pointers

    def mark(self) -> "Mark | None":
        """Return a mark of one of the gradients that have just been collected."""
        for param, window in self._markable:
            if (grad := param.grad) is not None:
                return Mark(param, grad, window)
        return None

    def _complete_groups(self, grads: list) -> None:
        """Give zeros to a tensor with no gradient if it shares a group with one that has: a group steps as a whole."""
        terms = self.plan.terms
        for job in (job for job in self.plan.jobs if job.batch.labelled):
            stepping = [row for row in job.rows if grads[row] is not None]
            idle = [row for row in job.rows if grads[row] is None]
            for row in stepping:  # The list grows, since a tensor that joins may bring others.
                for other in [other for other in idle if share_a_group(terms[row], terms[other])]:
                    grads[other] = terms[other].param.grad = torch.zeros_like(terms[other].param)
                    idle.remove(other)
                    stepping.append(other)

    def _conform(self, row: int, grad: Tensor) -> Tensor:
        w, name = sharding.local(self.plan.params[row]), self.plan.terms[row].name
        if grad.layout != torch.strided:
            raise RuntimeError(
                f"{name!r} has a sparse gradient, and a prior's is dense. "
                "Build the layer with sparse=False, or leave it out with exclude=."
            )
        if (grad.dtype, grad.device, grad.shape) != (w.dtype, w.device, w.shape):
            raise RuntimeError(
                f"A bound prior needs a gradient like its parameter, but {name!r} is {w.dtype} {tuple(w.shape)} on "
                f"{w.device} and its gradient {grad.dtype} {tuple(grad.shape)} on {grad.device}. Use penalty()."
            )
        return grad if same_layout(grad, w) else self._copy(row)

    def _copy(self, row: int) -> Tensor:
        param = self.plan.params[row]
        assert param.grad is not None
        param.grad = torch.empty_like(param).copy_(param.grad)
        return sharding.local(param.grad)


class Mark:
    """Recognises a gradient that has not been written since. Writes through ``.data`` show only in its values."""

    __slots__ = ("_grad", "_param", "_sample", "_version")

    def __init__(self, param: Tensor, grad: Tensor, window: Any) -> None:
        increment_version(grad)  # A new gradient may get this one's id, but then not its version as well.
        self._param, self._grad, self._version, self._sample = param, id(grad), grad._version, _sample(grad, window)

    def is_unchanged(self) -> bool:
        grad = self._param.grad
        if grad is None or grad._version != self._version or id(grad) != self._grad:
            return False
        return _as_bytes(_sample(grad, _window(grad))) == _as_bytes(self._sample)

    def is_telling(self) -> bool:
        """Say whether new gradients would have changed the sample. Zeros may be written over zeros."""
        return any(_as_bytes(self._sample))


def _window(like: Tensor) -> Any:
    """Return the type that reads a sample of such a tensor from a CPU's memory, in a tenth of a torch op's time."""
    return ctypes.c_char * min(SAMPLE, like.nbytes) if like.is_cpu and type(like) in (Tensor, nn.Parameter) else None


def _sample(grad: Tensor, window: Any) -> bytes | Tensor:
    """Copy the start of a gradient's memory, without waiting for a device."""
    if window and type(grad) is Tensor:
        return window.from_address(grad.data_ptr()).raw
    grad = sharding.local(grad).detach()
    return grad.as_strided([min(SAMPLE // grad.itemsize, grad.numel())], [1]).clone()


def _as_bytes(sample: bytes | Tensor) -> bytes:
    return sample if isinstance(sample, bytes) else bytes(sample.view(torch.uint8).tolist())


def _overlapping(starts: list[int], sizes: list[int]) -> set[int]:
    """Return the rows whose stretch of memory meets another's. Autograd may give two parameters one buffer."""
    size_at = dict(zip(starts, sizes, strict=True))
    order = sorted(size_at)
    if len(order) == len(starts) and all(map(le, map(add, order, map(size_at.get, order)), order[1:])):
        return set()
    found: set[int] = set()
    reach = holder = 0
    for start, size, row in sorted(zip(starts, sizes, range(len(starts)), strict=True)):
        if start and size:
            if start < reach:
                found |= {holder, row}
            if start + size > reach:
                reach, holder = start + size, row
    return found
