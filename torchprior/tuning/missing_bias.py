"""Finds the inputs that a network keeps in place of a bias, which its first layer lacks.

Many useless inputs together have a nearly constant size, and a network can use that size as it would a bias. Taking
them out then raises the loss, so they pass the other tests. But any random values would serve as well.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchprior.curvature import summed
from torchprior.curvature.objective import Objective
from torchprior.tuning import removal
from torchprior.tuning.candidates import Candidates, Verdict
from torchprior.tuning.centring import Means
from torchprior.tuning.leftovers import Leftovers
from torchprior.tuning.reading import Reads, Swap

# Such inputs have had no strength, and so have learned some noise by heart. Shuffling them was seen to cost up to three
# times their thresholds. What costs more than this many times holds a real effect.
BY_HEART = 5.0
MOST_ROUNDS = 8  # of each of the two searches. A round is a forward pass over the data.


def stand_ins(
    objective: Objective, candidates: Candidates, left: Leftovers, verdict: Verdict, needed: Tensor, means: Means
) -> Tensor:
    """Mark such groups among those that are kept. ``needed`` is the chi-square that each had to exceed."""
    suspects = verdict.kept & ~candidates.exempt & left.reading_only(left.varying_columns(but=means))
    for _ in range(MOST_ROUNDS):  # Without the suspects, the errors can depend only on those of them that matter.
        if not suspects.any():
            return suspects
        errors = removal.leftovers(objective, candidates, suspects | ~verdict.kept, means)
        cleared = suspects & errors.judge(~suspects, by_size_too=True).kept
        suspects = suspects & ~cleared
        if not cleared.any():
            break
    numbers = torch.arange(len(suspects), device=suspects.device)
    for _ in range(MOST_ROUNDS):  # That test sees only a sample, and little of an image or a sequence.
        if not suspects.any():
            break
        columns = left.columns(suspects)
        swaps = None, left.swap(columns, at_random=True), left.swap(columns, at_random=False)
        fitted, shuffled, at_means = _losses(objective, candidates, swaps)
        if shuffled - fitted < BY_HEART * float(objective.mean(needed[suspects].sum())):
            return suspects & (shuffled < at_means)
        strongest = numbers == (suspects * verdict.scores / verdict.thresholds).argmax()
        suspects = suspects & left.reading_only(~left.columns(strongest))
    return torch.zeros_like(suspects)


@torch.no_grad()
def _losses(objective: Objective, candidates: Candidates, swaps: Sequence[Swap | None]) -> list[float]:
    def loss(batch: object, swap: Swap | None) -> float:
        with Reads(candidates, swap):
            output, target = objective.forward(batch)
        return summed.Summed(objective, output, target).loss

    rows = [[loss(batch, swap) for swap in swaps] for batch in objective.batches(int(objective.rows))]
    return objective.totals(*map(sum, zip(*rows, strict=True)))
