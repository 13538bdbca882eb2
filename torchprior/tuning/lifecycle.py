"""What the tuners that read the training data between epochs have in common."""

from torchprior.attachment import Priors, terms_of
from torchprior.core.terms import Terms, whole_number
from torchprior.model import sharding


def whole_terms(priors: Priors, tuner: str) -> Terms:
    """Return the state of ``priors``, unless the model is sharded."""
    terms = terms_of(priors)
    if any(map(sharding.is_sharded, [*terms.model.parameters(), *(term.param for term in terms)])):
        raise ValueError(f"{tuner} needs the whole model on each rank, and this one is sharded. Use DDP.")
    return terms


def schedule(epochs: int, updates: int, first: float, last: float) -> set[int]:
    """Return the epochs, from 1, after which to update: evenly from ``first`` to ``last``, as shares of the run."""
    epochs = whole_number("epochs", epochs)
    return {max(1, round(epochs * (first + (last - first) * i / (updates - 1)))) for i in range(updates)}
