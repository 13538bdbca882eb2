"""One pass over the training data, which keeps a bounded sample that stands for all of its curvature."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchprior.curvature.batches import Forward, join, take
from torchprior.curvature.likelihood import Likelihood

SPARE_ROWS = 1024  # held beyond twice the sample, so that a small one is not thinned after every batch


class Examples(NamedTuple):
    """Those kept from one batch. The tensors have an entry for each, or one for them all."""

    batch: Any
    traces: Tensor  # the curvature that it stands for
    copies: Tensor  # the number of examples like it that it stands for


class Scan(NamedTuple):
    sample: list[Examples]
    terms: float  # unmasked, in all that was read
    loss: float  # summed over them
    share: float  # of the examples that are in the sample


class _Candidates(NamedTuple):
    batch: Any
    traces: Tensor
    priorities: Tensor
    rows: Tensor  # in each entry


@torch.no_grad()
def scan(batches: Iterable, forward: Forward, likelihood: Likelihood, limit: int, chunk: int | None) -> Scan:
    """Keep about ``limit`` examples in batches of up to ``chunk``, or without one in their own batches.

    This is priority sampling: an example's chance grows with its curvature, and its weight undoes that. In a
    trained classifier a few hard examples hold nearly all the curvature.
    """
    kept: list[_Candidates] = []
    bar, held, rows_read = 0.0, 0, 0
    all_terms = loss = 0.0
    for batch in join(batches, chunk):
        output, target = forward(batch)
        at, hessian = likelihood.derivatives(output, target)
        terms = likelihood.counts(at, hessian).unmasked
        if not terms and output.isfinite().all():  # The loss is a mean of nothing.
            continue
        all_terms, loss = all_terms + terms, loss + terms * float(at.value)
        traces = terms * hessian.diagonal.reshape(len(output) if chunk else 1, -1).sum(1).cpu().double()
        rows = torch.full_like(traces, len(output) // len(traces))
        kept.append(_Candidates(batch, traces, traces / (1 - torch.rand_like(traces)), rows))
        held, rows_read = held + len(output), rows_read + len(output)
        if held > 2 * limit + SPARE_ROWS:
            (kept, bar), held = _thin(kept, limit, bar, chunk), limit
    kept, bar = _thin(kept, limit, bar, chunk)
    share = sum(float(each.rows.sum()) for each in kept) / rows_read if bar else 1.0
    sample = [Examples(each.batch, each.traces.clamp(min=bar), (bar / each.traces).clamp(min=1)) for each in kept]
    return Scan(sample, all_terms, loss, share)


def _thin(kept: list[_Candidates], limit: int, bar: float, chunk: int | None) -> tuple[list[_Candidates], float]:
    """Raise the bar until no more than ``limit`` examples are above it, and drop the rest."""
    if not kept:
        return kept, bar
    priorities, order = torch.cat([each.priorities for each in kept]).nan_to_num(0).sort(descending=True)
    fitting = max(1, int((torch.cat([each.rows for each in kept])[order].cumsum(0) <= limit).sum()))
    if fitting < len(order):
        bar = max(bar, float(priorities[fitting]))
    if priorities[-1] > bar:
        return kept, bar
    kept = [each for each in kept if (each.priorities > bar).any()]
    if not chunk:
        return kept, bar
    thinned = (take(each, (each.priorities > bar).nonzero().flatten()) for each in kept)
    return list(join(thinned, chunk)), bar
