"""Optimizers that wrap another, keep a second copy of the weights, or unscale gradients themselves."""

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import mse_loss

from tests.problems import assert_same_weights, flat, regression
from torchprior import GaussianPrior, GroupLaplacePrior, LaplacePrior, SparsityTuner, attach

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


@pytest.mark.parametrize("prior", [LASSO, GroupLaplacePrior(strength=0.3, dim=1)], ids=repr)
@pytest.mark.parametrize("bound", ["wrapper", "inner"])
@pytest.mark.parametrize("inner", [optim.SGD, optim.Adam])
def test_lookahead_keeps_the_zeros_when_it_syncs(prior, bound, inner):
    from timm.optim import Lookahead

    model = nn.Linear(12, 1, bias=False)
    optimizer = Lookahead(base := inner(model.parameters(), lr=0.05))
    attach(model, prior).bind(optimizer if bound == "wrapper" else base)
    for step in range(1, 606):
        backward(model)
        optimizer.step()
        if step >= 100:
            assert (model.weight == 0).sum() == 9
    optimizer.sync_lookahead()
    assert_same_weights(flat(model), regression()[2], 1e-3)


def test_a_tuner_reaches_its_target_under_lookahead():
    from timm.optim import Lookahead

    model = nn.Sequential(nn.Linear(12, 10, bias=False), nn.Tanh(), nn.Linear(10, 1, bias=False))
    optimizer, priors = Lookahead(optim.Adam(model.parameters(), lr=0.02)), attach(model, LASSO)
    priors.bind(optimizer)
    tuner = SparsityTuner(priors, 0.8, steps=300)
    for _ in range(300):
        backward(model)
        optimizer.step()
        tuner.step()
    optimizer.sync_lookahead()
    assert priors.sparsity() == 0.8


@pytest.mark.parametrize(
    "make",
    [
        lambda module, params: module.SGDScheduleFree(params, lr=0.2),
        lambda module, params: module.AdamWScheduleFree(params, lr=0.2),
        lambda module, params: module.RAdamScheduleFree(params, lr=0.2),
        lambda module, params: module.AdamWScheduleFreeReference(params, lr=0.2),
        lambda module, params: module.ScheduleFreeWrapper(optim.SGD(params, lr=0.2)),
    ],
)
def test_schedule_free_optimizers_keep_the_zeros_in_eval_mode(make):
    import schedulefree

    model = nn.Linear(12, 1, bias=False)
    optimizer = make(schedulefree, model.parameters())
    attach(model, LASSO).bind(optimizer)
    for _ in range(3):
        optimizer.train()
        for _ in range(300):
            backward(model)
            optimizer.step()
        optimizer.eval()
    assert_same_weights(flat(model), regression()[2], 1e-3)


class Unscaling(optim.Optimizer):
    """SGD that is handed the GradScaler, as apex's optimizers are."""

    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self, grad_scaler=None):
        if grad_scaler._per_optimizer_states[id(self)]["stage"].name == "READY":
            grad_scaler.unscale_(self)
        [param] = self.param_groups[0]["params"]
        if param.grad.isfinite().all():
            param -= 0.1 * param.grad


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("unscale_first", [False, True])
def test_an_optimizer_that_is_given_the_grad_scaler(back_end, unscale_first):
    (x, y, lasso), model = regression(), nn.Linear(12, 1, bias=False)
    optimizer, scaler = Unscaling(model.parameters(), {}), torch.amp.GradScaler("cpu", growth_interval=7)
    attach(model, LASSO).bind(optimizer)
    for step in range(200):
        optimizer.zero_grad()
        overflow, before = step % 10 == 0, flat(model)
        scaler.scale(mse_loss(model(x), y) * (1e38 if overflow else 1)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert not overflow or torch.equal(flat(model), before)
    assert_same_weights(flat(model), lasso, 1e-5)
