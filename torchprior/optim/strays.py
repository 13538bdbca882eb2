"""Notices when the training is done by a stray optimizer: one that the priors are not bound to."""

import gc
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchprior.model import sharding
from torchprior.model.catalogue import Catalogue
from torchprior.optim.optimizers import parameters

# Optimizers may take turns. These are the steps in a row that a stray may take once the bound optimizer
GONE = 2  # no longer exists,
UNUSED = 16  # has never stepped,
IDLE = 128  # or has stepped before. That may be a long turn, so it gives only a warning.

# A finished run's watch lasts until Python collects its cycles, and dozens would slow every optimizer. So of one that
# trains other parameters, a watch soon hears only one step in so many. A prime keeps that out of step with any turns.
RARELY = 61

_WATCHES: list["Watch"] = []


class Watch:
    """Watches over the parameters of one bound optimizer. It keeps nothing alive."""

    def __init__(self, optimizer: Optimizer, priors: Any, model: nn.Module) -> None:
        self.optimizer, self._priors, self._model = weakref.ref(optimizer), weakref.ref(priors), weakref.ref(model)
        self.names: set[str] = set()  # of the parameters to which this optimizer applies a prior
        self._stepped = False
        self._strays: Counter[int] = Counter()  # each one's steps since the bound optimizer's last, by its id
        self._quiet_until = GONE  # A turn of fewer steps has been looked at before.
        self._size: float | None = None
        self.unrelated: Callable[[], Optimizer | None] = _nothing

    def start(self) -> None:
        _listen()
        _WATCHES.append(self)

    def end(self) -> None:
        if self in _WATCHES:
            _WATCHES.remove(self)

    def covered(self) -> list[Tensor]:
        """Look the parameters up by name, since sharding puts new ones in their places."""
        model = self._model()
        entries = () if model is None else Catalogue(model).entries.values()
        return [entry.param for entry in entries if not self.names.isdisjoint(entry.names + entry.used_names)]

    def notice(self, optimizer: Optimizer) -> None:
        if optimizer is self.optimizer():
            self._stepped, self.unrelated = True, _nothing
            self._strays.clear()
        elif self._is_over():
            self.end()
        elif getattr(self._priors(), "multiplier", 1):
            steps = self._strays[id(optimizer)] + 1
            due = self._quiet_until if self.optimizer() is not None else GONE
            if steps >= due and steps.bit_count() == 1:  # Looking is slow, so do it ever more rarely.
                self._look(optimizer, steps)
            self._strays[id(optimizer)] = steps

    def _is_over(self) -> bool:
        """Say whether the user has let go of the model, or of priors and an optimizer that have done their work."""
        return self._model() is None or (self._stepped and self._priors() is None and self.optimizer() is None)

    def _look(self, stray: Optimizer, steps: int) -> None:
        if not self._is_trained_by(stray):
            if steps >= UNUSED and self._size is None:
                self.unrelated = weakref.ref(stray)
            return
        gc.collect()  # A reference cycle can keep a dropped optimizer, or dropped priors, in being.
        if self._is_over():
            return
        cause = f"This {type(stray).__name__} keeps stepping parameters that have bound priors, but the bound optimizer"
        way_out = (
            "Bind the optimizer that does the training. DeepSpeed steps copies of the weights, so there use "
            "priors.penalty(). To train without the priors, call remove() on the handle or set priors.multiplier = 0."
        )
        if self.optimizer() is None or (not self._stepped and steps >= UNUSED):
            fate = "is gone" if self.optimizer() is None else "has never stepped"
            if self._priors() is None:
                self.end()  # Nothing is left on which the user could undo the binding.
            raise RuntimeError(f"{cause} {fate}, so the priors are not acting. {way_out}")
        self._quiet_until = 2 * steps
        if steps == IDLE:
            warnings.warn(f"{cause} has paused for {IDLE} steps, and the priors with it. {way_out}", stacklevel=1)

    def _is_trained_by(self, stray: Optimizer) -> bool:
        covered, held = self.covered(), parameters(stray)
        if covered and not any(isinstance(param, nn.Parameter) for param in held):
            # These may be master copies. Then the weights change, though no optimizer holds them.
            before, self._size = self._size, float(sharding.local(covered[0]).detach().float().norm())
            return before not in (None, self._size)
        own = (param for watch in _WATCHES if watch.optimizer() is stray for param in watch.covered())
        return bool(set(covered) & set(held).difference(own))


def _nothing() -> None:
    return None


@cache
def _listen() -> None:
    steps = count()

    def before_any_step(optimizer: Optimizer, *_: Any) -> None:
        is_due = next(steps) % RARELY == 0
        for watch in _WATCHES.copy():
            if is_due or watch.unrelated() is not optimizer:
                watch.notice(optimizer)

    register_optimizer_step_pre_hook(torch.compiler.disable(before_any_step))
