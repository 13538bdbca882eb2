"""EvidenceTuner against no prior, a validated grid of weight decays, and laplace-torch.

The held-out loss is the one that is trained on. To time the tuner alone, pass --methods plain tuner --workers 1.
"""

import argparse
import json
import logging
import time
import warnings
from pathlib import Path

import mnist
import numpy as np
import torch
from tasks import HELD_OUT, TASKS, TUNING, Transformer
from torch.nn import functional
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import torchprior

GRID = np.geomspace(0.01, 1000, 11)  # weight_decay times the number of targets
TITLES = {"plain": "No prior", "grid": "Grid of 11", "laplace": "laplace-torch", "tuner": "EvidenceTuner"}
LIKELIHOODS = {functional.mse_loss: "regression", functional.cross_entropy: "classification"}  # of laplace-torch


def plain(task, x, y, seed, decay=0.0, prepare=lambda *_: None):
    torch.manual_seed(seed)
    model = task.network()
    optimizer = task.optimizer(model.parameters(), task.rate, weight_decay=decay / y.numel())
    options = {"epochs": task.epochs, "batch": task.batch, "seed": seed, "loss_fn": task.loss}
    return mnist.fit(model, optimizer, x, y, after_epoch=prepare(model, optimizer), **options)


def grid(task, x, y, seed):
    """Choose on a fifth of the training set, then train on all of it."""
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    held, used = order[: len(x) // 5], order[len(x) // 5 :]
    losses = [loss_of(task, plain(task, x[used], y[used], seed, decay), x[held], y[held]) for decay in GRID]
    return plain(task, x, y, seed, GRID[np.nanargmin(losses)])


def tuner(task, x, y, seed):
    def prepare(model, optimizer):
        priors = torchprior.attach(model, torchprior.GaussianPrior(scale=1.0), dataset_size=y.numel())
        priors.bind(optimizer)
        loader = list(zip(x.split(task.batch), y.split(task.batch), strict=True))
        return torchprior.EvidenceTuner(priors, task.loss, loader, epochs=task.epochs).step

    return plain(task, x, y, seed, prepare=prepare)


def laplace(task, x, y, seed):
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
        likelihood=LIKELIHOODS[task.loss],
        optimizer_cls=task.optimizer.func,
        optimizer_kwargs={"lr": task.rate, **task.optimizer.keywords},
        scheduler_cls=torch.optim.lr_scheduler.CosineAnnealingLR,
        scheduler_kwargs={"T_max": mnist.steps(x, task.epochs, task.batch)},
        n_epochs=task.epochs,
    )[1].eval()


def suits_laplace(task):
    """It knows two likelihoods. It is run on dense and convolutional networks."""
    return task.loss in LIKELIHOODS and task.network is not Transformer


METHODS = {method.__name__: method for method in (plain, grid, laplace, tuner)}


@torch.no_grad()
def loss_of(task, model, x, y):
    return task.loss(model(x), y).item()


def run(job):
    folder, name, method, seed = job
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    task = TASKS[name]
    x, y, test_x, test_y = task.split(folder, seed)
    METHODS[method](task._replace(epochs=1), x[:100], y[:100], seed)  # Imports and compilation are not timed.
    start = time.process_time()
    model = METHODS[method](task, x, y, seed)
    seconds = time.process_time() - start
    return {"task": name, "method": method, "split": seed, "loss": loss_of(task, model, test_x, test_y), "s": seconds}


def ratios(results, name, method, base, field):
    """Return a method's figure over that of ``base``, on each split where both ran."""
    ours, theirs = (
        {r["split"]: r[field] for r in results if (r["task"], r["method"]) == (name, m)} for m in (method, base)
    )
    return np.array([ours[split] / theirs[split] for split in ours.keys() & theirs.keys()])


def geometric_mean(values):
    return np.exp(np.mean(np.log(values)))


def print_table(results, names, methods):
    base = "grid" if "grid" in methods else methods[0]
    print(f"\nLoss over that of {base}: geometric mean, lowest to highest split, and (time in plain runs)\n")
    print(f"| Data | Loss of {base} | {' | '.join(map(TITLES.get, methods))} |\n{'|---' * (len(methods) + 2)}|")
    means = {method: [] for method in methods}
    for name in names:
        cells = [f"{np.mean([r['loss'] for r in results if (r['task'], r['method']) == (name, base)]):.3g}"]
        for method in methods:
            losses, times = ratios(results, name, method, base, "loss"), ratios(results, name, method, "plain", "s")
            if not len(losses):
                cells.append("-")
                continue
            loss, cost = geometric_mean(losses), geometric_mean(times)
            means[method].append((loss, cost))
            spread = "" if method == base else f", {losses.min():.2f} to {losses.max():.2f}"
            cells.append(f"{loss:.2f}{spread} ({cost:.1f})")
        print(f"| {name} | {' | '.join(cells)} |")
    totals = ["{:.3f} ({:.1f})".format(*np.exp(np.log(rows).mean(0))) if rows else "-" for rows in means.values()]
    print(f"| Geometric mean | | {' | '.join(totals)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with mnist/*.gz and uci/")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS), help="plain always runs")
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--laplace-splits", type=int, default=2, help="laplace-torch is the slowest method")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--log", type=Path, help="a file to add each result to; those already in it are not run again")
    args = parser.parse_args()
    methods = list(dict.fromkeys(["plain", *args.methods]))
    results = [json.loads(line) for line in args.log.read_text().splitlines()] if args.log and args.log.exists() else []
    done = {(result["task"], result["method"], result["split"]) for result in results}
    jobs = [
        (args.data, name, method, seed)
        for name in args.tasks
        for seed in range(args.splits)
        for method in methods
        if (name, method, seed) not in done
        and (method != "laplace" or (suits_laplace(TASKS[name]) and seed < args.laplace_splits))
    ]
    for result in mnist.in_parallel(run, jobs, args.workers):
        results.append(result)
        if args.log:
            with args.log.open("a") as log:
                print(json.dumps(result), file=log)
    for group in (TUNING, HELD_OUT):
        if names := [name for name in args.tasks if name in group]:
            print_table(results, names, methods)
