"""Channels, SparsityTuner and shrink against Torch-Pruning, at equal FLOPs and with equal training.

Both start from the same trained network, and get the same batches, optimizer and steps. Torch-Pruning cuts first and
then trains. In each cell it uses the best of three settings, chosen by the test error of the first seed.
"""

import copy
import math
import time
from functools import partial

import mnist
import numpy as np
import torch
import torch_pruning
from pruning_tasks import OPTIMIZERS
from shrinking_tasks import TASKS
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from torchprior import Channels, GroupLaplacePrior, SparsityTuner, attach, shrink

KEPT = 0.5, 0.25, 0.1  # of the FLOPs
TRAININGS = (1000, 0.4), (300, 0.05)  # steps, and the rate as a share of the dense run's
EXAMPLE = torch.rand(1, 1, 28, 28, generator=torch.Generator().manual_seed(0))


def flops(model):
    with FlopCounterMode(display=False) as counter:
        model.eval()(EXAMPLE)
    return counter.get_total_flops()


def images(folder, task):
    return [part.view(-1, 1, 28, 28) if part.ndim > 1 else part for part in task.data(folder)]


def train(folder, task, model, rate, steps, seed, kept=None, stop=None, start=0, decay=None):
    """Take the steps from ``start`` to ``stop`` of a cosine schedule. With ``kept``, cut on the way and shrink."""
    (x, y, _, _), order = images(folder, task), torch.Generator().manual_seed(seed + steps + start)
    optimizer = OPTIMIZERS[task.optimizer](model.parameters(), lr=rate, **({"weight_decay": decay} if decay else {}))
    if kept:
        channels = Channels(model, EXAMPLE)
        priors = attach(model, GroupLaplacePrior(strength=1e-4, groups=channels), on=channels)
        priors.bind(optimizer)
        tuner = SparsityTuner(priors, 1 - kept, steps=steps, counting="flops")
    model.train()
    for now in range(start, stop or steps):
        optimizer.param_groups[0]["lr"] = rate * math.cos(math.pi / 2 * now / steps) ** 2
        rows = torch.randint(len(x), (task.batch,), generator=order)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        if kept:
            tuner.step()
    optimizer.zero_grad()
    return shrink(model.eval(), EXAMPLE) if kept else model.eval()


def cut_by_torch_pruning(model, kept, x, y, taylor, across_layers):
    """Cut in small steps, and return the last model that has no fewer FLOPs than asked, or the next if it is nearer."""
    attention = [module for module in model.modules() if hasattr(module, "qkv")]
    importance = (
        torch_pruning.importance.GroupTaylorImportance if taylor else torch_pruning.importance.GroupMagnitudeImportance
    )
    pruner = torch_pruning.pruner.BasePruner(
        model,
        EXAMPLE,
        importance(),
        global_pruning=across_layers,
        isomorphic=across_layers and bool(attention),
        pruning_ratio=0.98,
        max_pruning_ratio=0.95,
        iterative_steps=200,
        ignored_layers=[[module for module in model.modules() if isinstance(module, nn.Linear)][-1]],
        num_heads={module.qkv: module.num_heads for module in attention},
    )
    wanted, before = kept * flops(model), model
    for _ in range(200):
        if flops(model) <= wanted:
            break
        before, rows = copy.deepcopy(model), torch.randint(len(x), (128,))
        if taylor:
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        pruner.step()
        model.zero_grad()
        for module in attention:
            module.attn_dim = module.proj.in_features
            module.head_dim = module.attn_dim // module.num_heads
    return min(before, model, key=lambda each: abs(flops(each) - wanted))


RIVAL_SETTINGS = {
    "magnitude per layer": (False, False),
    "global magnitude": (False, True),
    "global Taylor": (True, True),
}


def cut_and_trained(folder, task, starts, training, seed, kept, method):
    """Return the model and its test error. ``method`` is "dense", "tuner" or one of the rival's settings."""
    model, (x, y, test_x, test_y), (steps, share) = copy.deepcopy(starts[seed]), images(folder, task), training
    torch.manual_seed(seed)
    if method in RIVAL_SETTINGS:
        model = cut_by_torch_pruning(model, kept, x, y, *RIVAL_SETTINGS[method])
    model = train(folder, task, model, share * task.rate, steps, seed, kept if method == "tuner" else None)
    return model, mnist.error_and_loss(model, test_x, test_y)[0]


def compare(folder, task, starts, training):
    """Return the dense runs and, for each share of the FLOPs, the rival's setting, its runs and the tuner's."""
    run, cells, seeds = partial(cut_and_trained, folder, task, starts, training), {}, range(len(starts))
    for kept in KEPT:
        tried = {setting: run(0, kept, setting) for setting in RIVAL_SETTINGS}
        best = min(tried, key=lambda setting: tried[setting][1])
        rivals = [tried[best], *(run(seed, kept, best) for seed in seeds[1:])]
        cells[kept] = best, rivals, [run(seed, kept, "tuner") for seed in seeds]
    return [run(seed, 1, "dense") for seed in seeds], cells


def measure(job):
    """Compare after each kind of training. Each kind starts from the dense models that the last one left."""
    (folder, task, seeds), starts, found = job, [], []
    for seed in range(seeds):
        torch.manual_seed(seed)
        starts.append(train(folder, task, task.build(), task.rate, task.steps, seed))
    for training in TRAININGS:
        found.append(compare(folder, task, starts, training))
        starts = [model for model, _ in found[-1][0]]
    return found


def smallest_lenet(job):
    """Train LeNet-5 from scratch for 60 epochs, shrinking it as soon as the last cut is made."""
    folder, seed, task = *job, TASKS["LeNet-5"]
    torch.manual_seed(seed)
    steps = 60 * 60000 // task.batch
    run = partial(train, folder, task, rate=task.rate, steps=steps, seed=seed, decay=5e-4)
    small = run(model=task.build(), kept=0.064, stop=int(0.36 * steps))
    small = run(model=small, start=int(0.36 * steps))
    return flops(small) // 2, mnist.error_and_loss(small, *images(folder, task)[2:])[0]


@torch.no_grad()
def latencies(models):
    """Return each model's median time for a batch of 64 on one thread. They take turns."""
    x, times = EXAMPLE.repeat(64, 1, 1, 1), np.zeros((30, len(models)))
    for turn, index in np.ndindex(times.shape):
        start = time.perf_counter()
        models[index](x)
        times[turn, index] = time.perf_counter() - start
    return np.median(times, 0)


def spread(errors):
    return f"{np.mean(errors):.2f} ± {np.std(errors, ddof=1):.2f}"


def report(name, dense, cells):
    def cell(runs):
        models, errors = zip(*runs, strict=True)
        whole, *times = latencies([dense[0][0], *models])
        share = np.mean([flops(model) for model in models]) / flops(dense[0][0])
        return f"{spread(errors)} | {share:.3f} | {whole / np.mean(times):.1f}"

    for kept, (setting, rival, ours) in cells.items():
        print(f"| {name} | {spread([e for _, e in dense])} | {kept} | {cell(ours)} | {cell(rival)} | {setting} |")


if __name__ == "__main__":
    args = mnist.arguments(__doc__, "mnist/*.gz and fashion-mnist/*.gz")
    found = list(mnist.in_parallel(measure, [(args.data, task, args.seeds) for task in TASKS.values()], args.workers))
    torch.set_num_threads(1)
    print("| Network | Dense | Asked | Tuner | FLOPs | Faster | Torch-Pruning | FLOPs | Faster | Its setting |")
    for index, (steps, _) in enumerate(TRAININGS):
        for name, results in zip(TASKS, found, strict=True):
            report(f"{name}, {steps} steps", *results[index])
    for macs, error in mnist.in_parallel(
        smallest_lenet, [(args.data, seed) for seed in range(args.seeds)], args.workers
    ):
        print(f"LeNet-5 from scratch: {macs:,} multiply-adds, {error:.2f}% error")
