"""The tasks of the selection benchmark. Each draws its data from torch's seed."""

import math
from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tasks import TEST_ROWS, binary, mse, poisson, regression, shuffled
from torch.nn import functional

NOISE_COLUMNS = 50  # that are added to a real table


class Task(NamedTuple):
    draw: Callable  # (data folder, seed) -> train inputs, targets, test inputs, targets, and which weights are useful
    loss: Callable = mse
    hidden: tuple = ()
    epochs: int = 1000
    batch: int = 10**6
    rate: float = 0.03
    groups: torch.Tensor | None = None


def cox(risk, target):
    """The partial likelihood. ``target`` has the time, and 1 for an event or 0 if it is censored."""
    order = target[:, 0].argsort(descending=True)
    return ((risk[order, 0].logcumsumexp(0) - risk[order, 0]) * target[order, 1]).mean()


def normal(f):
    return f + torch.randn_like(f)


def heavy_tailed(f):
    return f + torch.distributions.StudentT(2.0).sample(f.shape)


def log_normal(f):
    return (normal(f) / 3).exp()


def labels(f):
    return torch.bernoulli(f.sigmoid())


def counts(f):
    return torch.poisson((1 + f).exp())


def survival(f):
    event, censoring = -torch.rand_like(f).log() / f.exp(), -2 * torch.rand_like(f).log()
    return torch.cat([event.minimum(censoring), (event < censoring).float()], 1)


def cut(x, y, useful):
    return x[TEST_ROWS:], y[TEST_ROWS:], x[:TEST_ROWS], y[:TEST_ROWS], useful


def linear(rows, inputs, true, sizes=(1.0, 2.0, 3.0), correlation=0.0, targets=normal, decades=0):
    """Neighbouring inputs have this correlation, and their units span so many decades."""

    def draw(*_):
        x = torch.randn(inputs, rows + TEST_ROWS)
        for column in range(1, inputs if correlation else 0):
            x[column] = correlation * x[column - 1] + math.sqrt(1 - correlation**2) * x[column]
        w = torch.zeros(inputs, 1)
        w[torch.randperm(inputs)[:true], 0] = torch.tensor(sizes)[torch.randint(len(sizes), (true,))]
        w *= torch.randn_like(w).sign()
        return cut(x.T * 10 ** (decades * (torch.rand(inputs) - 0.5)), targets(x.T @ w), w.T != 0)

    return draw


LEVELS = torch.tensor([2, 3, 5, 8, 16] * 4)
CATEGORIES = torch.arange(len(LEVELS)).repeat_interleave(LEVELS)


def categories(*_):
    """Twenty one-hot categories, whose later levels are rare. The first four matter."""
    levels = [torch.multinomial(1 / torch.arange(1.0, n + 1), 300 + TEST_ROWS, True) for n in LEVELS]
    x = torch.cat([functional.one_hot(each, n) for each, n in zip(levels, LEVELS, strict=True)], 1).float()
    w = (-1.0) ** torch.arange(len(CATEGORIES)) * 0.6 * (CATEGORIES < 4)
    return cut(x, normal(x @ w[:, None]), w[None] != 0)


def lorenz(*_):
    """Its derivatives, with a noise of 1, over all 19 monomials up to the third degree, in their own units."""
    points, point = [], np.array([-8.0, 7.0, 27.0]) + torch.randn(3).numpy()

    def slope(x, y, z):
        return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    for _ in range(1000 + TEST_ROWS):
        points.append(point := point + 0.01 * slope(*(point + 0.005 * slope(*point))))
    states, slopes = torch.tensor(np.array(points)), torch.tensor(slope(*np.array(points).T).T)
    terms = [list(term) for degree in (1, 2, 3) for term in combinations_with_replacement(range(3), degree)]
    true = [[0], [1]], [[0], [1], [0, 2]], [[2], [0, 1]]
    x = torch.stack([states[:, term].prod(1) for term in terms], 1)
    return cut(x.float(), normal(slopes.float()), torch.tensor([[term in own for term in terms] for own in true]))


def curved(function, rows, inputs, true, draw_inputs=torch.randn, targets=normal, raw=False):
    """Unless they are left raw, the inputs are standardised, and so are the targets of a regression."""

    def draw(*_):
        x = draw_inputs(rows + TEST_ROWS, inputs)
        y = targets(function(x)[:, None])
        if not raw:
            x, y = (x - x.mean(0)) / x.std(0), y if targets is labels else (y - y.mean()) / y.std()
        return cut(x, y, torch.arange(inputs)[None] < true)

    return draw


def gaps(true):
    return curved(lambda x: 10 * (x[:, 0:true:2] - x[:, 1:true:2]).abs().sum(1), 500, 50, true)


def friedman(x):
    return 10 * (math.pi * x[:, 0] * x[:, 1]).sin() + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]


def ring(x):
    return 2 * (x[:, 0] ** 2 + x[:, 1] ** 2 - 1.5) + 2 * x[:, 2] * x[:, 3].sign()


def stripes(x):
    return 3 * (2 * x[:, 0] + x[:, 1]).cos() + 2 * x[:, 2].tanh()


def hinges(x):
    return 2 * x[:, :3].amax(1) + 1.5 * x[:, 3] * x[:, 4].tanh()


def bump(x):
    return 6 * (-8 * (x[:, :2] - 0.4).square().sum(1)).exp() + 4 * (x[:, 2] > 0.5).ne(x[:, 3] > 0.5) + 20


def uci(name, folder, seed):
    """The noise columns are shuffled copies of the real ones. Those count as useful, though not all need be."""
    table, rng = np.loadtxt(Path(folder, f"uci/{name}.txt")), np.random.default_rng(seed)
    real = table.shape[1] - 1
    x = np.column_stack([table[:, :-1], *(rng.permutation(table[:, i % real]) for i in range(NOISE_COLUMNS))])
    return *regression(*shuffled(x, table[:, -1], len(x) * 4 // 5, seed)), torch.arange(x.shape[1])[None] < real


MINIBATCHES = {"epochs": 100, "batch": 50, "rate": 0.01}
TABLES = {"concrete": "concrete", "energy": "energy", "yacht": "yacht", "wine": "wine-quality-red"}

LINEAR = {
    **{f"70 x 250, {true} true": Task(linear(70, 250, true)) for true in (5, 10, 15)},
    "150 x 1,000, correlated 0.5": Task(linear(150, 1000, 10, correlation=0.5)),
    "300 x 200, correlated 0.8": Task(linear(300, 200, 10, correlation=0.8)),
    "300 x 200, mixed units": Task(linear(300, 200, 10, decades=4)),
    "logistic": Task(linear(300, 200, 5, (1.0, 2.0), targets=labels), binary),
    "Poisson": Task(linear(200, 200, 5, (0.3, 0.6), targets=counts), poisson),
    "Cox": Task(linear(200, 100, 5, (0.7, 1.0), targets=survival), cox),
    "Huber, heavy tails": Task(linear(150, 200, 5, targets=heavy_tailed), functional.huber_loss),
    "categories": Task(categories, groups=CATEGORIES),
    "Lorenz": Task(lorenz, rate=1e-4),
}
NETWORKS = {
    **{f"gaps, {true} true": Task(gaps(true), hidden=(20,)) for true in (8, 12)},
    "Friedman 1": Task(curved(friedman, 500, 100, 5, torch.rand), hidden=(64,), **MINIBATCHES),
    "ring, classifier": Task(curved(ring, 1000, 40, 4, targets=labels), binary, (32, 32), **MINIBATCHES),
    "stripes, three layers": Task(curved(stripes, 1500, 20, 3, targets=labels), binary, (40, 40, 40), **MINIBATCHES),
    "hinges, three layers": Task(curved(hinges, 700, 35, 5), hidden=(20, 50, 50), **MINIBATCHES),
    "hinges, wide": Task(curved(hinges, 700, 35, 5), hidden=(128, 128), **MINIBATCHES | {"rate": 0.003}),
    "hinges, many rows": Task(curved(hinges, 6000, 35, 5), hidden=(48, 48), epochs=20, batch=100, rate=0.002),
    "hinges, log-normal": Task(curved(hinges, 900, 35, 5, targets=log_normal), hidden=(48, 24), **MINIBATCHES),
    "Friedman 1, raw": Task(curved(friedman, 500, 100, 5, torch.rand, raw=True), hidden=(64,), **MINIBATCHES),
    "bump and parity, raw": Task(curved(bump, 800, 30, 4, torch.rand, raw=True), hidden=(40, 40), **MINIBATCHES),
}
REAL = {name: Task(partial(uci, file)) for name, file in TABLES.items()} | {
    f"{name}, network": Task(partial(uci, file), hidden=(32,), **MINIBATCHES) for name, file in TABLES.items()
}
NOISE = {
    "noise, 70 x 250": Task(linear(70, 250, 0)),
    "noise, logistic": Task(linear(100, 500, 0, targets=labels), binary),
    "noise, network": Task(gaps(0), hidden=(20,)),
    "noise, deep classifier": Task(linear(400, 50, 0, targets=labels), binary, (64, 64), **MINIBATCHES),
}
TASKS = LINEAR | NETWORKS | REAL | NOISE
