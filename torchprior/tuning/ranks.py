"""What the tuners refuse of distributed training."""

from torchprior.core.terms import Terms
from torchprior.model import sharding


def refuse_shards(terms: Terms, tuner: str) -> None:
    if any(map(sharding.is_sharded, [*terms.model.parameters(), *(term.param for term in terms)])):
        raise ValueError(f"{tuner} needs the whole model on each rank, and this one is sharded. Use DDP.")
