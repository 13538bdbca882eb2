"""Makes the zeros rule forget a divergence that has been rolled back, as after a search for the learning rate.

The weights are restored then, but the rule's state is not. Nothing here waits for a device.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchprior.core.grouping import groupings
from torchprior.core.plan import Job, Plan
from torchprior.kernels.batch import Call, Memory
from torchprior.model import sharding

INTERVAL = 32  # steps between checks, each of which reads the gradients and their averages once
STALE = 4.0  # At a solution the pull is at most the strength, and on the way there about the gradient.
COLLAPSE = 10.0  # A peak this far above every present group would have all of them captured.


@torch.no_grad()
def restart_stale_averages(plan: Plan, job: Job, call: Call) -> None:
    """Restart the average of each tensor whose pull is far more than its gradient and its strength can explain."""
    found = [(item, grad) for item, grad in zip(job.batch.items, call.grads, strict=True) if grad is not None]
    if not found:
        return
    items, grads = zip(*found, strict=True)
    memories: list = [item.memory for item in items]
    each = torch._foreach_norm([*(m.pull for m in memories), *grads], dtype=job.batch.wide)
    norms = torch.stack([*each, *_strength_norms([item.l1 for item in items], memories, each[0].new_ones(()))])
    norms = norms if job.ranks is None else sharding.summed(job.ranks, norms.square()).sqrt()
    pull, gradient, strength = norms.view(3, -1)
    stale = pull > STALE * torch.add((gradient / call.scale).abs(), strength, alpha=call.multiplier)
    if stale.is_cpu and not stale.any():  # Asking would stall any other device.
        return
    torch._foreach_mul_([m.age for m in memories], (~stale).to(pull.dtype).unbind())
    if job.batch.grouped:
        lower_peaks(plan, job, stale.any())


def _strength_norms(strengths: list, memories: list[Memory], one: Tensor) -> Sequence[Tensor]:
    """Return for each tensor the norm of the strengths of all its groups. All are numbers, or all are tensors."""
    counts = [(m.pull if m.peak is None else m.peak).numel() for m in memories]
    if not isinstance(strengths[0], Tensor):
        return torch._foreach_mul(
            [one] * len(counts), [s * math.sqrt(n) for s, n in zip(strengths, counts, strict=True)]
        )
    repeats = [math.sqrt(n / max(s.numel(), 1)) for s, n in zip(strengths, counts, strict=True)]
    return torch._foreach_mul(torch._foreach_norm(strengths), repeats)


def lower_peaks(plan: Plan, job: Job, wanted: bool | Tensor = True) -> None:
    """Take a tensor's largest present group as the peak of all, where the weights are a fraction of what they were."""
    for grouping in groupings(plan.terms[row] for row in job.rows):
        for term, norms in zip(grouping.terms, grouping.spread(grouping.norms(), -1), strict=True):
            if (peak := term.remembered().peak) is not None and peak.numel():
                largest = norms.max()
                collapsed = ((peak * (norms >= 0)).max() > COLLAPSE * largest) & (largest > 0) & wanted
                peak.clamp_(max=torch.where(collapsed, largest, math.inf))
