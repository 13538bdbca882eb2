"""Turns a config into a model, an optimizer and priors."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn

import torchprior
from torchprior.experiments import UserError
from torchprior.experiments.config import MAX_PARAMETERS, MAX_VALUES, Config, PriorConfig, Training
from torchprior.experiments.data import Split

_OWN_KEYS = {
    "gaussian_scale": ["elastic-net"],
    "gaussian_strength": ["elastic-net"],
    "dim": ["group-laplace"],
    "loc": ["gaussian", "laplace", "elastic-net"],
}


def model_for(config: Config, split: Split) -> nn.Sequential:
    hidden = config.model.hidden if config.model.kind == "mlp" else []
    widths = [split.x.shape[1], *hidden, 1 if split.regression else 10]
    if (count := sum((a + 1) * b for a, b in pairwise(widths))) > MAX_PARAMETERS:
        raise UserError(f"model.hidden gives {count:,} parameters, and the limit is {MAX_PARAMETERS:,}.")
    if (count := min(config.training.batch_size, len(split.x)) * sum(widths)) > MAX_VALUES:
        raise UserError(f"training.batch_size gives {count:,} activations, and the limit is {MAX_VALUES:,}.")
    torch.manual_seed(config.seed)
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).to(split.x)


def optimizer_for(training: Training, params: Any) -> torch.optim.Optimizer:
    if training.optimizer == "sgd":
        return torch.optim.SGD(params, training.lr, training.momentum, weight_decay=training.weight_decay)
    kind = torch.optim.Adam if training.optimizer == "adam" else torch.optim.AdamW
    return kind(params, training.lr, weight_decay=training.weight_decay)


def priors_for(config: Config, model: nn.Module, split: Split) -> torchprior.Priors | None:
    noise, priors = config.training.mse_noise, None
    if noise is not None and not split.regression:
        raise UserError(f"training.mse_noise is for regression, and {config.data.name} has classes. Remove it.")
    for index, entry in enumerate(config.priors):
        if split.regression and noise is None and (entry.scale or entry.gaussian_scale):
            raise UserError("A scale in regression needs training.mse_noise, the noise of the standardised targets.")
        name = entry.on.strip().lower()
        channels = torchprior.Channels(model, split.x[:1]) if name == "channels" else None
        on: Any = {"weights": torchprior.WEIGHTS, "all": None, "channels": channels}.get(name, name)
        try:
            prior = _prior(entry, channels)
            if priors is None:
                priors = torchprior.attach(model, prior, on=on, dataset_size=len(split.y), mse_noise=noise)
            else:
                priors.add(prior, on=on)
        except ValueError as error:
            raise UserError(f"priors.{index}: {error}") from None
    return priors


def _prior(entry: PriorConfig, channels: torchprior.Channels | None) -> torchprior.Prior:
    for key, kinds in _OWN_KEYS.items():
        if getattr(entry, key) is not None and entry.kind not in kinds:
            raise ValueError(f"{key} is for {' and '.join(kinds)} priors, and this one is {entry.kind}. Remove it.")
    if channels is not None and (entry.kind != "group-laplace" or entry.dim is not None or not channels):
        raise ValueError('on = "channels" needs a group-laplace prior with no dim, and an mlp with hidden units.')
    loc = entry.loc or 0.0
    if entry.kind == "group-laplace":
        return torchprior.GroupLaplacePrior(entry.scale, strength=entry.strength, dim=entry.dim or 0, groups=channels)
    if entry.kind == "gaussian":
        return torchprior.GaussianPrior(entry.scale, strength=entry.strength, loc=loc)
    laplace = torchprior.LaplacePrior(entry.scale, strength=entry.strength, loc=loc)
    if entry.kind == "laplace":
        return laplace
    if (entry.gaussian_scale is None) == (entry.gaussian_strength is None):
        raise ValueError("An elastic-net prior needs exactly one of gaussian_scale and gaussian_strength.")
    gaussian = torchprior.GaussianPrior(entry.gaussian_scale, strength=entry.gaussian_strength, loc=loc)
    return torchprior.ElasticNetPrior(laplace, gaussian)


def shrinks(config: Config) -> bool:
    return any(entry.on.strip().lower() == "channels" for entry in config.priors)


def strengths_of(priors: torchprior.Priors | None) -> dict[str, dict[str, Any]]:
    """Return the ``kind``, ``strength``, ``loc`` and ``l2`` of each parameter's prior, as it now stands."""
    saved = {} if priors is None else priors.state_dict()["parameters"]
    return {name: {"kind": own["prior"][0], "loc": 0.0, "l2": None} | own["settings"][0] for name, own in saved.items()}
