"""Small runs whose checkpoints are kept from each release, in a folder named after it.

At a release, write them with `python -m tests.released.runs`. Never write a past release's again.
"""

from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

import torchprior
from tests.continual.cases import FORMS, learned
from tests.problems import batches, flat, mlp, train
from torchprior import (
    WEIGHTS,
    Channels,
    ElasticNetPrior,
    EvidenceTuner,
    GaussianPrior,
    GroupLaplacePrior,
    LaplacePrior,
    SelectionTuner,
    SparsityTuner,
    attach,
)
from torchprior.experiments import train as training
from torchprior.experiments.cli import main
from torchprior.experiments.training import Run

STEPS = 200
DATA = batches(STEPS, size=16)
NOISY = [(x, y + 0.3 * x.flip(0)[:, 3:]) for x, y in DATA[:10]]


def every_prior(model, factor):
    loc, scale = model.state_dict(), torch.linspace(1, 2, 5) * factor
    priors = attach(model, GroupLaplacePrior(strength=0.1 * factor, dim=1), on="0.weight", dataset_size=50 * factor)
    priors.add(ElasticNetPrior(LaplacePrior(0.5, loc=loc), GaussianPrior(scale, loc=loc)), on="2.weight")
    priors.add(torch.distributions.Cauchy(0, 1), on="0.bias").add(GaussianPrior(factor), on="2.bias")
    priors.multiplier = 0.7 * factor
    return priors, None


def sparsity(prior, target, model, factor):
    priors = attach(model, prior(strength=0.01 * factor), on=WEIGHTS).add(GaussianPrior(strength=0.01), on="*.bias")
    priors.multiplier = 2
    return priors, SparsityTuner(priors, target, steps=STEPS)


def evidence(model, factor):
    priors = attach(model, GaussianPrior(factor), on=WEIGHTS, dataset_size=480).add(GaussianPrior(1), on="*.bias")
    return priors, EvidenceTuner(priors, nn.MSELoss(), NOISY, epochs=STEPS // len(NOISY))


def pattern(model, factor):
    priors = attach(model, LaplacePrior(strength=0.01 * factor), on="0.weight")
    return priors, SparsityTuner(priors, "1:3", steps=STEPS)


def channels(model, factor):
    found = Channels(model, DATA[0][0])
    priors = attach(model, GroupLaplacePrior(strength=0.01 * factor, groups=found), on=found)
    return priors, SparsityTuner(priors, 0.4, steps=STEPS, counting="flops")


def selection(model, factor):
    priors = attach(model, GroupLaplacePrior(strength=factor, dim=1), on="0.weight")
    return priors, SelectionTuner(priors, nn.MSELoss(), NOISY, epochs=STEPS // len(NOISY))


SPARSITY_PHASES = {"waiting": 0, "steering": 30, "cutting": 140, "holding": 180}
RUNS = {  # how to attach, and the steps after which a checkpoint is kept
    "priors": (every_prior, {"fresh": 0, "bound": 100}),
    "sparsity": (partial(sparsity, LaplacePrior, 0.8), SPARSITY_PHASES),
    "group-sparsity": (partial(sparsity, partial(GroupLaplacePrior, dim=1), 0.6), SPARSITY_PHASES),
    "evidence": (evidence, {"waiting": 0, "updating": 70, "settling": 180}),
    "pattern": (pattern, {"cutting": 30, "holding": 180}),
    "channels": (channels, {"cutting": 30, "holding": 180}),
    "selection": (selection, {"searching": 70, "holding": 180}),
}
FOLDERS = ["mlp-sparsity", "mlp-evidence", "mlp-group-laplace"]  # configs of `torchprior train`


def build(name, seed=0, factor=1):
    """Return a model, its optimizer, its bound priors and any tuner. ``factor`` changes every strength."""
    model = mlp(seed=seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    priors, tuner = RUNS[name][0](model, factor)
    priors.bind(optimizer)
    parts = {"model": model, "optimizer": optimizer, "priors": priors, "tuner": tuner}
    return {key: part for key, part in parts.items() if part is not None}


def go_on(parts, start, stop):
    tuner = parts.get("tuner")
    by_epoch = isinstance(tuner, EvidenceTuner | SelectionTuner)
    for step in range(start, stop):
        train(parts["model"], parts["optimizer"], [NOISY[step % len(NOISY)] if by_epoch else DATA[step]])
        if tuner is not None and (not by_epoch or (step + 1) % len(NOISY) == 0):
            tuner.step()
    return flat(parts["model"])


def write_states(folder):
    for name, (_, phases) in RUNS.items():
        kept = {"end": go_on(build(name), 0, STEPS)}
        for phase, step in phases.items():
            go_on(parts := build(name), 0, step)
            kept[phase] = {key: part.state_dict() for key, part in parts.items()}
            kept[phase]["penalty"] = parts["priors"].penalty().item()
        torch.save(kept, folder / f"{name}.pt")


def read_posterior(prior):
    """Return its penalty on other weights than its centre, and its standard errors."""
    return attach(mlp(seed=1), prior, dataset_size=100).penalty().detach(), prior.stddev()


def write_posteriors(folder):
    priors = {form: learned(form) for form in FORMS}
    torch.save(
        {form: (each.state_dict(), read_posterior(each)) for form, each in priors.items()}, folder / "posteriors.pt"
    )


def write_interrupted_runs(folder):
    epoch = Run.epoch

    def until_interrupted(run):
        if len(run.history) == 20:
            raise KeyboardInterrupt
        return epoch(run)

    for name in FOLDERS:
        settings = "--set=training.epochs=40", "--set=model.hidden=[12]", "--set=training.lr=0.02"
        settings += ("--set=tuner.target=0.7",) * (name == "mlp-sparsity")
        with patch.object(Run, "epoch", until_interrupted), patch.object(training, "CHECKPOINT_SECONDS", 0):
            main(["train", f"configs/{name}.toml", *settings, "--out", str(folder / name)])


if __name__ == "__main__":
    release = Path(__file__).with_name(torchprior.__version__)
    release.mkdir()
    write_states(release)
    write_posteriors(release)
    write_interrupted_runs(release)
