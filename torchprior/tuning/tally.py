"""The labelled groups that a ``SparsityTuner`` counts, as one vector, and what each of them saves."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchprior.core.grouping import Grouping, groupings
from torchprior.core.terms import Terms
from torchprior.structure.channels import Channels
from torchprior.tuning import cutting
from torchprior.tuning.budget import ROUNDING, TOLERANCE, Budget


class Tally:
    """It refuses a target that is out of reach. ``places`` has each grouping's entries in the vector."""

    def __init__(self, terms: Terms, target: float, counting: str) -> None:
        live = cutting.live(terms)
        self.groupings = groupings(live)
        channels = channels_of(self.groupings[0]) if len(self.groupings) == 1 else None
        if any(term.labelled for term in live) and (plain := [term for term in live if not term.labelled]):
            raise ValueError(
                f"SparsityTuner cannot count the groups of groups= together with the weights of {plain[0].name!r}. "
                "Give each kind an attach() and a tuner of its own."
            )
        if channels is None and counting != "zeros":
            raise ValueError(
                f"counting={counting!r} needs to know what each group saves. Attach one GroupLaplacePrior with "
                "groups=channels and on=channels, where channels = Channels(model, example)."
            )
        if channels is None:
            counts = torch.tensor([each.shape[0] for each in self.groupings], device="cpu")
            families = torch.repeat_interleave(counts)
            self.places = torch.arange(len(families), device="cpu").split(counts.tolist())
        else:
            only: Any = self.groupings[0]
            families, self.places = channels._families, (only.labels.cpu(),)
        self._count = len(families)
        # A stated strength of 0 keeps a group.
        self.stated = self.collect(lambda each: each.common([term.stated_centre().strength for term in each.terms]))
        if channels is not None:
            self.stated *= self._is_whole(channels)
        if channels is None or counting == "zeros":
            self.budget, self.target = Budget(torch.sum, families, 0.0), round(target * self._count) / self._count
        else:
            self.budget, self.target = Budget(partial(channels._cost, counting=counting), families, TOLERANCE), target
        most = self.budget.share(self.budget.spare(self.stated.masked_fill(self.stated == 0, math.inf)))
        if most + self.budget.tolerance + ROUNDING < self.target:
            raise ValueError(
                f"A target of {target} is out of reach: at most {most:.1%} of the "
                f"{counting.replace('zeros', 'groups')} can go. Each layer keeps a group, and those stay that are "
                "pinned, frozen, left out by exclude= or given a strength of 0. Lower the target, or free more groups."
            )

    def collect(self, of: Callable[[Grouping], Tensor]) -> Tensor:
        """Join a vector from each grouping, in float64 on the CPU."""
        joined = torch.zeros(self._count, dtype=torch.float64, device="cpu")
        for own, grouping in zip(self.places, self.groupings, strict=True):
            joined[own] = of(grouping).cpu().double()
        return joined

    def _is_whole(self, channels: Channels) -> Tensor:
        """Mark the channels of which every reader is trained under the prior. Only those can go."""
        labels = torch.cat([each.flatten() for each in channels.values()])
        slices = self.collect(
            lambda each: each.sums(t.param.new_ones(t.group_shape(), dtype=torch.int64) for t in each.terms)
        )
        return slices == labels[labels >= 0].bincount()


def channels_of(grouping: Grouping) -> Channels | None:
    first = grouping.terms[0]
    groups = getattr(first.parts[first.centred].prior, "groups", None)
    return groups if isinstance(groups, Channels) else None
