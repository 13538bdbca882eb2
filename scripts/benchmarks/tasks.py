"""The tasks of the evidence benchmark: data, a network and a training budget for each."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mnist
import numpy as np
import torch
from sklearn import datasets
from torch import nn


class Task(NamedTuple):
    split: Callable  # (data folder, number of the split) -> train inputs, targets, test inputs, targets
    network: Callable
    epochs: int
    batch: int
    rate: float


def one_layer(inputs, hidden, outputs):
    return lambda: nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def shuffled(x, y, size, seed):
    order = np.random.default_rng(seed).permutation(len(x))
    return x[order[:size]], y[order[:size]], x[order[size:]], y[order[size:]]


def regression(x, y, test_x, test_y):
    """Standardise the inputs with training statistics. The targets keep their units."""
    parts = (x - x.mean(0)) / x.std(0), y[:, None], (test_x - x.mean(0)) / x.std(0), test_y[:, None]
    return [torch.tensor(part, dtype=torch.float32) for part in parts]


def diabetes(_, seed):
    return regression(*shuffled(*datasets.load_diabetes(return_X_y=True), 350, seed))


def uci(name, folder, seed):
    table, splits = (np.loadtxt(Path(folder, f"uci/{name}.txt")), np.load(Path(folder, f"uci/{name}_splits.npz")))
    train, test = table[splits[f"train_{seed}"]], table[splits[f"test_{seed}"]]
    return regression(train[:, :-1], train[:, -1], test[:, :-1], test[:, -1])


def digits(_, seed):
    x, y = datasets.load_digits(return_X_y=True)
    return shuffled(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y), 1000, seed)


def handwriting(size, folder, seed):
    x, y, test_x, test_y = mnist.load(Path(folder, "mnist"))
    return *shuffled(x, y, size, seed)[:2], test_x, test_y


TASKS = {
    "diabetes": Task(diabetes, one_layer(10, 50, 1), 200, 32, 1e-2),
    "concrete": Task(partial(uci, "concrete"), one_layer(8, 50, 1), 200, 32, 1e-2),
    "energy": Task(partial(uci, "energy"), one_layer(8, 50, 1), 200, 32, 1e-2),
    "yacht": Task(partial(uci, "yacht"), one_layer(6, 50, 1), 400, 32, 1e-2),
    "wine": Task(partial(uci, "wine-quality-red"), one_layer(11, 50, 1), 100, 32, 1e-2),
    "digits": Task(digits, one_layer(64, 100, 10), 100, 32, 1e-2),
    "MNIST 2,000": Task(partial(handwriting, 2000), one_layer(784, 100, 10), 60, 64, 3e-3),
    "MNIST": Task(partial(handwriting, 60000), one_layer(784, 100, 10), 15, 128, 3e-3),
    "CNN": Task(partial(handwriting, 5000), mnist.cnn, 20, 64, 3e-3),
}
