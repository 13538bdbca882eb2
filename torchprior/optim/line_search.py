"""What ``penalty()`` is while the priors are bound: a value with no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchprior.core.penalty import Penalty


class BoundPenalty:
    def __init__(self, penalty: Penalty) -> None:
        self._penalty = penalty
        self._probes: list[Tensor] | None = None  # the values handed out in a line search's closure

    def __call__(self) -> Tensor:
        with torch.no_grad():
            value = self._penalty()
        if self._probes is not None and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._probes.append(value.requires_grad_())
        return value

    def evaluate(self, closure: Callable[[], Any]) -> Any:
        """Run a line search's closure. Its value must hold the penalty once, whether or not it adds it itself."""
        probes: list[Tensor] = []
        self._probes = probes
        try:
            loss = closure()
        finally:
            self._probes = None
        if loss is None:
            return None
        missing: Any = 1.0
        for probe in probes:
            share = probe.grad
            if share is None and getattr(loss, "requires_grad", False):
                (share,) = torch.autograd.grad(loss, probe, retain_graph=True, allow_unused=True)
            missing = missing if share is None else missing - share
        with torch.no_grad():
            return loss + missing * self._penalty()
