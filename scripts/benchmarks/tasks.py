"""The tasks of the evidence benchmark: data, a network and a training budget for each."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import mnist
import numpy as np
import torch
from sklearn import datasets
from torch import nn
from torch.nn import functional

ADAM = partial(torch.optim.Adam, fused=True)
SGD = partial(torch.optim.SGD, momentum=0.9)
TEST_ROWS = 2000  # of the generated tasks


class Task(NamedTuple):
    split: Callable  # (data folder, number of the split) -> train inputs, targets, test inputs, targets
    network: Callable
    loss: Callable
    epochs: int
    batch: int
    rate: float
    optimizer: Callable = ADAM


def mlp(*widths, activation=nn.ReLU):
    def build():
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
        return nn.Sequential(*layers[:-1])

    return build


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 24), nn.Linear(24, 4)
        self.layer = nn.TransformerEncoderLayer(24, 2, 48, dropout=0, batch_first=True)

    def forward(self, tokens):
        return self.head(self.layer(self.embed(tokens)).mean(1))


def poisson(log_rate, count):
    """The negative log-likelihood, less that of a perfect fit, so that ratios of it mean something."""
    return (log_rate.exp() - count * log_rate + torch.xlogy(count, count) - count).mean()


def weighted(logits, label):
    return functional.cross_entropy(logits, label, weight=torch.tensor([3.0, 1.0]))


def shuffled(x, y, size, seed):
    order = np.random.default_rng(seed).permutation(len(x))
    return x[order[:size]], y[order[:size]], x[order[size:]], y[order[size:]]


def standardised(train, test):
    return [torch.tensor((part - train.mean(0)) / train.std(0), dtype=torch.float32) for part in (train, test)]


def regression(x, y, test_x, test_y):
    (x, test_x), (y, test_y) = standardised(x, test_x), standardised(y[:, None], test_y[:, None])
    return x, y, test_x, test_y


def diabetes(_, seed):
    return regression(*shuffled(*datasets.load_diabetes(return_X_y=True), 350, seed))


def uci(name, folder, seed):
    table, splits = (np.loadtxt(Path(folder, f"uci/{name}.txt")), np.load(Path(folder, f"uci/{name}_splits.npz")))
    train, test = table[splits[f"train_{seed}"]], table[splits[f"test_{seed}"]]
    return regression(train[:, :-1], train[:, -1], test[:, :-1], test[:, -1])


def friedman(make, rows, _, seed, **options):
    return regression(*shuffled(*make(rows + TEST_ROWS, random_state=seed, **options), rows, seed))


def generated(draw_targets, rows, inputs, _, seed):
    """Normal inputs, and the targets that ``draw_targets(x)`` gives them."""
    torch.manual_seed(1000 + seed)  # not the seed of the network, which would start at the answer
    x = torch.randn(rows + TEST_ROWS, inputs)
    return shuffled(x, draw_targets(x), rows, seed)


def linear_targets(x):
    return x @ (0.1 * torch.randn(x.shape[1], 1)) + torch.randn(len(x), 1)


def factor_targets(x):
    """Makes the inputs share five factors, in place, as spectra do. The target is a function of those."""
    factors = torch.randn(len(x), 5)
    x.add_(factors @ torch.randn(5, x.shape[1]) / 2).div_(1.5)
    return factors[:, :1].tanh() + factors[:, 1:2].abs() - 0.8 + 0.3 * torch.randn(len(x), 1)


def logistic_targets(x):
    return torch.bernoulli((x @ (0.2 * torch.randn(x.shape[1], 1))).sigmoid())[:, 0].long()


def curved_counts(x):
    return torch.poisson((0.5 + x[:, :1].sin() + 0.5 * (x[:, 1:2] * x[:, 2:3]).tanh()).exp())


def linear_counts(x):
    return torch.poisson((1 + x @ (0.06 * torch.randn(x.shape[1], 1))).exp())


def three_targets(x):
    clean = torch.stack([x[:, 0] * x[:, 1], (2 * x[:, 2]).sin(), x[:, 3].abs() - x[:, 0]], 1)
    return clean + torch.tensor([0.1, 0.3, 0.6]) * torch.randn_like(clean)


def digits(size, _, seed):
    x, y = datasets.load_digits(return_X_y=True)
    return shuffled(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y), size, seed)


def classification(x, y, test_x, test_y):
    x, test_x = standardised(x, test_x)
    return x, torch.tensor(y), test_x, torch.tensor(test_y)


def table(load, size, _, seed):
    return classification(*shuffled(*load(return_X_y=True), size, seed))


def good_wine(folder, seed):
    rows = np.loadtxt(Path(folder, "uci/wine-quality-red.txt"))
    return classification(*shuffled(rows[:, :-1], (rows[:, -1:] > 5).astype(np.float32), 800, seed))


def imbalanced(_, seed):
    x, y = datasets.make_classification(600 + TEST_ROWS, 25, n_informative=8, weights=[0.2], random_state=seed)
    return classification(*shuffled(x, y, 600, seed))


def sequences(_, seed):
    """The label is the commonest of the first four symbols of twelve, and in a tenth of the cases random."""
    torch.manual_seed(1000 + seed)
    x = torch.randint(12, (500 + TEST_ROWS, 10))
    y = functional.one_hot(x).sum(1)[:, :4].argmax(1)
    return shuffled(x, torch.where(torch.rand(len(y)) < 0.1, torch.randint_like(y, 4), y), 500, seed)


def handwriting(size, folder, seed):
    x, y, test_x, test_y = mnist.load(Path(folder, "mnist"))
    return *shuffled(x, y, size, seed)[:2], test_x, test_y


mse, entropy, binary = functional.mse_loss, functional.cross_entropy, functional.binary_cross_entropy_with_logits
cancer = partial(table, datasets.load_breast_cancer, 250)
friedman_1 = partial(friedman, datasets.make_friedman1, 400, n_features=20, noise=1.0)
friedman_2 = partial(friedman, datasets.make_friedman2, 200, noise=125.0)
friedman_3 = partial(friedman, datasets.make_friedman3, 300, noise=0.1)

# The tuner's constants were chosen on these.
TUNING = {
    "diabetes": Task(diabetes, mlp(10, 50, 1), mse, 200, 32, 1e-2),
    "concrete": Task(partial(uci, "concrete"), mlp(8, 50, 1), mse, 200, 32, 1e-2),
    "Friedman 1": Task(friedman_1, mlp(20, 64, 64, 1), mse, 200, 32, 1e-2),
    "wide linear": Task(partial(generated, linear_targets, 100, 150), mlp(150, 1), mse, 1000, 100, 1e-2),
    "Poisson": Task(partial(generated, curved_counts, 500, 10), mlp(10, 64, 64, 1), poisson, 100, 32, 3e-3),
    "digits": Task(partial(digits, 1000), mlp(64, 100, 10), entropy, 100, 32, 1e-2),
    "digits, linear": Task(partial(digits, 300), mlp(64, 10), entropy, 150, 50, 3e-2),
    "cancer, weighted": Task(cancer, mlp(30, 64, 64, 2, activation=nn.Tanh), weighted, 100, 32, 3e-3),
    "MNIST 2,000": Task(partial(handwriting, 2000), mlp(784, 100, 10), entropy, 60, 64, 3e-3),
}
HELD_OUT = {
    "energy": Task(partial(uci, "energy"), mlp(8, 50, 1), mse, 200, 32, 1e-2),
    "yacht": Task(partial(uci, "yacht"), mlp(6, 50, 1), mse, 400, 32, 1e-2),
    "wine": Task(partial(uci, "wine-quality-red"), mlp(11, 50, 1), mse, 100, 32, 1e-2),
    "wine, deep": Task(partial(uci, "wine-quality-red"), mlp(11, 64, 64, 64, 1), mse, 40, 64, 1e-3),
    "Friedman 2, SGD": Task(friedman_2, mlp(4, 100, 100, 1), mse, 200, 32, 2e-2, SGD),
    "Friedman 3, deep": Task(friedman_3, mlp(4, 48, 48, 48, 48, 1, activation=nn.GELU), mse, 150, 32, 3e-3),
    "three outputs": Task(partial(generated, three_targets, 400, 12), mlp(12, 64, 64, 3), mse, 150, 50, 5e-3),
    "wide network": Task(partial(generated, factor_targets, 150, 400), mlp(400, 32, 1), mse, 200, 32, 3e-3),
    "wide logistic": Task(partial(generated, logistic_targets, 200, 300), mlp(300, 2), entropy, 200, 50, 5e-2, SGD),
    "wide Poisson": Task(partial(generated, linear_counts, 120, 160), mlp(160, 1), poisson, 400, 40, 1e-2),
    "cultivars": Task(partial(table, datasets.load_wine, 90), mlp(13, 64, 3), entropy, 150, 16, 5e-3),
    "good wine": Task(good_wine, mlp(11, 64, 64, 1), binary, 60, 64, 5e-3),
    "imbalanced": Task(imbalanced, mlp(25, 48, 48, 2, activation=nn.SiLU), weighted, 80, 50, 3e-2, SGD),
    "transformer": Task(sequences, Transformer, entropy, 40, 32, 3e-3),
    "digits, deep, SGD": Task(partial(digits, 500), mlp(64, 100, 100, 100, 10), entropy, 80, 32, 5e-2, SGD),
    "CNN": Task(partial(handwriting, 5000), mnist.cnn, entropy, 20, 64, 3e-3),
    "MNIST": Task(partial(handwriting, 60000), mlp(784, 100, 10), entropy, 15, 128, 3e-3),
}
TASKS = TUNING | HELD_OUT
