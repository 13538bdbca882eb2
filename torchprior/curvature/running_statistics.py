"""Brings batch normalisation's running statistics up to date for a measurement.

They lag behind the weights during training. In eval mode that adds errors which training does not see, and which
would pass for noise in the data.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn

from torchprior.curvature.objective import Objective
from torchprior.curvature.summed import Summed
from torchprior.kernels.batch import widened

MOST_ROWS = 1024  # They give each mean to within 3% of a standard deviation.


@contextmanager
def refreshed(objective: Objective, rows: int) -> Iterator[None]:
    """Use those of up to so many rows for a while, if they fit better. Where the layers are frozen they do not."""
    layers = [m for m in objective.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    layers = [layer for layer in layers if layer.running_mean is not None]
    with ExitStack() as undo:
        if layers:
            rows = min(rows, MOST_ROWS)
            each = min(objective.chunk or objective.batch_size, rows)
            batches = list(islice(objective.batches(each), math.ceil(rows / each)))
            before = _loss(objective, batches)
            for layer in layers:
                for name in ("running_mean", "running_var"):
                    undo.callback(setattr, layer, name, getattr(layer, name))
            _measure(objective, layers, batches)
            if not _loss(objective, batches) < before:
                undo.close()
        yield


@torch.no_grad()
def _loss(objective: Objective, batches: Sequence) -> float:
    return objective.totals(sum(Summed(objective, *objective.forward(batch)).loss for batch in batches))[0]


@torch.no_grad()
def _measure(objective: Objective, layers: Sequence[nn.Module], batches: Sequence) -> None:
    """Give each layer the moments of all that it has read so far, just before it runs. Later ones depend on them."""
    counts: Counter[nn.Module] = Counter()

    def take_in(layer: Any, args: tuple, kwargs: dict) -> None:
        x = widened(next(iter([*args, *kwargs.values()])))
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        counts[layer] += x.numel()
        if (earlier := 1 - x.numel() / counts[layer]) > 0:
            shift = layer.running_mean - mean
            variance += earlier * (layer.running_var - variance + (1 - earlier) * shift.square())
            mean += earlier * shift
        layer.running_mean, layer.running_var = mean.to(layer.running_mean), variance.to(layer.running_var)

    with ExitStack() as undo:
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(take_in, with_kwargs=True))
        for batch in batches:
            objective.forward(batch)
