"""The training loop of the example models."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

import torchprior
from torchprior.experiments import UserError, building
from torchprior.experiments.config import MAX_STEPS, Config
from torchprior.experiments.data import Split

AnyTuner: TypeAlias = torchprior.EvidenceTuner | torchprior.SparsityTuner | torchprior.SelectionTuner

DIVERGED = 1e6  # The loss of standardised data starts near 1.
TINY = 10**7  # multiply-adds in a batch's forward pass. Below this, a second thread saves less than it waits.


class Run:
    """One model in training. With ``decayed``, ``weight_decay`` acts on the parameters of those names alone."""

    def __init__(self, config: Config, split: Split, decayed: list[str] | None = None) -> None:
        self.config, self.split, training = config, split, config.training
        self.steps = training.epochs * math.ceil(len(split.x) / training.batch_size)
        if self.steps > MAX_STEPS:
            raise UserError(
                f"training.epochs and batch_size give {self.steps:,} steps, and the limit is {MAX_STEPS:,}."
            )
        self.loss_fn: Any = functional.mse_loss if split.regression else functional.cross_entropy
        self.model = building.model_for(config, split)
        named = dict(self.model.named_parameters())
        groups: list[dict] = [{"params": [named.pop(name) for name in decayed or list(named)]}]
        groups += [{"params": list(named.values()), "weight_decay": 0}] if named else []
        self.optimizer = building.optimizer_for(training, groups)
        self.priors = building.priors_for(config, self.model, split)
        self.order = torch.Generator().manual_seed(config.seed)
        self.history: list[dict[str, float]] = []
        try:
            if self.priors is not None and training.apply == "bind":
                self.priors.bind(self.optimizer)
            elif self.priors is not None and training.weight_decay:
                raise ValueError("training.weight_decay beside a prior regularises twice. Remove one of them.")
            self.tuner = self._tuner()
        except ValueError as error:
            raise UserError(str(error)) from None

    def _tuner(self) -> AnyTuner | None:
        tuner, training = self.config.tuner, self.config.training
        if (tuner.target is None) == (tuner.kind == "sparsity"):
            raise ValueError('tuner.target and tuner.kind = "sparsity" go together. Give both or neither.')
        for key, kind in (("counting", "sparsity"), ("significance", "selection")):
            if getattr(tuner, key) is not None and tuner.kind != kind:
                raise ValueError(f'tuner.{key} is for tuner.kind = "{kind}". Remove it.')
        if tuner.counting in ("flops", "parameters") and not building.shrinks(self.config):
            raise ValueError(f'Counting {tuner.counting} needs a group-laplace prior with on = "channels".')
        if tuner.kind == "none":
            return None
        if self.priors is None:
            raise ValueError("The tuner has no prior to tune. Add a [[priors]] table.")
        if tuner.kind != "evidence" and training.apply != "bind":
            raise ValueError(f'The {tuner.kind} tuner needs training.apply = "bind": a penalty gives no zeros.')
        if tuner.target is not None:
            counting = tuner.counting or "zeros"
            return torchprior.SparsityTuner(self.priors, tuner.target, steps=self.steps, counting=counting)
        loader = list(zip(*(part.split(training.batch_size) for part in self.split[:2]), strict=True))
        if tuner.kind == "evidence":
            return torchprior.EvidenceTuner(self.priors, self.loss_fn, loader, epochs=training.epochs)
        given: dict = {} if tuner.significance is None else {"significance": tuner.significance}
        return torchprior.SelectionTuner(self.priors, self.loss_fn, loader, epochs=training.epochs, **given)

    @contextmanager
    def suitable_threads(self) -> Iterator[None]:
        """Train a tiny model on one thread. On a busy machine, each op would wait for the slowest of several."""
        threads, rows = torch.get_num_threads(), min(self.config.training.batch_size, len(self.split.x))
        if rows * sum(param.numel() for param in self.model.parameters()) < TINY:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def epoch(self) -> dict[str, float]:
        """Train for one epoch, and return its metrics."""
        training, (x, y) = self.config.training, self.split[:2]
        batches = torch.randperm(len(x), generator=self.order).split(training.batch_size)
        for step, rows in enumerate(batches, len(self.history) * len(batches)):
            for group in self.optimizer.param_groups if training.schedule == "cosine" else ():
                group["lr"] = training.lr * (1 + math.cos(math.pi * step / self.steps)) / 2
            self.optimizer.zero_grad()
            loss = self.loss_fn(self.model(x[rows]), y[rows])
            if self.priors is not None and training.apply == "penalty":
                loss = loss + self.priors.penalty()
            loss.backward()
            self.optimizer.step()
            if isinstance(self.tuner, torchprior.SparsityTuner):
                self._check(0.0 if self.weights().isfinite().all() else math.nan)
                self.tuner.step()
        metrics = {"epoch": len(self.history) + 1, **self.evaluate()}
        self._check(metrics["train_loss"])
        if isinstance(self.tuner, torchprior.EvidenceTuner):
            self.tuner.step()
        elif isinstance(self.tuner, torchprior.SelectionTuner):
            with warnings.catch_warnings(action="ignore"):  # The summary repeats its doubts.
                self.tuner.step()
            metrics |= self.evaluate()  # It may have moved the weights.
        self.history.append(metrics)
        return metrics

    def _check(self, loss: float) -> None:
        if not loss < DIVERGED:
            epoch = len(self.history) + 1
            raise UserError(f"Training diverged in epoch {epoch}: the loss is {loss:.3g}. Lower training.lr.")

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        metrics, size = {}, max(1000, self.config.training.batch_size)
        for name, (x, y) in {"train": self.split[:2], "test": self.split[2:4]}.items():
            output = torch.cat([self.model(part) for part in x.split(size)])
            metrics[f"{name}_loss"] = self.loss_fn(output, y).item()
            if not self.split.regression:
                metrics[f"{name}_accuracy"] = int((output.argmax(1) == y).sum()) / len(y)
        return metrics | {"sparsity": 0.0 if self.priors is None else self.priors.sparsity()}

    def weights(self) -> Tensor:
        return torch.cat([param.detach().flatten() for param in self.model.parameters()])

    def selects_inputs(self) -> bool:
        """Say whether a bound sparse prior is on the first layer, and so can leave an input unread."""
        return self.priors is not None and self.config.training.apply == "bind" and "0.weight" in self.priors.masks()

    def _parts(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer, "priors": self.priors, "tuner": self.tuner}
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return parts | {"order": self.order.get_state(), "history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.order.set_state(state["order"])
        self.history = state["history"]
