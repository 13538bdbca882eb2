"""What a back end is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchprior.kernels import rules


class Op(IntEnum):
    VALUE = 0  # Return the penalty.
    SLOPE = 1  # Write the penalty's gradient, times the scale, into the gradients. Only compiled back ends.
    DECAY = 2  # Before a step: add a smooth prior's gradient.
    STEER = 3  # Before a step: update the pull, add a sparse prior's subgradient and note the side.
    SETTLE = 4  # After a step: put at loc the weights that are held or crossed.


VALUE, DECAY, STEER, SETTLE = Op.VALUE, Op.DECAY, Op.STEER, Op.SETTLE  # An enum's members are slow to look up.


class Memory(NamedTuple):
    """The zeros rule's state for one tensor. ``pull`` and ``side`` lie in memory as the weights do."""

    pull: Tensor
    side: Tensor  # int8, meaningful only during a step
    age: Tensor  # 0-dim
    peak: Tensor | None  # one per group


class Operands(NamedTuple):
    """All that a kernel knows of a prior. Tensors broadcast to the weights; with a ``dim``, they are per group."""

    loc: float | Tensor = 0.0
    l1: float | Tensor = 0.0
    l2: float | Tensor = 0.0
    dim: int | None = None
    memory: Memory | None = None  # in the steps of a sparse prior
    held: Tensor | None = None  # true where a step must leave the weights at loc
    labels: Tensor | None = None  # the group of each slice along ``dim``, or -1, where slices make groups together


class Call(NamedTuple):
    """What changes from one call to the next."""

    weights: Sequence[Tensor]  # where and as they were when the batch was made
    multiplier: float
    grads: Sequence[Tensor | None] = ()  # laid out as the weights are; None leaves a tensor alone
    pointers: Sequence[int] = ()  # their addresses, or 0
    scale: float | Tensor = 1.0
    skip: Tensor | None = None  # when not 0, nothing may change
    dither: float | None = None  # from 0 to 1: where to round a half-precision gradient up, if not halfway

    def narrowed_to(self, rows: list[int]) -> "Call":
        """Return the call on only some of the tensors."""
        if len(rows) == len(self.weights):
            return self
        weights, multiplier, grads, pointers, scale, skip, dither = self
        pick = itemgetter(*rows) if len(rows) > 1 else itemgetter(slice(rows[0], rows[0] + 1))
        return Call(pick(weights), multiplier, grads and pick(grads), pointers and pick(pointers), scale, skip, dither)


Early: TypeAlias = "dict[Batch, tuple[float, list[Tensor]]]"  # what a value left for its gradients, and for which scale


class Batch(ABC):
    """Tensors of one device, dtype and kind of prior, prepared so that each call covers them all.

    It does not keep the weights, whose memory must be freed when the model moves.
    """

    def __init__(self, weights: Sequence[Tensor], items: Sequence[Operands]) -> None:
        self.items = items
        self.sparse, self.grouped = items[0].memory is not None, items[0].dim is not None
        self.labelled = items[0].labels is not None
        self.device, self.dtype, self.wide = weights[0].device, weights[0].dtype, wide_dtype(weights[0].dtype)
        self.addressed: list[Tensor] = []  # the priors' tensors whose addresses it holds, and which others may move

    def value(self, weights: Sequence[Tensor], multiplier: float, early: "Early | None") -> Tensor:
        """Return the penalty. A back end that gets the gradients in the same pass may leave them in ``early``."""
        return torch.as_tensor(self.run(Op.VALUE, Call(weights, multiplier)), dtype=self.wide, device=self.device)

    @abstractmethod
    def gradients(self, weights: Sequence[Tensor], multiplier: float, scale: Tensor, early: Early) -> list[Tensor]:
        """Return the penalty's gradient for each weight, times ``scale``, in memory that nothing else is using."""

    @abstractmethod
    def run(self, op: Op, call: Call) -> float | Tensor:
        """Carry out ``op`` and bump the version of what it wrote. Only ``Op.VALUE`` has a result."""


SPACING = {torch.bfloat16: 1 << 16, torch.float16: 1 << 13}  # between neighbours, in the bits of a float32


def narrowed(grad: Tensor, dtype: torch.dtype, dither: float | None) -> Tensor:
    """Round a gradient with the prior's in it to ``dtype``."""
    if dither is not None and dtype in SPACING:
        grad = rules.dithered(grad, int(dither * SPACING[dtype]), SPACING[dtype])
    return grad.to(dtype)


def is_capturing() -> bool:
    """Say whether a CUDA graph is being recorded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(w: Tensor) -> Tensor:
    """Return ``w`` in float32 at least: sums overflow in float16, and small terms vanish in bfloat16."""
    return w.to(torch.promote_types(w.dtype, torch.float32))


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Say whether each index lies at the same offset in both. The stride of a size-1 dimension is arbitrary."""
    if a.shape != b.shape:
        return False
    return all(x == y or size < 2 for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def is_dense(w: Tensor) -> bool:
    """Say whether the elements fill one stretch of memory, in any order."""
    return w.is_contiguous() or same_layout(w, torch.empty_like(w, device="meta"))


def laid_out_like(value: Tensor, w: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``value`` broadcast to ``w`` and laid out like it, copying only if it is not so already."""
    if value.dtype == dtype and value.device == w.device and same_layout(value, w):
        return value
    return torch.empty_like(w, dtype=dtype).copy_(value)
