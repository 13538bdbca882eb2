"""Takes rows from batches and joins them. A batch is any nest of tensors."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torchprior.curvature.likelihood import SHAPE_ERRORS, Likelihood

Forward = Callable[[Any], tuple[Tensor, Tensor]]  # batch -> output, target
ROUNDING = 0.01  # Outputs may differ by this share between batch sizes, as they do in half precision.
TRIED_ROWS = 32  # are run again, to see whether they depend on the rest of their batch


def take(batch: Any, rows: Tensor) -> Any:
    return pytree.tree_map(lambda leaf: leaf[rows.to(leaf.device)], batch)


def join(batches: Iterable, most_rows: int | None) -> Iterator:
    """Join neighbours that have the same form, up to ``most_rows``, or not at all. Fewer passes cost less."""
    if most_rows is None:
        yield from batches
        return
    waiting: list[list[Tensor]] = []
    form: Any = None
    rows = 0
    for batch in batches:
        leaves, layout = pytree.tree_flatten(batch)
        new_form = layout, [leaf.shape[1:] for leaf in leaves]
        if waiting and (new_form != form or rows + len(leaves[0]) > most_rows):
            yield _joined(waiting, form[0])
            waiting, rows = [], 0
        waiting.append(leaves)
        form, rows = new_form, rows + len(leaves[0])
    if waiting:
        yield _joined(waiting, form[0])


def split(batch: Any, most_rows: int) -> list[Any]:
    """Cut a batch into even pieces."""
    leaves, layout = pytree.tree_flatten(batch)
    columns = [leaf.tensor_split(math.ceil(len(leaf) / most_rows)) for leaf in leaves]
    return [pytree.tree_unflatten(piece, layout) for piece in zip(*columns, strict=True)]


def _joined(batches: list[list[Tensor]], layout: pytree.TreeSpec) -> Any:
    leaves = batches[0] if len(batches) == 1 else [torch.cat(column) for column in zip(*batches, strict=True)]
    return pytree.tree_unflatten(leaves, layout)


@torch.no_grad()
def can_split(batch: Any, output: Tensor, forward: Forward, likelihood: Likelihood) -> bool:
    """Say whether row ``i`` of the output, and its loss, come from row ``i`` of each tensor and nothing else."""
    leaves = pytree.tree_leaves(batch)
    if 0 in likelihood.mixed or not all(
        torch.is_tensor(leaf) and leaf.shape[:1] == output.shape[:1] for leaf in leaves
    ):
        return False
    # Some rows in another order, and in a number that is not the batch's, so that no other size can pass for it.
    count = TRIED_ROWS if len(output) > TRIED_ROWS else len(output) + 1
    rows = torch.linspace(len(output), 0, count, device=output.device).long() % len(output)
    try:
        again, target = forward(take(batch, rows))
        likelihood.loss(again, target)
    except SHAPE_ERRORS:
        return False
    return again.shape == output[rows].shape and bool((again - output[rows]).norm() <= ROUNDING * output[rows].norm())
