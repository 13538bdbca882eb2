"""Makes the zeros rule forget a divergence that has been rolled back, as after a search for the learning rate.

The weights are restored then, but the rule's state is not. Nothing here waits for a device.
"""

import math

import torch
from torch import Tensor

from torchprior.core.plan import Job, Plan
from torchprior.core.term import Term
from torchprior.kernels.batch import Call
from torchprior.model import sharding

INTERVAL = 32  # steps between checks, each of which reads the gradients and their averages once
STALE = 4.0  # At a solution the pull is at most the strength, and on the way there about the gradient.
COLLAPSE = 10.0  # A peak this far above every present group would have all of them captured.


def forget_divergence(plan: Plan, job: Job, call: Call, step: int) -> None:
    """Call this before the zeros rule runs ``job``."""
    if job.batch.grouped and plan.terms[job.rows[0]].version not in (None, call.weights[0]._version):
        for row in job.rows:  # Something else than a step has written the weights.
            _lower_peaks(plan.terms[row], True)
    if step % INTERVAL == 0:
        _restart_stale_averages(plan, job, call)


@torch.no_grad()
def _restart_stale_averages(plan: Plan, job: Job, call: Call) -> None:
    """Restart the average of each tensor whose pull is far more than its gradient and its strength can explain."""
    members = zip(job.rows, job.parts, call.grads, strict=True)
    found = [(plan.terms[row], part.strength, grad) for row, part, grad in members if grad is not None]
    if not found:
        return
    terms, strengths, grads = zip(*found, strict=True)
    pulls, ages = zip(*((term.memory.pull, term.memory.age) for term in terms), strict=True)
    counts = [term.sparse.groups.shape(pull.shape) for term, pull in zip(terms, pulls, strict=True)]
    norms: tuple = (
        torch._foreach_norm(pulls),
        torch._foreach_norm(grads, dtype=job.batch.wide),
        [_norm(strength, shape, ages[0]) for strength, shape in zip(strengths, counts, strict=True)],
    )
    pull, gradient, strength = sharding.summed(job.ranks, torch.stack(list(map(torch.stack, norms))).square()).sqrt()
    stale = pull > STALE * ((gradient / call.scale).abs() + call.multiplier * strength)
    torch._foreach_mul_(ages, (~stale).to(pull.dtype).unbind())
    for term, is_stale in zip(terms, stale, strict=True) if job.batch.grouped else ():
        _lower_peaks(term, is_stale)


def _norm(strength: float | Tensor, shape: list[int], like: Tensor) -> Tensor:
    if isinstance(strength, Tensor):
        return strength.expand(shape).norm()
    return like.new_full((), strength * math.sqrt(math.prod(shape)))


def _lower_peaks(term: Term, wanted: bool | Tensor) -> None:
    """Take the largest present group as the peak of all, where the weights are a fraction of what they were."""
    peak = term.remembered().peak
    if term.sparse and peak is not None and peak.numel():
        largest = term.sparse.groups.norms(term.distance()).max()
        collapsed = (peak.max() > COLLAPSE * largest) & (largest > 0) & wanted
        peak.clamp_(max=torch.where(collapsed, largest, math.inf))
