"""Optimizers that wrap another, keep a second copy of the weights, or unscale gradients themselves."""

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import mse_loss

from tests.problems import assert_same_weights, flat, regression
from torchprior import GaussianPrior, LaplacePrior, attach

LASSO = LaplacePrior(strength=0.3)


def backward(model):
    x, y, _ = regression()
    model.zero_grad()
    mse_loss(model(x), y).backward()


class SAM(optim.Optimizer):
    """Sharpness-aware minimisation, with the interface of its usual implementations."""

    def __init__(self, params, base, rho, **settings):
        super().__init__(params, settings)
        self.base_optimizer, self.rho = base(self.param_groups, **settings), rho
        self.param_groups = self.base_optimizer.param_groups

    @torch.no_grad()
    def first_step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["home"] = param.data.clone()
            param += self.rho * param.grad / param.grad.norm()

    def second_step(self):
        for param in self.param_groups[0]["params"]:
            param.data = self.state[param]["home"]
        self.base_optimizer.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


def sharpness_aware(prior, with_closure, rho, decay=0.0):
    torch.manual_seed(0)
    model = nn.Linear(12, 1, bias=False)
    optimizer = SAM(model.parameters(), optim.SGD, rho, lr=0.05, weight_decay=decay)
    if prior is not None:
        attach(model, prior).bind(optimizer)
    for _ in range(300):
        backward(model)
        if with_closure:
            optimizer.step(lambda: backward(model))
        else:
            optimizer.first_step()
            backward(model)
            optimizer.second_step()
    return flat(model)


@pytest.mark.parametrize("with_closure", [False, True])
def test_sam_gets_the_prior_where_it_has_weight_decay(with_closure):
    expected = sharpness_aware(None, with_closure, 0.05, decay=0.3)
    assert_same_weights(sharpness_aware(GaussianPrior(strength=0.3), with_closure, 0.05), expected, 1e-6)


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize("rho", [1e-4, 0.05])
def test_sam_stays_within_its_radius_of_the_lasso(with_closure, rho):
    assert_same_weights(sharpness_aware(LASSO, with_closure, rho), regression()[2], rho)
