"""Each row of the table in docs/why.md, with the prior taken from the page itself."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression, Ridge
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

import torchprior
from tests.problems import assert_same_weights, batches, flat, mlp, train
from torchprior import WEIGHTS, attach

PAGE = (Path(__file__).parents[1] / "docs/why.md").read_text(encoding="utf-8")
TABLE = PAGE.partition("| Elsewhere |")[2].partition("\n\n")[0]
ROWS = dict(re.findall(r"^\| (.+?) \| .+? \| `(.+)` \|$", TABLE, re.M))
X = np.random.default_rng(0).normal(size=(150, 6))
SIGNAL = X[:, :3] + 0.7 + 0.8 * np.random.default_rng(1).normal(size=(150, 3)) - [0, 0.5, 1]
EXACT = {"tol": 1e-12, "max_iter": 100_000}

KERAS = {"Keras `l2(c)`": lambda w: 0.1 * w.square().sum(), "Keras `l1(c)`": lambda w: 0.1 * w.abs().sum()}
DECAY = "`weight_decay=c` in SGD, Adam, RMSprop, ..."
REGRESSIONS = {
    "scikit-learn `Ridge(alpha)`": Ridge(20.0),
    "scikit-learn `Lasso(alpha)`": Lasso(0.15, **EXACT),
    "scikit-learn `ElasticNet(alpha, l1_ratio=r)`": ElasticNet(0.2, l1_ratio=0.7, **EXACT),
}
LOGISTIC = "scikit-learn `LogisticRegression(C)`, "
CLASSIFIERS = [  # the end of the row's name, and the number of logits
    *[("L2, one logit", 1), ("L2, two logits", 2), ("L2, three classes or more", 3)],
    *[("L1", 1), ("L1", 2), ("L1", 3)],
]


def prior_in(row, **names):
    return eval(ROWS[row], vars(torchprior) | names)


def solve(outputs, loss_fn, y, prior, on=WEIGHTS):
    model, x, y = nn.Linear(6, outputs).double(), torch.tensor(X), torch.tensor(y)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.7)
    attach(model, prior, on=on, dataset_size=y.numel()).bind(optimizer)
    for _ in range(600):
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
    return torch.cat([model.weight, model.bias[:, None]], 1).detach()


def test_every_row_is_tested():
    assert len(ROWS) == TABLE.count("\n") - 1
    assert set(ROWS) == {DECAY, *KERAS, *REGRESSIONS, *(LOGISTIC + row for row, _ in CLASSIFIERS)}


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
def test_weight_decay(kind):
    model, twin = mlp(), mlp()
    attach(model, prior_in(DECAY, c=0.1)).bind(optimizer := kind(model.parameters()))
    expected = train(twin, kind(twin.parameters(), weight_decay=0.1), batches(20))
    assert_same_weights(train(model, optimizer, batches(20)), expected)


@pytest.mark.parametrize("row", KERAS)
def test_the_terms_that_keras_adds_to_the_loss(row):
    model = mlp()
    torch.testing.assert_close(attach(model, prior_in(row, c=0.1)).penalty(), KERAS[row](flat(model)))


@pytest.mark.parametrize("row", REGRESSIONS)
@pytest.mark.parametrize("targets", [1, 3])
def test_regressions(row, targets):
    y = SIGNAL[:, :targets]
    fitted = REGRESSIONS[row].fit(X, y)
    prior = prior_in(row, alpha=fitted.alpha, r=getattr(fitted, "l1_ratio", None), N=y.size, T=targets)
    expected = np.column_stack([fitted.coef_.reshape(targets, 6), fitted.intercept_])
    assert_same_weights(solve(targets, mse_loss, y, prior), torch.tensor(expected), 1e-6)


@pytest.mark.parametrize(
    ("row", "logits", "solver"),
    [(*case, "saga") for case in CLASSIFIERS] + [("L2, one logit", 1, "liblinear"), ("L1", 1, "liblinear")],
)
def test_classifiers(row, logits, solver):
    y = SIGNAL.argmax(1) if logits == 3 else (SIGNAL[:, 0] > 0).astype(int)
    fitted = LogisticRegression(C=0.1, l1_ratio=float(row == "L1"), solver=solver, tol=1e-9, max_iter=10_000).fit(X, y)
    loss_fn, targets = (binary_cross_entropy_with_logits, 1.0 * y[:, None]) if logits == 1 else (cross_entropy, y)
    found = solve(logits, loss_fn, targets, prior_in(LOGISTIC + row, C=0.1), None if solver == "liblinear" else WEIGHTS)
    expected = torch.tensor(np.column_stack([fitted.coef_, fitted.intercept_]))
    if logits == 2:
        found = found[1:] - found[:1]
    if logits == 3:  # Adding one number to all the intercepts changes nothing.
        found[:, -1] -= (found - expected)[:, -1].mean()
    assert_same_weights(found, expected, 1e-5)
