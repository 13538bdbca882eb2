"""One pass over the training data, which keeps a bounded sample that stands for all of its curvature."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torchprior.curvature.likelihood import Likelihood

Forward = Callable[[Any], tuple[Tensor, Tensor]]


class Kept(NamedTuple):
    """Examples from one batch. A batch that cannot be split is a single unit, with one entry in each tensor."""

    batch: Any
    size: int  # examples
    curvature: Tensor
    priority: Tensor


class Scan(NamedTuple):
    sample: list[tuple[Any, Tensor]]  # batches, with the weight of each unit in them
    targets: int
    examples: int
    batches: int
    fit: Tensor  # see Likelihood.fit


@torch.no_grad()
def scan(loader: Iterable, forward: Forward, likelihood: Likelihood, limit: int, chunk: int) -> Scan:
    """Keep about ``limit`` examples, in batches of up to ``chunk``; a ``chunk`` of 0 keeps batches whole.

    This is priority sampling: an example's chance grows with its curvature, and its weight undoes that. In a
    trained classifier a few hard examples hold nearly all the curvature.
    """
    kept: list[Kept] = []
    bar, fit = 0.0, torch.zeros(5, dtype=torch.float64)
    targets = examples = batches = held = 0
    for batch in loader:
        output, target = forward(batch)
        counted = likelihood.counted(output, target)
        targets, examples, batches = targets + int(counted.sum()), examples + len(output), batches + 1
        fit += likelihood.fit(output, target)
        traces = likelihood.traces(likelihood.diagonal(output)) * counted
        curvature = traces.reshape(len(output) if chunk else 1, -1).sum(1).cpu().double()
        kept.append(Kept(batch, len(output), curvature, curvature / (1 - torch.rand_like(curvature))))
        held += len(output)
        if held > 2 * limit + 1024:
            kept, bar = _thin(kept, limit, bar, chunk)
            held = sum(part.size for part in kept)
    kept, bar = _thin(kept, limit, bar, chunk)
    sample = [(part.batch, (bar / part.curvature).clamp(min=1)) for part in kept]
    return Scan(sample, targets, examples, batches, fit)


def _thin(kept: list[Kept], limit: int, bar: float, chunk: int) -> tuple[list[Kept], float]:
    """Raise the bar until no more than ``limit`` examples are above it, and drop the rest."""
    if not kept:
        return kept, bar
    priorities, order = torch.cat([part.priority for part in kept]).sort(descending=True)
    sizes = torch.ones(len(order)) if chunk else torch.tensor([part.size for part in kept])[order]
    fitting = max(1, int((sizes.cumsum(0) <= limit).sum()))
    bar = max(bar, float(priorities[fitting])) if fitting < len(order) else bar
    if not chunk:
        return [part for part in kept if part.priority > bar], bar
    alike: dict[Any, list] = {}
    for part in kept:
        leaves, layout = pytree.tree_flatten(part.batch)
        rows = (part.priority > bar).nonzero().flatten()
        columns = [tensor[rows] for tensor in (*leaves, part.curvature, part.priority)]
        alike.setdefault((str(layout), *(leaf.shape[1:] for leaf in leaves)), [layout]).append(columns)
    joined = []
    for layout, *parts in alike.values():
        pieces = (torch.cat(column).split(chunk) for column in zip(*parts, strict=True))
        for *leaves, curvature, priority in zip(*pieces, strict=True):
            if len(priority):
                joined.append(Kept(pytree.tree_unflatten(leaves, layout), len(priority), curvature, priority))
    return joined, bar


@torch.no_grad()
def can_split(batch: Any, forward: Forward) -> bool:
    """Say whether row ``i`` of the output comes from row ``i`` of each tensor in the batch, and nothing else."""
    output, _ = forward(batch)
    if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == output.shape[:1] for leaf in pytree.tree_leaves(batch)):
        return False
    rows = torch.arange(len(output) + 1).flip(0) % len(output)
    try:
        again, _ = forward(pytree.tree_map(lambda leaf: leaf[rows], batch))
    except (RuntimeError, ValueError, IndexError):  # The model needs this very batch size.
        return False
    return again.shape == output[rows].shape and bool((again - output[rows]).norm() <= 0.01 * output.norm())
