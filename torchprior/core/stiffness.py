"""Warns when SGD is about to diverge on a posterior in ``penalty()``, which cannot shorten steps as ``bind`` does."""

import warnings
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchprior.core.term import linked
from torchprior.core.terms import Terms
from torchprior.priors.posterior import Share, precision_of

# Calls of penalty() between looks, after the first few. It is odd, since every second call may be only for a log.
INTERVAL = 31
_IN_GRADIENTS: "weakref.WeakSet[Terms]" = weakref.WeakSet()  # since the last step of any optimizer that holds them


def watch(terms: Terms, penalty: Tensor) -> None:
    """Look at the step that follows the backward pass through ``penalty``."""
    _listen()
    penalty.register_hook(lambda _: _IN_GRADIENTS.add(terms))


@cache
def _listen() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_any_step))


def _before_any_step(optimizer: Optimizer, *_: Any) -> None:
    for terms in list(_IN_GRADIENTS):
        groups = {param: group for group in optimizer.param_groups for param in group["params"]}
        if held := [term for term in terms.live() if term.param in groups]:
            _IN_GRADIENTS.discard(terms)
        if not isinstance(optimizer, SGD):
            continue
        for members, parts in linked((t, part) for t in held for part in t.placed() if isinstance(part, Share)):
            curvature = terms.multiplier * parts[0].strength * precision_of(parts, members[0].param).largest
            if curvature > max(_most_curvature(groups[term.param]) for term in members):
                warnings.warn(
                    f"The posterior on {members[0].name!r} is too stiff for SGD at this rate, which will diverge. Use "
                    "priors.bind(optimizer) in place of penalty(): it shortens the steps that would overshoot.",
                    stacklevel=1,
                )
                break


def _most_curvature(group: dict[str, Any]) -> float:
    """Return the curvature above which SGD's oscillations grow."""
    momentum, rate = group["momentum"], float(group["lr"]) * (1 - group["dampening"])
    return 2 * (1 + momentum) / (1 + 2 * momentum * group["nesterov"]) / rate if rate else torch.inf
