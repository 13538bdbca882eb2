"""EvidenceTuner against no prior, a validated grid of weight decays, and laplace-torch.

The held-out loss is the root mean squared error in the target's units, or the negative log-likelihood.
"""

import argparse
import logging
import time
import warnings
from pathlib import Path

import mnist
import numpy as np
import torch
from tasks import TASKS
from torch.nn import functional
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import torchprior

GRID = np.geomspace(0.01, 100, 9)  # weight_decay times the number of examples


def loss_for(y):
    return functional.mse_loss if y.is_floating_point() else functional.cross_entropy


def plain(task, x, y, seed, decay=0.0, prepare=lambda *_: None):
    torch.manual_seed(seed)
    model = task.network()
    optimizer = torch.optim.Adam(model.parameters(), task.rate, weight_decay=decay / len(x), fused=True)
    options = {"epochs": task.epochs, "batch": task.batch, "seed": seed, "loss_fn": loss_for(y)}
    return mnist.fit(model, optimizer, x, y, after_epoch=prepare(model, optimizer), **options)


def grid(task, x, y, seed):
    """Choose on a fifth of the training set, then train on all of it."""
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    held, used = order[: len(x) // 5], order[len(x) // 5 :]
    losses = [held_out(plain(task, x[used], y[used], seed, decay), x[held], y[held]) for decay in GRID]
    return plain(task, x, y, seed, GRID[np.argmin(losses)])


def tuner(task, x, y, seed):
    def prepare(model, optimizer):
        priors = torchprior.attach(model, torchprior.GaussianPrior(scale=1.0), dataset_size=len(y))
        priors.bind(optimizer)
        loader = list(zip(x.split(task.batch), y.split(task.batch), strict=True))
        return torchprior.EvidenceTuner(priors, loss_for(y), loader, epochs=task.epochs).step

    return plain(task, x, y, seed, prepare=prepare)


def laplace_torch(task, x, y, seed):
    """Its own defaults, with the optimizer and schedule of the others."""
    from laplace import marglik_training

    torch.manual_seed(seed)
    model, data = task.network(), TensorDataset(x, y)
    for module in model.modules():  # Its Kronecker factors refuse trainable BatchNorm parameters.
        if isinstance(module, torch.nn.BatchNorm2d):
            module.requires_grad_(False)
    return marglik_training(
        model,
        DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), task.batch, drop_last=False)),
        likelihood="regression" if y.is_floating_point() else "classification",
        optimizer_kwargs={"lr": task.rate, "fused": True},
        scheduler_cls=torch.optim.lr_scheduler.CosineAnnealingLR,
        scheduler_kwargs={"T_max": mnist.steps(x, task.epochs, task.batch)},
        n_epochs=task.epochs,
    )[1].eval()


METHODS = {"No prior": plain, "Grid of 9": grid, "laplace-torch": laplace_torch, "EvidenceTuner": tuner}


@torch.no_grad()
def held_out(model, x, y):
    loss = loss_for(y)(model(x), y).item()
    return loss**0.5 if y.is_floating_point() else loss


def run(job):
    folder, name, seed = job
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    task = TASKS[name]
    x, y, test_x, test_y = task.split(folder, seed)
    unit = 1.0
    if y.is_floating_point():
        mean, unit = y.mean(), y.std().item()
        y, test_y = (y - mean) / unit, (test_y - mean) / unit
    found = []
    for method in METHODS.values():
        method(task._replace(epochs=1), x[:100], y[:100], seed)  # Imports and compilation are not timed.
        start = time.process_time()
        model = method(task, x, y, seed)
        seconds = time.process_time() - start
        found.append((unit * held_out(model, test_x, test_y), seconds))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with mnist/*.gz and uci/")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    jobs = [(args.data, name, seed) for name in args.tasks for seed in range(args.splits)]
    results, ratios = mnist.in_parallel(run, jobs, args.workers), []
    print(f"Mean held-out loss (and time in plain runs)\n\n| Data | {' | '.join(METHODS)} | Tuner / grid |")
    print("|---" * (len(METHODS) + 2) + "|")
    for name in args.tasks:
        losses, seconds = np.mean([next(results) for _ in range(args.splits)], 0).T
        ratios.append([losses / losses[1], seconds / seconds[0]])
        cells = [f"{loss:.3g} ({cost:.1f})" for loss, cost in zip(losses, ratios[-1][1], strict=True)]
        print(f"| {name} | {' | '.join(cells)} | {ratios[-1][0][-1]:.2f} |", flush=True)
    cells = [f"{loss:.3f} ({cost:.1f})" for loss, cost in np.exp(np.log(ratios).mean(0)).T]
    print(f"| Geometric mean, over the grid's | {' | '.join(cells)} | |")
