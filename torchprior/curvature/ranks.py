"""Sums over the ranks of data-parallel training."""

import torch
import torch.distributed as dist
from torch import Tensor


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def total(value: Tensor, model_device: torch.device) -> Tensor:
    """Add ``value`` up over all ranks, on a device that the process group serves."""
    # A group that was given no backend serves only the machine's accelerator, and calls its backend "undefined".
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    device = next((device for device in (value.device, model_device) if device.type in served), served[0])
    moved = value.to(device, copy=True)
    dist.all_reduce(moved)
    return moved.to(value.device)
