"""Small problems and optimizers that several test files share."""

import re
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn, optim

import torchprior


class Idle(optim.Optimizer):
    """Runs the hooks and nothing else."""

    def step(self):
        pass


class SignMomentum(optim.Optimizer):
    """An optimizer that torchprior has never heard of. Like many hand-written ones, it assigns to ``.data``."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                mean = self.state[p]["mean"] = 0.8 * self.state[p].get("mean", 0) + 0.2 * p.grad
                p.data = p.data - group["lr"] * mean.sign()


FIRST_ORDER = {
    "SGD": partial(optim.SGD, lr=0.2),
    "momentum": partial(optim.SGD, lr=0.03, momentum=0.9),
    "Nesterov": partial(optim.SGD, lr=0.03, momentum=0.9, nesterov=True, foreach=True),
    "Adam": partial(optim.Adam, lr=0.03),
    "AdamW": partial(optim.AdamW, lr=0.03, weight_decay=0),
    "NAdam": partial(optim.NAdam, lr=0.03),
    "RAdam": partial(optim.RAdam, lr=0.05),
    "Adamax": partial(optim.Adamax, lr=0.1),
    "RMSprop": partial(optim.RMSprop, lr=0.03),
    "Adagrad": partial(optim.Adagrad, lr=0.5),
    "Adadelta": partial(optim.Adadelta, lr=2.0, eps=1e-4),
    "Adafactor": partial(optim.Adafactor, lr=0.03, eps=(None, 1.0)),
    "Muon": partial(optim.Muon, lr=0.05, weight_decay=0, momentum=0.8),
    "hand-written": partial(SignMomentum, lr=0.02),
}


def weights(*values, dtype=torch.float64):
    """Return a module whose only parameter, ``weight``, is one row of ``values``."""
    model = nn.Linear(len(values), 1, bias=False, dtype=dtype)
    model.weight.data = torch.tensor([values], dtype=dtype)
    return model


def mlp(dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).to(dtype)


class WithLoss(nn.Module):
    """``mlp`` in the form that transformers' Trainer takes."""

    def __init__(self, seed):
        super().__init__()
        self.net = mlp(torch.float32, seed)

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.net(x), labels)}


def batches(count, size=8, dtype=torch.float64):
    """Return batches for ``mlp``. Only two of the six inputs matter."""
    x = torch.randn(count, size, 6, dtype=dtype, generator=torch.Generator().manual_seed(1))
    return list(zip(x, torch.stack([x[..., 0], x[..., 1], x[..., 0] - x[..., 1]], -1), strict=True))


def train(model, optimizer, data, penalty=lambda: 0):
    for x, y in data:
        optimizer.zero_grad()
        (nn.functional.mse_loss(model(x), y) + penalty()).backward()
        optimizer.step()
    return flat(model)


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def assert_same_weights(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    assert torch.equal(actual == 0, expected == 0)


@cache
def regression():
    """Return 200 rows of 12 inputs, of which 3 matter, and scikit-learn's answer under a strength of 0.3."""
    from sklearn.linear_model import Lasso

    x = torch.randn(200, 13, generator=torch.Generator().manual_seed(0))
    x, y = x[:, :12], 2 * x[:, :1] - 1.5 * x[:, 1:2] + x[:, 2:3] + 0.3 * x[:, 12:]
    lasso = Lasso(0.3 / 2, fit_intercept=False, tol=1e-10).fit(x.double(), y.double())
    assert (lasso.coef_ == 0).sum() == 9
    return x, y, torch.tensor(lasso.coef_).float()


def recipe(page, name, **names):
    """Return the class of that name in a page of the docs. ``names`` stand for what the page defines before it."""
    blocks = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8").split("```")
    [code] = [block.removeprefix("python") for block in blocks if re.search(rf"\nclass {name}\b", block)]
    namespace = {"torch": torch, "nn": nn} | vars(torchprior) | names
    exec(code, namespace)
    return namespace[name]
