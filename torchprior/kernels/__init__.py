"""The rules, the back ends that run them, and the choice between those."""

import os
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability

from torchprior.kernels.batch import Batch, Operands, is_dense
from torchprior.kernels.eager import EagerBatch
from torchprior.kernels.eager_groups import EagerGroups
from torchprior.kernels.labelled import LabelledBatch
from torchprior.kernels.table import SHORT, WARP, variant

TORCH_OPS = "torch ops"
LONGEST_SLICE = 1 << 16  # One Triton program works through a slice, so a longer one would leave the GPU idle.


def back_end(w: Tensor, item: Operands) -> str:
    """Choose Numba where it applies, and torch ops elsewhere. Triton, untried on a GPU, must be asked for."""
    choice = os.environ.get("TORCHPRIOR_BACKEND", "")
    if choice not in ("", "eager", "triton"):
        raise ValueError(f"TORCHPRIOR_BACKEND may be 'eager', 'triton' or unset, got {choice!r}.")
    if choice == "eager" or type(w) is not Tensor or not is_dense(w) or w.dtype.itemsize == 1 or not w.numel():
        return TORCH_OPS
    if choice == "triton":
        return "Triton" if _suits_triton(w, item) else TORCH_OPS
    # Numba converts float16 by an instruction that comes with AVX2, if it compiles for this very processor.
    converts = w.dtype != torch.float16 or ("AVX" in get_cpu_capability() and "NUMBA_CPU_NAME" not in os.environ)
    return "Numba" if w.is_cpu and converts else TORCH_OPS


def _suits_triton(w: Tensor, item: Operands) -> bool:
    has_device = torch.version.hip is None if w.is_cuda else os.environ.get("TRITON_INTERPRET") == "1"
    return has_device and (item.dim is None or w.numel() <= LONGEST_SLICE * w.shape[item.dim])


def batch_key(w: Tensor, item: Operands) -> Hashable:
    """Tensors with equal keys can share a batch."""
    absent = (not isinstance(strength, Tensor) and strength == 0 for strength in (item.l1, item.l2))
    kind = item.memory is None, item.dim is None, w.numel() == 0, *absent
    name = back_end(w, item)
    return name, w.device, w.dtype, kind, variant(w, item, WARP if name == "Triton" else SHORT)


def make_batch(weights: Sequence[Tensor], items: Sequence[Operands]) -> Batch:
    """Return the batch for tensors with equal keys, or for labelled ones on one device."""
    if items[0].labels is None:
        return _uniform_batch(weights, items)
    alike: dict[Hashable, list[int]] = {}
    for row, (w, item) in enumerate(zip(weights, items, strict=True)):
        alike.setdefault(batch_key(w, item), []).append(row)
    batches: list = [
        (_uniform_batch([weights[r] for r in rows], [items[r] for r in rows]), rows) for rows in alike.values()
    ]
    return LabelledBatch(weights, items, batches)


def _uniform_batch(weights: Sequence[Tensor], items: Sequence[Operands]) -> Batch:
    name = back_end(weights[0], items[0])
    if name == "Numba":  # Numba and Triton are slow to import.
        from torchprior.kernels.cpu import NumbaBatch

        return NumbaBatch(weights, items)
    if name == "Triton":
        from torchprior.kernels.cuda import TritonBatch

        return TritonBatch(weights, items)
    return (EagerBatch if items[0].dim is None else EagerGroups)(weights, items)
