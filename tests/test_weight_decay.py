"""Weight decay is a Gaussian prior."""

import inspect

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import scale
from torch import nn, optim

from tests.problems import SignMomentum, assert_same_weights, batches, flat, mlp, train
from torchprior import WEIGHTS, GaussianPrior, attach, from_optimizer

DECOUPLED = (optim.AdamW, optim.Adafactor, optim.Muon)
VARIANTS = {"momentum": {"momentum": 0.9}, "nesterov": {"momentum": 0.9, "nesterov": True}}
VARIANTS |= {name: {name: True} for name in ("foreach", "fused", "amsgrad", "centered")}
COUPLED = [
    pytest.param(kind, options, id=f"{kind.__name__}-{variant}")
    for kind in vars(optim).values()
    if inspect.isclass(kind) and kind not in DECOUPLED and "weight_decay" in inspect.signature(kind).parameters
    for variant, options in {"plain": {}, **VARIANTS}.items()
    if options.keys() <= inspect.signature(kind).parameters.keys()
]


def run(kind, options, way):
    model = mlp()
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.05 * (way == "decay"), **options)
    priors = attach(model, GaussianPrior(strength=0.05))
    if way == "bind":
        priors.bind(optimizer)
    return train(model, optimizer, batches(100), priors.penalty if way == "penalty" else lambda: 0)


@pytest.mark.parametrize(("kind", "options"), COUPLED)
def test_coupled_decay_is_a_gaussian_prior(monkeypatch, kind, options):
    expected = run(kind, options, "decay")
    assert (run(kind, options, "none") - expected).abs().max() > 1e-5
    for back_end in ("", "eager"):
        monkeypatch.setenv("TORCHPRIOR_BACKEND", back_end)
        assert_same_weights(run(kind, options, "bind"), expected, 1e-10)
        assert_same_weights(run(kind, options, "penalty"), expected, 1e-8)
    model = mlp()
    priors = from_optimizer(model, kind(model.parameters(), weight_decay=0.05, **options))
    torch.testing.assert_close(priors.penalty(), 0.025 * flat(model).square().sum())


def test_adamw_is_not():
    assert (run(optim.AdamW, {}, "decay") - run(optim.AdamW, {}, "bind")).abs().max() > 0.01


def minimise(model, loss, priors, bind):
    optimizer = optim.LBFGS(
        model.parameters(), max_iter=500, tolerance_grad=1e-12, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        value = loss() + (0 if bind else priors.penalty())
        value.backward()
        return value

    if bind:
        priors.bind(optimizer)
    optimizer.step(closure)
    return flat(model)


@pytest.mark.parametrize("bind", [False, True])
@pytest.mark.parametrize("outputs", [1, 2])
def test_the_linear_map_is_ridge(bind, outputs):
    x, y = map(scale, load_diabetes(return_X_y=True))
    y = np.stack([y, y**2][:outputs], 1)
    model = nn.Linear(10, outputs).double()
    priors = attach(model, GaussianPrior(scale=0.05), on=WEIGHTS, dataset_size=y.size, mse_noise=0.7)
    found = minimise(model, lambda: nn.functional.mse_loss(model(torch.tensor(x)), torch.tensor(y)), priors, bind)
    ridge = Ridge(alpha=(0.7 / 0.05) ** 2).fit(x, y)
    np.testing.assert_allclose(found, np.append(ridge.coef_, ridge.intercept_), atol=1e-7)


@pytest.mark.parametrize("bind", [False, True])
def test_the_logistic_map_is_logistic_regression(bind):
    x, y = load_breast_cancer(return_X_y=True)
    x, model = scale(x), nn.Linear(30, 1).double()
    priors = attach(model, GaussianPrior(scale=0.3), on=WEIGHTS, dataset_size=len(y))
    loss = nn.BCEWithLogitsLoss()
    found = minimise(model, lambda: loss(model(torch.tensor(x))[:, 0], torch.tensor(1.0 * y)), priors, bind)
    fitted = LogisticRegression(C=0.3**2, solver="newton-cholesky", tol=1e-12).fit(x, y)
    np.testing.assert_allclose(found, np.append(fitted.coef_, fitted.intercept_), atol=1e-6)


def test_from_optimizer_follows_the_groups():
    model = mlp()
    groups = [{"params": model[0].weight}, {"params": model[2].weight, "weight_decay": 0.04}]
    optimizer = optim.SGD([*groups, {"params": model[0].bias, "weight_decay": 0}], weight_decay=0.01)
    rows = [line.split()[2:5] for line in str(from_optimizer(model, optimizer, dataset_size=100)).splitlines()]
    assert rows[1:5] == [["Gaussian", "1", "0.01"], ["none", "-", "-"], ["Gaussian", "0.5", "0.04"], ["none", "-", "-"]]
    assert from_optimizer(model, optim.AdamW(model.parameters(), weight_decay=0)).penalty() == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.AdamW, "no fixed prior"),
        (optim.Muon, "no fixed prior"),
        (lambda p: optim.Adafactor(p, weight_decay=0.1), "no fixed prior"),
        (lambda p: optim.RAdam(p, weight_decay=0.1, decoupled_weight_decay=True), "no fixed prior"),
        (lambda p: SignMomentum(p, 0.1), "not known how SignMomentum"),
        (lambda p: optim.SGD(mlp().parameters(), weight_decay=0.1), "not in this Linear"),
    ],
)
def test_from_optimizer_refuses(make, message):
    model = nn.Linear(2, 2, bias=False)
    with pytest.raises(ValueError, match=message):
        from_optimizer(model, make(model.parameters()))
