"""Inputs that a network's gradient does not show, and outliers that it can fit through any input."""

import math
from functools import partial

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

from tests.tuning.evidence_runs import network
from tests.tuning.selection_runs import ADAM, INPUTS, Run, linear
from torchprior import GroupLaplacePrior, LaplacePrior, attach
from torchprior.attachment import terms_of
from torchprior.curvature.objective import Objective
from torchprior.tuning import dependence, doubts, removal, stepwise
from torchprior.tuning.candidates import Candidates

pytestmark = pytest.mark.filterwarnings("ignore:SelectionTuner")


def trained(x, y, loss_fn=F.mse_loss, outputs=1, epochs=20, rate=0.01, **options):
    model = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, outputs))
    return Run(model, x, y, epochs, loss_fn, batch=50, optimizer=partial(ADAM, lr=rate), **options).train()


def friedman(x):
    return 10 * (math.pi * x[:, 0] * x[:, 1]).sin() + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]


def rare(rows, inputs):
    return torch.randn(rows, inputs).index_copy(1, torch.tensor([1]), (torch.arange(rows) % 100 == 0).float()[:, None])


CASES = {  # how to draw the inputs, the targets without their noise, and how many inputs matter
    "raw Friedman": (torch.rand, friedman, 5),
    "raw product": (torch.rand, lambda x: 20 * (x[:, 0] - 0.5) * (x[:, 1] - 0.5) + 5 * x[:, 2] + 10, 3),
    "wave": (torch.randn, lambda x: x[:, 0] + 1.5 * (3 * x[:, 1]).sin(), 2),
    "years": (lambda *size: 1990 + 10 * torch.randn(size), lambda x: ((x[:, 0] - 1990) / 10) ** 2, 1),
    "constant": (torch.rand, lambda x: 10 + 0 * x[:, 0], 0),
    "rare": (rare, lambda x: x[:, 0] + 8 * x[:, 1], 2),
}


@pytest.mark.parametrize("case", CASES)
def test_a_short_run_on_raw_data_keeps_the_true_inputs(case):
    draw, function, true = CASES[case]

    def kept(seed):
        torch.manual_seed(seed)
        x = draw(500, 20)
        return trained(x, function(x)[:, None] + 0.5 * torch.randn(500, 1)).kept

    assert sum(kept(seed) == list(range(true)) for seed in range(4)) >= 3


@pytest.mark.parametrize(
    ("function", "true"),
    [(lambda x: x[:, 0] * (1 + x[:, 1].square()), 2), (lambda x: x[:, :3].prod(1) + x[:, 3], 4)],
    ids=["a slope that follows a square", "a product of three"],
)
def test_an_effect_of_the_third_order_keeps_its_inputs_and_no_others(function, true):
    def kept(seed):
        torch.manual_seed(seed)
        x = torch.randn(1200, 30)
        model = nn.Sequential(nn.Linear(30, 32), nn.LayerNorm(32), nn.SiLU(), nn.Linear(32, 1))
        y = function(x)[:, None] + 0.2 * torch.randn(1200, 1)
        run = Run(model, x, y, 15, batch=60, optimizer=partial(ADAM, lr=0.01)).train()
        return [row["index"] for row in run.tuner.history[-1]["kept"]]

    assert sum(kept(seed) == list(range(true)) for seed in range(4)) >= 3


def test_a_network_that_has_not_learned_a_kept_input_says_so():
    x = torch.rand(500, 20)
    with pytest.warns(UserWarning, match="learned less than half the effect"):
        run = trained(x, friedman(x)[:, None] + torch.randn(500, 1))
    (row,) = (row for row in run.tuner.history[-1]["kept"] if row["index"] == 2)
    assert row["score"] > row["threshold"] > 4 and doubts.UNLEARNED in run.tuner.history[-1]["doubts"]


def test_a_classifier_of_many_classes_keeps_inputs_that_only_curve():
    x = torch.randn(1000, 12)
    labels = torch.multinomial(((x[:, :2] ** 2 - 1) @ torch.randn(2, 20)).softmax(1), 1)[:, 0]
    assert trained(x, labels, F.cross_entropy, outputs=20, epochs=5, rate=0.002).kept == [0, 1]


@pytest.mark.parametrize(
    "prior", [LaplacePrior(strength=1.0), GroupLaplacePrior(strength=1.0, groups=torch.arange(10) // 2)]
)
def test_single_weights_and_labelled_groups_are_kept_too(prior):
    def kept(seed):
        torch.manual_seed(seed)
        x, model = torch.rand(500, 10), network(10, 8, 1)
        y = 20 * (x[:, 2:3] - 0.5) ** 2 + 10 + 0.5 * torch.randn(500, 1)
        priors = attach(model, prior, on="0.weight", dataset_size=500)
        return Run(model, x, y, 20, priors=priors, batch=50, optimizer=partial(ADAM, lr=0.002)).train().kept

    assert sum(kept(seed) == ([2] if isinstance(prior, LaplacePrior) else [2, 3]) for seed in range(4)) >= 3


@pytest.mark.parametrize(("on", "columns"), [("1.weight", 6), (["1.weight", "3.weight"], 6), ("3.weight", 0)])
def test_only_data_are_tested_and_never_hidden_units(on, columns):
    model = nn.Sequential(nn.BatchNorm1d(6), *network(6, 9, 1))
    objective = Objective(model, F.mse_loss, [(torch.randn(50, 6), torch.randn(50, 1))], None, None)
    candidates = Candidates(terms_of(attach(model, INPUTS, on=on)), 0.05)
    with objective.inspecting(0):
        left = removal.leftovers(objective, candidates, candidates.exempt, {})
    assert left._gathered()[0][0].any(0).sum() == columns


def test_numbers_beside_an_embedding_are_tested():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.kinds = network(10 + 3, 32, 1), nn.Embedding(5, 3)

        def forward(self, x):
            return self.net(torch.cat([x[:, :10], self.kinds(x[:, 10].long())], 1))

    x = torch.cat([torch.rand(500, 10), torch.randint(5, (500, 1))], 1)
    y = 20 * (x[:, 2:3] - 0.5) ** 2 + 10 + 0.5 * torch.randn(500, 1)
    assert Run(Mixed(), x, y, 20, batch=50, optimizer=partial(ADAM, lr=0.01)).train().kept == [2]


class Tokens(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x.flatten(2).mT)).mean(1))


def pooled(convolution):
    return nn.Sequential(convolution, nn.Tanh(), nn.Flatten(2), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 1))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: pooled(nn.Conv1d(6, 8, 3)), [20]),
        (lambda: pooled(nn.Conv2d(6, 8, 3)), [8, 8]),
        (lambda: Tokens(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)), [40]),
    ],
    ids=["signal", "image", "tokens"],
)
def test_a_channel_that_acts_through_its_power_is_kept(make, shape):
    x = torch.randn(400, 6, *shape) * (0.5 + torch.rand(400, 6, *[1] * len(shape)))
    y = x[:, 4].flatten(1).square().mean(1, keepdim=True) + 0.2 * torch.randn(400, 1)
    run = Run(make(), x, y, 10, batch=50, optimizer=partial(ADAM, lr=0.003)).train()
    assert [row["index"] for row in run.tuner.history[-1]["kept"]] == [4]


def test_a_large_linear_model_keeps_no_input_that_it_cannot_use(monkeypatch):
    monkeypatch.setattr(stepwise, "LARGEST_JACOBIAN", 0)
    x = torch.randn(400, 10)
    assert linear(x, x[:, :1] + x[:, 1:2].cos() + 0.3 * torch.randn(400, 1), epochs=100).kept == [0]


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: (0.7 * x[:, :1] + 0.5 * x[:, 1:2] + 0.4 * torch.randn(len(x), 1)).exp(),
        lambda x: x[:, :1] ** 3 + 2 * x[:, 1:2] + 0.05 * torch.randn(len(x), 1),
    ],
    ids=["log-normal", "cube"],
)
def test_outliers_keep_no_useless_input(draw):
    def kept(seed):
        torch.manual_seed(seed)
        y = draw(x := torch.randn(500, 30))
        return trained(x, (y - y.mean()) / y.std(), epochs=60).kept

    assert sum(kept(seed) == [0, 1] for seed in range(4)) >= 3


def test_a_saving_is_twice_the_rise_in_the_squared_error_about_its_mean():
    x, y, model = torch.rand(90, 4, dtype=torch.float64), torch.randn(90, 2).double(), network(4, 5, 2).double()
    batches = [
        ([x[rows], "a leaf that keeps batches from being joined"], y[rows]) for rows in torch.arange(90).split(9)
    ]
    objective = Objective(model, F.mse_loss, batches, lambda model, batch: (model(batch[0][0]), batch[1]), None)
    candidates = Candidates(terms_of(attach(model, INPUTS, on="0.weight")), 0.05)
    with objective.inspecting(0):
        found, _ = removal.savings(objective, candidates, torch.arange(4), {}, torch.full([4], math.inf))
    spreads = torch.stack([(model(x * (torch.arange(4) != j)) - y).var(correction=0) for j in range(5)])
    torch.testing.assert_close(found, 2 * objective.size * (spreads[:4] - spreads[4]))


def found_in(table, residuals, chance=0.01, copies=1):
    return dependence.find(table[None], residuals, torch.zeros(table.shape[1], dtype=torch.bool), chance, copies)[0]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: (torch.randn(200, 8), torch.randn(200, 3)),
        lambda: (torch.randn(200, 8).exp(), torch.distributions.StudentT(2.0).sample((200, 1))),
        lambda: ((torch.rand(600, 8) < 0.05).float(), (torch.rand(600, 1) < 0.02).float()),
        lambda: (x := torch.randn(200, 8), x[:, :1].exp() * torch.randn(200, 1)),
    ],
    ids=["normal", "heavy tails", "rare", "unequal noise"],
)
def test_useless_columns_pass_no_more_often_than_the_chance(draw):
    passes = sum(bool(found_in(*draw(), chance=0.1).any()) for _ in range(200))
    assert stats.binomtest(passes, 200, 0.1, alternative="greater").pvalue > 0.01


def test_a_column_does_not_pass_for_being_like_a_better_one():
    x = torch.randn(2000, 4)
    x[:, 1] = 0.9 * x[:, 0] + 0.44 * x[:, 1]
    x[:, 3] = 7
    residuals = x[:, :1].square() + 0.3 * torch.randn(2000, 1)
    assert found_in(x, residuals).nonzero().flatten().tolist() == [0]
    assert found_in(x.repeat(2, 1), residuals.repeat(2, 1), copies=2) == pytest.approx(found_in(x, residuals), rel=0.01)


@pytest.mark.parametrize("columns", [100, 1500])
def test_a_product_is_found_among_many_columns(columns):
    x = torch.randn(500, columns)
    product = x[:, [40]] * x[:, [70]]
    residuals = product + 0.5 * torch.randn(500, 1) if columns > 100 else torch.bernoulli((3 * product).sigmoid())
    assert found_in(x, residuals).nonzero().flatten().tolist() == [40, 70]


@pytest.mark.parametrize("factors", [[40, 40, 70], [10, 40, 70]])
def test_a_product_of_three_is_found_with_the_share_that_it_explains(factors):
    x = torch.randn(2000, 100).clamp(-2, 2)
    effect = (x[:, factors[:2]].prod(1) - (factors[0] == factors[1]) * x.var()) * x[:, factors[2]]
    residuals = (effect + torch.randn(2000))[:, None]
    shares = dependence.find(x[None], residuals, torch.zeros(100, dtype=torch.bool), 0.01, 1).shares
    assert shares.nonzero().flatten().tolist() == sorted(set(factors))
    assert shares[70] == pytest.approx(float(effect.var() / residuals.var()), abs=0.05)
