"""Trains one model in several ways that should, or should not, give the same weights."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchprior.experiments import UserError, building, coefficients, data
from torchprior.experiments.config import Config
from torchprior.experiments.training import Run

ROUNDING = 1e-8  # the most by which equivalent ways may differ in float64
CONVERGED = 1e-6  # the most by which a finished run may differ from an exact solution
PATH = np.geomspace(1, 1e-2, 29)  # strengths, as shares of the one at which the lasso keeps nothing


@dataclass
class Way:
    optimizer: str
    name: str
    held_out_loss: float
    zeros: int
    difference: float | None = None  # the largest, from the reference's weights
    limit: float | None = None  # on the difference, where this way must equal the reference
    expected_zeros: int | None = None
    curves: dict[str, list[float]] = field(default_factory=dict)

    @property
    def fails(self) -> bool:
        if self.limit is None:
            return False
        return not (self.difference or 0) <= self.limit or self.expected_zeros not in (None, self.zeros)


@dataclass
class Comparison:
    title: str
    prior: str
    kind: str
    regression: bool
    ways: list[Way]
    working: str  # how the scale becomes the strength
    coefficients: str  # a table of the bound run's, for a linear regression
    paths: dict[str, Any] = field(default_factory=dict)  # coefficients along falling strengths


def compare(config: Config, device: torch.device, converges: bool) -> Comparison:
    """``converges`` promises a run long enough to reach exact solutions. Otherwise the gaps are only shown."""
    prior = config.priors[0] if len(config.priors) == 1 else None
    if prior is None or prior.kind not in ("gaussian", "laplace") or prior.loc or config.tuner.kind != "none":
        raise UserError("compare needs a config with one gaussian or laplace prior, with no loc and no tuner.")
    if config.training.weight_decay:
        raise UserError("compare sets weight_decay itself, to match the prior. Remove training.weight_decay.")
    split = data.load(config.data, config.seed, torch.float64, device)
    probe = Run(_variant(config, apply="penalty"), split)
    saved = building.strengths_of(probe.priors)
    # The strength is worked out here, and not read from the priors, whose scaling is under test too.
    k = 1 if config.training.mse_noise is None else 2 * config.training.mse_noise**2
    power = 2 if prior.kind == "gaussian" else 1
    strength = k / (len(split.x) * prior.scale**power) if prior.scale else prior.strength or 0.0
    stated = f"{prior.kind.title()}({f'scale={prior.scale:g}' if prior.scale else f'strength={strength:g}'})"
    working = _working(config, len(split.x), strength)
    title = (
        f"{'MLP' if config.model.kind == 'mlp' else 'Linear model'} on {config.data.name}, {len(split.x):,} examples"
    )
    solvable = config.model.kind == "linear" and split.regression and strength > 0
    limit = CONVERGED if converges else None
    with probe.suitable_threads():
        if prior.kind == "gaussian":
            ways, bound = _gaussian(probe, list(saved), strength, solvable, limit)
            stated += f" = weight_decay {strength:.4g}"
            return Comparison(title, stated, prior.kind, split.regression, ways, working, coefficients.table(bound))
        solvable &= list(saved) == ["0.weight"]
        ways, bound = _laplace(probe, strength, solvable, limit)
        stated += f" = Lasso(alpha={strength / 2:.4g})" if solvable else ""
        working += ", and alpha is half the strength" if solvable and working else ""
        paths = _paths(probe) if solvable else {}
        return Comparison(title, stated, prior.kind, split.regression, ways, working, coefficients.table(bound), paths)


def _working(config: Config, size: int, strength: float) -> str:
    prior, noise = config.priors[0], config.training.mse_noise
    if not prior.scale:
        return ""
    name, power = ("weight_decay", "^2") if prior.kind == "gaussian" else ("strength", "")
    words, numbers = ("1", "1") if noise is None else ("2 * noise^2", f"2 * {noise:g}^2")
    return f"{name} = {words} / (N * scale{power}) = {numbers} / ({size} * {prior.scale:g}{power}) = {strength:.4g}"


def _variant(config: Config, **training: Any) -> Config:
    return replace(config, training=replace(config.training, **training))


def _side_by_side(runs: dict[tuple[str, str], Run], references: dict[str, Run]) -> list[Way]:
    """Train all runs in step, so that no weights need be stored, and follow each one's gap to its reference."""
    gaps: dict[tuple[str, str], list[float]] = {key: [] for key in runs}
    for _ in range(next(iter(runs.values())).config.training.epochs):
        for run in runs.values():
            run.epoch()
        for key, run in runs.items():
            if (reference := references.get(key[0], run)) is not run:
                gaps[key].append(_gap(run.weights(), reference.weights()))
    ways = []
    for key, run in runs.items():
        curves = {name: [row[name] for row in run.history] for name in ("train_loss", "test_loss")}
        ways.append(_way(*key, run, max(gaps[key], default=None)))
        ways[-1].curves = curves | {"difference": gaps[key]}
    return ways


def _way(optimizer: str, name: str, run: Run, difference: float | None, limit: float | None = None) -> Way:
    return Way(optimizer, name, run.evaluate()["test_loss"], int((run.weights() == 0).sum()), difference, limit)


def _gap(a: Tensor, b: Tensor) -> float:
    return (a - b).abs().max().item()


def _gaussian(probe: Run, names: list[str], decay: float, solvable: bool, limit: float | None) -> tuple[list[Way], Run]:
    config, split = probe.config, probe.split
    plain, runs = replace(config, priors=[]), {}
    for label in ("SGD", "Adam"):
        optimizer = label.lower()
        runs[label, "no prior"] = Run(_variant(plain, optimizer=optimizer), split)
        runs[label, "weight_decay"] = Run(_variant(plain, optimizer=optimizer, weight_decay=decay), split, names)
        runs[label, "penalty()"] = Run(_variant(config, optimizer=optimizer, apply="penalty"), split)
        runs[label, "bind"] = Run(_variant(config, optimizer=optimizer, apply="bind"), split)
    runs["AdamW", "weight_decay"] = Run(_variant(plain, optimizer="adamw", weight_decay=decay), split, names)
    references = {label: runs[label.removesuffix("W"), "weight_decay"] for label in ("SGD", "Adam", "AdamW")}
    ways = _side_by_side(runs, references)
    for way in ways:
        way.limit = ROUNDING if way.name in ("penalty()", "bind") else None
    if solvable:
        x = torch.nn.functional.pad(split.x, (0, 1), value=1)
        ridge = torch.cat([torch.full_like(p, n in names).flatten() for n, p in probe.model.named_parameters()])
        exact = torch.linalg.solve(x.T @ x + (len(x) * decay / 2 * ridge).diag(), x.T @ split.y).flatten()
        torch.nn.utils.vector_to_parameters(exact, probe.model.parameters())
        ways.append(_way("-", "closed-form MAP", probe, _gap(exact, references["SGD"].weights()), limit))
    return ways, runs["Adam", "bind"]


def _laplace(probe: Run, strength: float, solvable: bool, limit: float | None) -> tuple[list[Way], Run]:
    config, split = probe.config, probe.split
    label = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}[config.training.optimizer]
    runs = {
        (label, "no prior"): Run(replace(config, priors=[]), split),
        (label, "L1 in the loss"): Run(_variant(config, apply="penalty"), split),
        (label, "bind"): Run(_variant(config, apply="bind"), split),
    }
    ways = _side_by_side(runs, {})
    if solvable:
        from sklearn.linear_model import Lasso

        # Lasso halves the mean squared error, and mse_loss does not.
        lasso = Lasso(strength / 2, tol=1e-12, max_iter=100_000).fit(split.x.cpu(), split.y.cpu())
        exact = torch.tensor(np.append(lasso.coef_, lasso.intercept_)).to(split.x)
        torch.nn.utils.vector_to_parameters(exact, probe.model.parameters())
        ways.append(_way("-", "scikit-learn", probe, None))
        for way, run in zip(ways, [*runs.values(), probe], strict=True):
            way.zeros = int((run.weights()[:-1] == 0).sum())  # The bias has no prior.
            way.difference = None if run is probe else _gap(run.weights(), exact)
        ways[2].limit, ways[2].expected_zeros = limit, ways[3].zeros
    return ways, runs[label, "bind"]


def _paths(probe: Run) -> dict[str, Any]:
    """Follow each prior's MAP estimate from a strong prior to a weak one, by lowering the multiplier."""
    config, split = probe.config, probe.split
    top = 2 * (split.x.T @ split.y).abs().max().item() / len(split.x)
    rate = 0.5 * len(split.x) / torch.linalg.matrix_norm(split.x, 2).item() ** 2
    config = _variant(config, optimizer="sgd", lr=rate, momentum=0.8, schedule="constant", apply="bind")
    paths = {}
    for kind, first in (("gaussian", 20 * top), ("laplace", top)):
        prior = replace(config.priors[0], kind=kind, scale=None, strength=1.0)  # type: ignore[arg-type]
        run, found = Run(replace(config, priors=[prior]), split), []
        assert run.priors is not None
        for strength in first * PATH:
            run.priors.multiplier = strength
            run.optimizer.param_groups[0]["lr"] = rate / (1 + rate * strength * (kind == "gaussian"))
            for _ in range(150):
                run.optimizer.zero_grad()
                run.loss_fn(run.model(split.x), split.y).backward()
                run.optimizer.step()
            found.append(run.weights()[:-1].tolist())
        paths[kind] = {"strength": (first * PATH).tolist(), "weights": found, "names": split.names}
    return paths
