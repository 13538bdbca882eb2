"""What the tuners need of data-parallel training."""

import torch.distributed as dist
from torch import Tensor

from torchprior.core.terms import Terms
from torchprior.model import sharding


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def total(value: Tensor) -> Tensor:
    """Add ``value`` up over all ranks."""
    if count() == 1:
        return value
    moved = value.to("cuda" if dist.get_backend() == "nccl" else value.device, copy=True)
    dist.all_reduce(moved)
    return moved.to(value.device)


def refuse_shards(attached: Terms, tuner: str) -> None:
    if any(map(sharding.is_sharded, [*attached.model.parameters(), *(term.param for term in attached)])):
        raise ValueError(f"{tuner} needs the whole model on each rank, and this one is sharded. Use DDP.")
