"""What ``penalty()`` is while the priors are bound: a value with no gradient, whose use is watched."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchprior.penalty import Penalty


class BoundPenalty:
    def __init__(self, penalty: Penalty) -> None:
        self._penalty = penalty
        self.calls = 0  # since a bound optimizer last stepped
        self._idle: list[Tensor] = []  # a few of those calls' values
        self._probes: list[Tensor] | None = None  # the values handed out in a line search's closure

    def __call__(self) -> Tensor:
        with torch.no_grad():
            value = self._penalty()
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            if self._probes is None:
                self._notice_idling(value)
            else:
                self._probes.append(value.requires_grad_())
        return value

    def _notice_idling(self, value: Tensor) -> None:
        # Accumulation also gives many calls between steps, but it leaves the weights as they are. Comparing
        # values waits for the device, so it is done ever more rarely.
        self.calls += 1
        if self.calls & (self.calls - 1) == 0 and (multiplier := self._penalty.attached.multiplier):
            self._idle = [*(self._idle[-2:] if self.calls > 1 else []), value / multiplier]
            if self.calls >= 8 and len(self._idle) == 3 and not any(map(_close, self._idle, self._idle[1:])):
                warnings.warn(
                    "The weights keep changing, but the optimizer that these priors are bound to does not step, "
                    "and a bound penalty() has no gradient: the priors are not acting. Bind the new optimizer.",
                    stacklevel=4,
                )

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


def _close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=4 * torch.finfo(a.dtype).eps, atol=0, equal_nan=True)
