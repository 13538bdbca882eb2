"""Reads a user's loader so that their own next epoch is the same as if we had not."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, Sampler, WeightedRandomSampler

from torchprior.curvature.inspection import draw_seed

INNER = ("base_dataloader", "batch_sampler", "sampler")  # The first is that of accelerate's wrappers.
EPOCH_COUNTERS = ("epoch", "iteration")  # They seed the order, and need not be the same in a resumed run.


def refuse_one_shot(loader: Any) -> None:
    if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
        raise TypeError(f"The loader is read many times: pass a DataLoader or a list, not {type(loader).__name__}.")


def length(loader: Any) -> int:
    """Return the number of batches that the loader claims, or 0."""
    try:
        return len(loader)
    except TypeError:
        return 0


def drops_last(loader: Iterable) -> bool:
    return any(getattr(part, "drop_last", False) for part in _parts(loader))


@contextmanager
def borrowed(loader: Iterable) -> Iterator[None]:
    """Make one pass over the loader cover the data set once, and afterwards put back all that it changed."""
    with ExitStack() as undo:
        for part in _parts(loader):
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                undo.callback(generator.set_state, generator.get_state())
                generator.manual_seed(draw_seed())
            if isinstance(part, DataLoader | Sampler):
                undo.callback(_restore, vars(part), dict(vars(part)))
                vars(part).update(_overrides(part))  # DataLoader refuses to have these set as attributes.
                vars(part).update({name: 0 for name in EPOCH_COUNTERS if isinstance(vars(part).get(name), int)})
        yield


def _overrides(part: DataLoader | Sampler) -> dict[str, Any]:
    if isinstance(part, DataLoader):
        # Persistent workers are seeded once, by whoever reads first, and their random state then runs on.
        return {"persistent_workers": False, "_iterator": None}
    if isinstance(part, RandomSampler):
        return {"_num_samples": None, "replacement": False}
    if isinstance(part, WeightedRandomSampler):
        return {"num_samples": len(part.weights)}
    return {}


def _restore(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(saved)


def _parts(loader: Any) -> list[Any]:
    """Return the loader and the samplers within it, each once."""
    parts = [loader]
    for part in parts:
        for name in INNER:
            if (inner := getattr(part, name, None)) is not None and not any(inner is known for known in parts):
                parts.append(inner)
    return parts
