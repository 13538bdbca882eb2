"""The two measurements that tell memorising from learning."""

import math

import pytest
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional as F

from tests.curvature.models import in_batches
from torchprior.curvature import baseline, familiarity
from torchprior.curvature.objective import Objective


def measured(model, x, y, loss_fn=F.cross_entropy):
    objective = Objective(model, loss_fn, in_batches(x, y, 50), None, len(x))
    with objective.inspecting(0):
        return baseline.measure(objective, objective.read(len(x)))


def noisy(rows, classes):
    x = torch.randn(rows, 12)
    return x, torch.distributions.Categorical(logits=1.5 * x[:, :classes]).sample()


@pytest.mark.parametrize("classes", [2, 5])
def test_a_linear_model_s_baseline_is_the_held_out_loss_of_logistic_regression(classes):
    x, y = noisy(900, classes)
    held = baseline._is_held_out((x, y))
    rival = LogisticRegressionCV(scoring="neg_log_loss", l1_ratios=(0,), use_legacy_attributes=False)
    expected = log_loss(y[held], rival.fit(x[~held], y[~held]).predict_proba(x[held]))
    assert measured(nn.Linear(12, classes), x, y) == pytest.approx((expected, math.log(classes)), rel=0.03)


def test_one_logit_gives_what_two_do():
    x, y = noisy(900, 2)
    one = measured(nn.Linear(12, 1), x, y[:, None].float(), F.binary_cross_entropy_with_logits)
    assert one == pytest.approx(measured(nn.Linear(12, 2), x, y), rel=0.02)


def test_random_labels_give_the_loss_of_guessing_though_the_rows_can_be_fitted():
    found = measured(nn.Linear(400, 3), torch.randn(300, 400), torch.randint(3, (300,)))
    assert found.loss == pytest.approx(math.log(3), rel=0.05) and found.most_loss == math.inf


def test_copies_of_a_row_are_held_out_together():
    x, y = torch.randn(150, 200).repeat(3, 1), torch.randint(3, (150,)).repeat(3)
    assert measured(nn.Linear(200, 3), x, y).loss > 0.9 * math.log(3)


@pytest.mark.parametrize("x", [1e-9 * torch.randn(3000, 4), torch.randint(2, (3000, 30)), torch.arange(3000)])
def test_a_third_of_the_rows_is_held_out(x):
    assert baseline._is_held_out({"x": x}).float().mean() == pytest.approx(1 / 3, abs=0.04)


def test_a_model_that_has_been_trained_has_no_baseline():
    model, (x, y) = nn.Linear(12, 2), noisy(300, 2)
    model.weight.data = 1.5 * torch.eye(2, 12)
    assert measured(model, x, y) is None


class Lookup(nn.Module):
    """It is sure of its own rows, and less so of any others."""

    def __init__(self, x):
        super().__init__()
        self.rows = nn.Parameter(x.clone())

    def forward(self, x):
        return (x[:, None] - self.rows).square().sum(2).amin(1, True).neg().exp() * torch.tensor([1.0, -1.0])


def knows(model, x, forward=None):
    objective = Objective(model, F.cross_entropy, in_batches(x, torch.randint(2, (len(x),)), 50), forward, len(x))
    with objective.inspecting(0):
        return familiarity.knows_its_rows(objective)


def test_a_lookup_table_knows_its_rows_and_a_rule_does_not():
    x = torch.randn(300, 8)
    assert knows(Lookup(x), x) and not knows(Lookup(torch.randn(300, 8)), x) and not knows(nn.Linear(8, 2), x)


@pytest.mark.parametrize("error", [ValueError, AssertionError])
def test_a_model_may_refuse_mixed_rows(error):
    def one_hot_only(model, batch):
        if (batch[0].sum(1) != 1).any():
            raise error("not one-hot")
        return model(batch[0]), batch[1]

    x = F.one_hot(torch.randint(8, (300,))).float()
    assert not knows(Lookup(x), x, one_hot_only)
