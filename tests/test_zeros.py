"""Bound sparse priors reach the MAP estimate, zeros included."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression
from torch import nn

import torchprior
from tests.problems import FIRST_ORDER, assert_same_weights, batches, flat, mlp, train, weights
from torchprior import WEIGHTS, ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior

N, D = 1024, 20
EXACT = {"fit_intercept": False, "tol": 1e-12, "max_iter": 100_000}


def draw(seed, outputs, correlation):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(N, D))
    for column in range(1, D):  # Each input is correlated with the one before it.
        x[:, column] = correlation * x[:, column - 1] + math.sqrt(1 - correlation**2) * x[:, column]
    truth = np.zeros((outputs, D))
    truth[:, :4] = rng.uniform(0.6, 1.2, (outputs, 4)) * rng.choice([-1, 1], (outputs, 4))
    return rng, x, x @ truth.T


def group_lasso(x, y, strength):
    """Solve by proximal gradient descent, and check the optimality conditions."""
    w, gram, cross = np.zeros((y.shape[1], D)), x.T @ x / N, y.T @ x / N
    rate = 1 / np.linalg.norm(gram, 2)
    for _ in range(3000):
        w = w - rate * (w @ gram - cross)
        w *= np.maximum(0, 1 - rate * strength / np.linalg.norm(w, axis=0))
    pull, norms = cross - w @ gram, np.linalg.norm(w, axis=0)
    np.testing.assert_allclose(pull[:, norms > 0], strength * w[:, norms > 0] / norms[norms > 0], atol=1e-12)
    assert (np.linalg.norm(pull[:, norms == 0], axis=0) < strength).all()
    return w


@cache
def problem(name, seed, correlation):
    """Return inputs, targets, the inverse link, the prior and the solution by another method."""
    rng, x, clean = draw(seed, {"groups": 3, "large groups": 40}.get(name, 1), correlation)
    y, link = clean + 0.5 * rng.normal(size=clean.shape), torch.clone
    if name == "lasso":
        prior, solution = LaplacePrior(strength=0.1), Lasso(0.1, **EXACT).fit(x, y).coef_
    elif name == "elastic net":
        prior = ElasticNetPrior(LaplacePrior(strength=0.12), GaussianPrior(strength=0.08))
        solution = ElasticNet(0.2, l1_ratio=0.6, **EXACT).fit(x, y).coef_
    elif name == "logistic":
        y, link = 1.0 * (rng.logistic(size=clean.shape) < 2 * clean), torch.sigmoid
        prior = LaplacePrior(strength=0.05)
        solver = LogisticRegression(C=1 / (0.05 * N), l1_ratio=1, solver="saga", random_state=0, **EXACT)
        solution = solver.fit(x, y.ravel()).coef_
    else:
        strength = 0.1 if name == "groups" else 0.2
        prior, solution = GroupLaplacePrior(strength=strength, dim=1), group_lasso(x, y, strength)
    solution = torch.tensor(solution).reshape(-1, D)
    assert 0 < solution.count_nonzero() < solution.numel()
    return torch.tensor(x), torch.tensor(y), link, prior, solution


def descend(model, optimizer, gradient, steps, schedule):
    rate = optimizer.defaults["lr"]
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * schedule(step / steps)
        model.weight.grad = gradient(model.weight.detach())
        optimizer.step()
    return model.weight.detach()


def level_then_falling(progress):
    """Optimizers that normalise their steps come only as close as the rate is small."""
    return min(1, 1e-8 ** (1.5 * progress - 0.5))


def solve(name, seed, optimizer, steps, schedule, rows, correlation=0.0):
    x, y, link, prior, solution = problem(name, seed, correlation)
    torch.manual_seed(seed)
    model = nn.Linear(D, y.shape[1], bias=False, dtype=torch.float64)
    optimizer = FIRST_ORDER[optimizer](model.parameters())
    torchprior.attach(model, prior).bind(optimizer)

    def gradient(w):
        inputs, targets = take()
        return (link(inputs @ w.T) - targets).T @ inputs / len(inputs)

    take = rows(x, y).__next__
    return descend(model, optimizer, gradient, steps, schedule), solution


def whole(x, y):
    while True:
        yield x, y


def shuffled(x, y):
    while True:
        order = torch.randperm(N)
        yield from zip(x[order].split(32), y[order].split(32), strict=True)


PROBLEMS = ["lasso", "elastic net", "logistic", "groups"]


@pytest.mark.parametrize("optimizer", FIRST_ORDER)
@pytest.mark.parametrize("name", PROBLEMS)
def test_full_batch_reaches_the_solution(name, optimizer):
    assert_same_weights(*solve(name, 0, optimizer, 2400, level_then_falling, whole), 1e-6)


@pytest.mark.parametrize("optimizer", FIRST_ORDER)
@pytest.mark.parametrize("name", [*PROBLEMS, "large groups"])
def test_minibatches_reach_the_same_zeros(name, optimizer):
    steps = 3200 if name == "logistic" else 1600  # Its curvature is a fifth of the others'.
    for seed in range(3):
        found = solve(name, seed, optimizer, steps, lambda progress: (1 - progress) ** 3, shuffled)
        assert_same_weights(*found, 0.01)


@pytest.mark.parametrize("optimizer", ["SGD", "momentum", "Adam", "RMSprop"])
@pytest.mark.parametrize("name", ["lasso", "elastic net", "groups"])
@pytest.mark.parametrize("correlation", [0.5, 0.8])
def test_minibatches_reach_the_same_zeros_among_correlated_inputs(name, optimizer, correlation):
    for seed in range(2):
        found, solution = solve(name, seed, optimizer, 3200, lambda t: (1 - t) ** 3, shuffled, correlation)
        torch.testing.assert_close(found, solution, rtol=0, atol=0.01)
        # Under noise, an input on which the data pull within 1% of the strength may end on either side.
        x, y, *_ = problem(name, seed, correlation)
        pull = ((y - x @ solution.T).T @ x / N).norm(dim=0)
        decided = solution.any(0) | (pull < 0.99 * (0.12 if name == "elastic net" else 0.1))
        assert decided.sum() >= D - 1 and torch.equal(found[:, decided] == 0, solution[:, decided] == 0)


@pytest.mark.parametrize("optimizer", FIRST_ORDER)
@pytest.mark.parametrize(
    ("targets", "strength", "expected"), [((3.0,), 0.5, (2.5,)), ((3.0,), 2, (1.0,)), ((3.0, 0.5), 1, (2.0, 0.0))]
)
def test_soft_threshold_of_a_quadratic(optimizer, targets, strength, expected):
    model, targets = weights(*[0.1] * len(targets)), torch.tensor([targets], dtype=torch.float64)
    optimizer = FIRST_ORDER[optimizer](model.parameters())
    torchprior.attach(model, LaplacePrior(strength=strength)).bind(optimizer)
    found = descend(model, optimizer, lambda w: w - targets, 1500, level_then_falling)
    assert_same_weights(found, weights(*expected).weight.detach(), 1e-6)


def test_default_adamw_decay_does_not_disturb_the_zeros():
    model = weights(0.1, 0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    torchprior.attach(model, LaplacePrior(strength=1)).bind(optimizer)
    found = descend(model, optimizer, lambda w: w - torch.tensor([3, 0.5]), 1500, lambda _: 1)
    # AdamW rests where the gradient, the prior's included, is -weight_decay * sqrt(v) * w.
    root = (optimizer.state[model.weight]["exp_avg_sq"][0, 0].item() / (1 - 0.999**1500)) ** 0.5
    assert_same_weights(found, weights(2 / (1 + 0.01 * root), 0).weight.detach(), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("elastic", [False, True])
def test_per_element_loc_and_strength_give_the_closed_form(dtype, elastic):
    targets, loc, strength = torch.randn(1, 50).double(), torch.randn(50).double(), torch.rand(50).double()
    prior = LaplacePrior(strength=strength, loc=loc)
    prior = ElasticNetPrior(prior, GaussianPrior(strength=0.5, loc=loc)) if elastic else prior
    model = weights(*[0.0] * 50, dtype=dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    priors = torchprior.attach(model, prior)
    priors.bind(optimizer)
    found = descend(model, optimizer, lambda w: (w - targets).to(dtype), 400, lambda _: 1)
    moved = (targets - loc).sign() * ((targets - loc).abs() - strength).clamp(min=0) / (1.5 if elastic else 1)
    torch.testing.assert_close(found.double(), loc + moved, rtol=0, atol=8 * torch.finfo(dtype).eps)
    held = (targets - loc).abs() < strength - 4 * torch.finfo(dtype).eps
    assert held.any() and not priors.masks()["weight"][held].any()
    assert priors.sparsity() == (found == loc.to(dtype)).double().mean()


@pytest.mark.parametrize("optimizer", ["SGD", "momentum", "Adam"])
@pytest.mark.parametrize("seed", range(2))
def test_warm_started_path_has_the_zeros_of_each_stage(optimizer, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200, D)) + 0.6 * rng.normal(size=(200, 1))
    y = x @ (rng.normal(size=D) * 0.7 ** np.arange(D)) + 0.3 * rng.normal(size=200)
    gram, cross = torch.tensor(x.T @ x / 200), torch.tensor(y @ x / 200)
    model = weights(*[0.0] * D)
    optimizer = FIRST_ORDER[optimizer](model.parameters())
    priors = torchprior.attach(model, LaplacePrior(strength=1))
    priors.bind(optimizer)
    supports = set()
    for alpha in np.geomspace(0.9, 0.002, 20) * cross.abs().max().item():
        priors.multiplier = alpha
        found = descend(model, optimizer, lambda w: w @ gram - cross, 500, lambda t: min(1, 1e-3 ** (2 * t - 1)))
        assert_same_weights(found[0], torch.tensor(Lasso(alpha, **EXACT).fit(x, y).coef_), 1e-3)
        supports.add(int(found.count_nonzero()))
    assert len(supports) > 8


SPARSE = {
    "laplace": LaplacePrior,
    "group": GroupLaplacePrior,
    "elastic": lambda strength: ElasticNetPrior(LaplacePrior(strength=strength), GaussianPrior(strength=strength)),
}


@pytest.mark.parametrize("back_end", ["", "eager"])
@pytest.mark.parametrize("kind", [*SPARSE.values(), GaussianPrior])
@pytest.mark.parametrize("by_multiplier", [True, False])
@pytest.mark.parametrize("start", [0.0, 0.3])
def test_no_strength_is_no_prior_bit_for_bit(monkeypatch, back_end, kind, by_multiplier, start):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", back_end)
    results = []
    for with_prior in (False, True):
        model = nn.Linear(6, 3, bias=False)
        nn.init.constant_(model.weight, start)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        if with_prior:
            priors = torchprior.attach(model, kind(strength=torch.tensor([[9.0], [0], [0]])))
            priors.multiplier = 0 if by_multiplier else 1
            priors.bind(optimizer)
        results.append(train(model, optimizer, batches(20, dtype=torch.float32)).view(torch.int32))
    assert torch.equal(results[0][6:], results[1][6:])
    assert torch.equal(results[0][:6], results[1][:6]) == by_multiplier


def test_warm_up_from_zero_saves_a_network_with_a_zero_head():
    model, data = mlp(), batches(600, size=32)
    nn.init.zeros_(model[2].weight)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    priors = torchprior.attach(model, LaplacePrior(strength=0.01), on=WEIGHTS)
    priors.bind(optimizer)
    for step, batch in enumerate(data):
        priors.multiplier = min(1, step / 100)
        train(model, optimizer, [batch])
    assert not model[0].weight[:, 2:].any()
    assert nn.functional.mse_loss(model(data[0][0]), data[0][1]) < 0.05


def test_l1_in_the_loss_gives_no_zeros_and_bind_does():
    found = {}
    for way in ("loss", "bind"):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        priors = torchprior.attach(model, LaplacePrior(strength=0.02), on=WEIGHTS)
        if way == "bind":
            priors.bind(optimizer)
        train(model, optimizer, batches(300, size=32), priors.penalty)
        found[way] = priors.sparsity()
    assert found["loss"] == 0 and found["bind"] > 0.6


@pytest.mark.parametrize("optimizer", [torch.optim.LBFGS, torch.optim.Rprop])
@pytest.mark.parametrize("kind", SPARSE)
def test_optimizers_that_miss_the_zeros_are_refused(optimizer, kind):
    model = mlp()
    with pytest.raises(ValueError, match=rf"{optimizer.__name__} does not reach.*penalty\(\)"):
        torchprior.attach(model, SPARSE[kind](strength=0.1)).bind(optimizer(model.parameters()))


@pytest.mark.parametrize("back_end", ["", "eager"])
@pytest.mark.parametrize("kind", SPARSE)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("start", "in_gradient"), [(0.0, True), (1.0, True), (1.0, False)])
def test_a_broken_number_never_becomes_a_zero(monkeypatch, back_end, kind, bad, start, in_gradient):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", back_end)
    model = weights(start if in_gradient else bad, 0.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    priors = torchprior.attach(model, SPARSE[kind](strength=100.0))
    priors.bind(optimizer)
    for gradient in (bad if in_gradient else 0.0, 0.0, 0.0):
        model.weight.grad = weights(gradient, 0.0).weight.detach()
        optimizer.step()
        assert not flat(model)[0].isfinite() and not priors.penalty().isfinite()


@pytest.mark.parametrize(
    ("layer", "dim"), [(nn.Conv2d(3, 4, 2), 0), (nn.Conv2d(4, 3, 2), 1), (nn.ConvTranspose2d(3, 4, 2), 1)]
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_groups_are_indices_along_dim(layer, dim, layout):
    layer.to(memory_format=layout)
    target = torch.randn(layer.weight.shape).movedim(dim, 0)
    target *= (torch.tensor([3, 0.5, 2, 0.1]) / target.flatten(1).norm(dim=1)).view(4, 1, 1, 1)
    optimizer = torch.optim.SGD([layer.weight], lr=0.5)
    torchprior.attach(layer, GroupLaplacePrior(strength=1, dim=dim), on=WEIGHTS).bind(optimizer)
    found = descend(layer, optimizer, lambda w: w - target.movedim(0, dim), 100, lambda _: 1)
    assert_same_weights(found.movedim(dim, 0), target * torch.tensor([2 / 3, 0, 0.5, 0]).view(4, 1, 1, 1), 1e-5)


def test_each_element_of_a_vector_is_a_group():
    results = []
    for kind in (LaplacePrior, GroupLaplacePrior):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        torchprior.attach(model, kind(strength=0.1), on="*.bias").bind(optimizer)
        results.append(train(model, optimizer, batches(60)))
    assert torch.equal(*results) and (results[0] == 0).any()


def test_clamping_after_each_step_gives_the_non_negative_lasso():
    torch.manual_seed(0)
    x = torch.randn(100, 12, dtype=torch.float64) + torch.randn(100, 1, dtype=torch.float64)
    y = x @ torch.linspace(-1, 1, 12, dtype=torch.float64)
    model = torch.nn.Linear(12, 1, bias=False, dtype=torch.float64)
    torchprior.attach(model, LaplacePrior(strength=0.2)).bind(optimizer := torch.optim.SGD(model.parameters(), lr=0.03))
    for _ in range(1000):
        optimizer.zero_grad()
        (model(x)[:, 0] - y).square().mean().backward()
        optimizer.step()
        model.weight.data.clamp_(min=0)
    expected = torch.tensor(Lasso(0.1, positive=True, fit_intercept=False, tol=1e-12).fit(x, y).coef_)
    torch.testing.assert_close(model.weight[0], expected, atol=1e-6, rtol=0)
    assert torch.equal(model.weight[0] == 0, expected == 0)
