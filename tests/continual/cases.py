"""Small posteriors in both forms, and their precision as one matrix."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch.nn import functional as F

from tests.problems import batches, mlp
from torchprior import GaussianPrior, attach, continual, posterior

FORMS = ["dense", "Kronecker"]
DATA = batches(8)
SIZE, NOISE = 8 * 8 * 3, 0.5  # of DATA's targets


def in_form(form):
    """Make a small model count as a large one."""
    if form == "dense":
        return nullcontext()
    return mock.patch.multiple(continual, MOST_DENSE=0, MOST_DENSE_IN_ONE_LAYER=0)


def attached(model, prior, **options):
    return attach(model, prior, **{"dataset_size": SIZE, "mse_noise": NOISE} | options)


def learned(form, prior=None, model=None):
    """Return the posterior of ``mlp()`` on ``DATA``."""
    with in_form(form):
        return posterior(attached(model or mlp(), prior or GaussianPrior(0.7)), F.mse_loss, DATA)


def precision(model, prior, **options):
    """Return the Hessian of the penalty on one observation, which is the precision that acts."""
    params = [param for param in model.parameters() if param.requires_grad]
    penalty = attach(model, prior, dataset_size=1, **options).penalty()
    slopes = torch.autograd.grad(penalty, params, create_graph=True, materialize_grads=True)
    rows = (
        torch.autograd.grad(slope, params, retain_graph=True, materialize_grads=True)
        for slope in torch.cat([each.flatten() for each in slopes])
    )
    return torch.stack([torch.cat([each.flatten() for each in row]) for row in rows])


def stddevs(prior):
    return torch.cat([each.flatten() for each in prior.stddev().values()])


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
