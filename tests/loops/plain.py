"""The plain single-process loop that every other loop must equal."""

from functools import partial

import torch

from tests.problems import batches, mlp, train
from torchprior import attach

ADAM = partial(torch.optim.Adam, lr=0.05)
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
STEPS = 24


def set_up(prior, way, make=ADAM, model=None):
    """Return a model, its optimizer and its priors. Under ``bind``, adding the penalty too changes nothing."""
    model = mlp() if model is None else model
    optimizer, priors = make(model.parameters()), attach(model, prior)
    if way == "bind":
        priors.bind(optimizer)
    return model, optimizer, priors


def plain(prior, way, make=ADAM, dtype=torch.float64):
    model, optimizer, priors = set_up(prior, way, make, mlp(dtype))
    found = train(model, optimizer, batches(STEPS, dtype=dtype), priors.penalty)
    assert (found == 0).any() == (way == "bind" and bool(priors.masks()))
    return found
