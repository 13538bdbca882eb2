"""EvidenceTuner against a validated grid, on tasks whose data, network and training are all drawn at random."""

import argparse
import random
import warnings
from functools import partial

import evidence
import mnist
import numpy as np
import torch
from tasks import ADAM, SGD, Task, entropy, factor_targets, generated, mse, poisson
from torch import nn

FIRST_UNSEEN = 1000  # The tuner's constants were chosen on similar tasks, drawn with lower numbers.
NORMS = {"no normalisation": nn.Identity, "BatchNorm": nn.BatchNorm1d, "LayerNorm": nn.LayerNorm}
KAIMING = 6**0.5  # He's first weights over torch's own


def projected(x, outputs):
    return x @ torch.randn(x.shape[1], outputs) / x.shape[1] ** 0.5


SIGNALS = (
    lambda x: x[:, :1].sin() + 0.5 * x[:, 1:2],
    lambda x: 0.6 * x[:, :1] * x[:, 1:2] + x[:, 2:3].abs() + 0.4 * x[:, 3:4],
    lambda x: projected(x, 1),
    lambda x: projected(projected(1.5 * x, 6).relu(), 1),
    factor_targets,
)


def classes(count, y):
    return torch.bucketize(y[:, 0], y.quantile(torch.arange(1, count) / count))


TARGETS = {  # how they follow from standardised values, the loss, and the number of outputs
    "standardised": (torch.clone, mse, 1),
    "off centre": (lambda y: 3 + y, mse, 1),
    "counts": (lambda y: torch.poisson((1 + y.clamp(-3, 3) / 2).exp()), poisson, 1),
    "2 classes": (partial(classes, 2), entropy, 2),
    "5 classes": (partial(classes, 5), entropy, 5),
}


def targets(signal, noise, convert, x):
    y = signal(x)
    y = y / y.std() + noise * torch.randn_like(y)
    return convert((y - y.mean()) / y.std())


def network(widths, norm, activation, gain):
    hidden = [[nn.Linear(*widths[i : i + 2]), norm(widths[i + 1]), activation()] for i in range(len(widths) - 2)]
    model = nn.Sequential(*(layer for layers in hidden for layer in layers), nn.Linear(*widths[-2:]))
    for layer in model[::3]:
        layer.weight.data *= gain
    return model


def drawn(number):
    """Return the names of its targets and its normalisation, and the task."""
    choose = random.Random(number).choice
    rows, inputs = choose([200, 400, 800, 1600]), choose([6, 10, 20, 50, 200])
    kind, norm = choose(list(TARGETS)), choose(list(NORMS))
    convert, loss, outputs = TARGETS[kind]
    split = partial(generated, partial(targets, choose(SIGNALS), choose([0.05, 0.2, 0.5, 1.0]), convert), rows, inputs)
    widths = [inputs, *[choose([24, 48, 96])] * choose([1, 2, 2, 3]), outputs]
    build = partial(network, widths, NORMS[norm], choose([nn.ReLU, nn.GELU, nn.Tanh]), choose([1, 1, KAIMING]))
    batch, optimizer = choose([20, 40, 100, rows]), choose([ADAM, ADAM, SGD])
    steps, rate = choose([250, 500, 1000] if batch < rows else [100, 250]), choose([1e-3, 3e-3, 1e-2])
    return (kind, norm), Task(split, build, loss, max(10, steps * batch // rows), batch, rate, optimizer)


def measure(number):
    """Return the names, and the held-out losses with no prior and with the tuner, over that of the grid."""
    warnings.simplefilter("ignore")
    names, task = drawn(number)
    x, y, *test = task.split(None, number)
    methods = evidence.grid, evidence.plain, evidence.tuner
    grid, *others = (evidence.loss_of(task, method(task, x, y, number), *test) for method in methods)
    return names, np.array(others) / grid


def row(name, ratios):
    plain, tuner = np.array(ratios).T
    means = " | ".join(f"{evidence.geometric_mean(each):.2f}" for each in (plain, tuner))
    spread = f"{tuner.min():.2f} to {tuner.max():.2f}"
    return f"| {name} | {len(tuner)} | {means} | {spread} | {(tuner < 1 / 1.1).sum()} | {(tuner > 1.1).sum()} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=FIRST_UNSEEN)
    parser.add_argument("--tasks", type=int, default=120)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    found = list(mnist.in_parallel(measure, range(args.first, args.first + args.tasks), args.workers))
    print(f"| | Tasks | No prior | Tuner | Its range | 10% ahead | 10% behind |\n{'|---' * 7}|")
    for name in (*TARGETS, *NORMS):
        print(row(name, [ratios for names, ratios in found if name in names]))
    print(row("All", [ratios for _, ratios in found]))
