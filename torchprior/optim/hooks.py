"""The step hooks on one optimizer: they find the moment at which a prior must act, exactly once per step."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from torchprior.core.terms import Terms
from torchprior.optim import decays
from torchprior.optim.gradients import Mark
from torchprior.optim.optimizers import loss_scaling, reads_the_loss
from torchprior.optim.step import Stepper


class Hooks:
    """``steppers()`` gives the priors to apply. ``evaluate(closure)`` returns its loss with the penalty in it."""

    def __init__(
        self,
        terms: Terms,
        layers: list[Any],
        steppers: Callable[[], list[Stepper]],
        evaluate: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._terms, optimizer = terms, layers[-1]
        self._layers = [weakref.ref(layer) for layer in layers]
        self._steppers, self._evaluate = steppers, evaluate if reads_the_loss(optimizer) else None
        self._depth = 0  # how many calls of step() are open
        self._applied: list[Stepper] | None = None
        self._mark: Mark | None = None  # of one gradient, just after the priors' were added
        # The kernels work on raw memory, which torch.compile(optimizer.step) must not try to trace.
        self._apply_in_closure = torch.compiler.disable(self._apply)
        self.handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after)),
        ]

    def _before(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
        # An open step is either a subclass calling super().step(), or one that raised and so never closed.
        failed = self._depth > 0
        self._depth = open_steps(optimizer) if failed else 1
        if self._depth > 1:
            return None
        retry, self._applied = failed and self._applied is not None, None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._apply(optimizer, retry, kwargs.get("grad_scaler"))
            return None

        # Lightning runs backward inside the closure, so there are no gradients yet.
        def with_priors() -> Any:
            loss = closure() if self._evaluate is None else self._evaluate(closure)
            self._apply_in_closure(optimizer, retry, kwargs.get("grad_scaler"))
            return loss

        if len(args) > 1:
            return (args[0], with_priors, *args[2:]), kwargs
        return args, {**kwargs, "closure": with_priors}

    def _apply(self, optimizer: Optimizer, retry: bool, scaler: Any) -> None:
        steppers = self._steppers()
        if self._mark is not None and self._mark.is_unchanged():
            if retry or self._applied:
                self._applied = steppers  # This is still the same step, so the gradients are right as they are.
                return
            if self._mark.is_telling():
                raise RuntimeError(
                    "optimizer.step() was called again on gradients that already hold the bound priors', which "
                    "would count twice. Compute the gradients anew."
                )
        scale, skip = loss_scaling(optimizer, scaler)
        self._mark = None
        if self._terms.decays:
            decays.add(self._terms.decays, optimizer, scale)
        for stepper in steppers:
            self._mark = stepper.before(optimizer, scale, skip) or self._mark
        self._applied = steppers

    def _after(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
        self._depth = open_steps(optimizer) - 1 if self._depth > 1 else 0
        if self._depth > 0:
            return
        if self._applied is None:
            raise RuntimeError(
                f"{type(optimizer).__name__}.step() never called its closure, so the bound priors did not act. "
                "Call backward() yourself and step() without a closure."
            )
        for stepper in self._applied:
            if stepper.pending:
                stepper.after(self._layers)
        if self._applied:
            self._terms.count_step(self._applied[0].first)


def open_steps(optimizer: Optimizer) -> int:
    """Count the frames on the stack in which torch is running this optimizer's hooks and step.

    This reads torch's local variables. A test in ``tests/loops/test_loops.py`` fails if torch changes them.
    """
    count, frame, source = 0, inspect.currentframe(), inspect.getfile(Optimizer)
    while frame is not None:
        code = frame.f_code
        if code.co_filename == source and "wrapper" in code.co_name:
            count += frame.f_locals.get("self") is optimizer and "profile_name" in frame.f_locals
        frame = frame.f_back
    return count
