"""Training runs that the tests of ``EvidenceTuner`` share."""

from functools import partial
from itertools import pairwise

import torch
from sklearn.datasets import load_diabetes, load_digits
from sklearn.preprocessing import scale
from torch import nn
from torch.utils.data import TensorDataset

from tests.problems import mlp
from torchprior import GaussianPrior, attach

ADAM = partial(torch.optim.Adam, lr=0.02, fused=True)


def pairs(model, batch):
    return model(batch[0]), batch[1]


def fit(model, priors, tuner, loss_fn, loader, epochs, optimizer=ADAM, forward=pairs, bind=True):
    """Train on a cosine schedule, and return the tuner's last update."""
    optimizer = optimizer([p for p in model.parameters() if p.requires_grad])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    if bind:
        priors.bind(optimizer)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            (loss_fn(*forward(model, batch)) + (0 if bind else priors.penalty())).backward()
            optimizer.step()
        schedule.step()
        if tuner:
            tuner.step()
    return tuner and tuner.history[-1]


def network(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def diabetes():
    return map(scale, load_diabetes(return_X_y=True))


def digits():
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return torch.tensor(x / 16).float()[order], torch.tensor(y)[order]


def small(prior=None, **options):
    """Return a model with three outputs, its priors, and 200 examples with a noise of a third."""
    model, x = mlp(torch.float32), torch.randn(200, 6)
    priors = attach(model, prior or GaussianPrior(1), **{"dataset_size": 600} | options)
    return model, priors, TensorDataset(x, x[:, :3] + torch.randn(200, 3) / 3)
