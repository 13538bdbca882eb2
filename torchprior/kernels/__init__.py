"""The rules, the back ends that run them, and the choice between those."""

import os
from collections.abc import Hashable

import torch
from torch import Tensor

from torchprior.kernels.batch import Batch, Operands, is_dense
from torchprior.kernels.eager import EagerBatch
from torchprior.kernels.table import variant


def back_end(w: Tensor, item: Operands) -> type[Batch]:
    """Choose Numba where it applies, and torch ops elsewhere. Triton, untried on a GPU, must be asked for."""
    choice = os.environ.get("TORCHPRIOR_BACKEND", "")
    if choice not in ("", "eager", "triton"):
        raise ValueError(f"TORCHPRIOR_BACKEND may be 'eager', 'triton' or unset, got {choice!r}.")
    if choice == "eager" or type(w) is not Tensor or w.numel() == 0 or not is_dense(w):
        return EagerBatch
    if choice == "triton":
        if item.dim is not None or not (w.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
            return EagerBatch
        from torchprior.kernels.cuda import TritonBatch

        return TritonBatch
    if w.is_cpu and w.dtype in (torch.float32, torch.float64):
        from torchprior.kernels.cpu import NumbaBatch

        return NumbaBatch
    return EagerBatch


def batch_key(w: Tensor, item: Operands) -> Hashable:
    """Tensors with equal keys can share a batch."""
    return back_end(w, item), w.device, w.dtype, item.memory is None, item.dim is None, variant(w, item)
