"""What the tuner keeps, against the truth, SciPy, scikit-learn and least squares."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.preprocessing import PolynomialFeatures
from torch import nn
from torch.nn import functional as F

from tests.curvature.models import in_batches
from tests.curvature.test_likelihood import cox
from tests.tuning.evidence_runs import network
from tests.tuning.selection_runs import ADAM, Run, curved, linear, sparse_data
from torchprior import ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior, attach
from torchprior.attachment import terms_of
from torchprior.curvature.objective import Objective
from torchprior.tuning import pulls, stepwise
from torchprior.tuning.candidates import Candidates

pytestmark = pytest.mark.filterwarnings("error:SelectionTuner")
SGD = partial(torch.optim.SGD, lr=0.03, momentum=0.9)
BINARY = F.binary_cross_entropy_with_logits


@pytest.fixture(params=["solved", "annealed"])
def trained(request, monkeypatch):
    """Train a linear model, also in the way that one too large to hold would be."""
    if request.param == "annealed":
        monkeypatch.setattr(stepwise, "LARGEST_JACOBIAN", 0)
    return partial(linear, epochs=300, optimizer=partial(ADAM, lr=0.1))


def seeds(count):
    for seed in range(count):
        torch.manual_seed(seed)
        yield seed


def least_squares(x, y):
    return torch.linalg.lstsq(F.pad(x, (0, 1), value=1).double(), y.double()).solution[:-1, 0].float()


NOISES = {
    "regression": lambda x: (torch.randn(len(x), 1), F.mse_loss),
    "classification": lambda x: (torch.randint(2, (len(x), 1)).float(), BINARY),
    "heavy tails": lambda x: (torch.distributions.StudentT(2.0).sample((len(x), 1)), F.mse_loss),
    "unequal noise": lambda x: (x[:, :1].exp() * torch.randn(len(x), 1), F.mse_loss),
    "overdispersed": lambda x: (5 * torch.poisson(torch.ones(len(x), 1)), F.poisson_nll_loss),
}


@pytest.mark.parametrize("noise", NOISES)
def test_pure_noise_leaves_a_linear_model_empty(noise):
    assert sum(not linear(x := torch.randn(100, 60), *NOISES[noise](x)).kept for _ in seeds(20)) >= 17


@pytest.mark.filterwarnings("ignore:SelectionTuner")
@pytest.mark.parametrize("noise", ["regression", "classification"])
def test_pure_noise_leaves_a_network_empty(noise):
    def kept():
        y, loss_fn = NOISES[noise](x := torch.randn(200, 20))
        return Run(network(20, 10, 1), x, y, 100, loss_fn).train().kept

    assert sum(not kept() for _ in seeds(20)) >= 17


def test_rows_sorted_by_their_targets_do_not_hide_the_noise(trained):
    run = trained(torch.randn(1500, 20), torch.randn(1500, 1).sort(0).values, significance=0.01)
    assert not run.kept and run.tuner.history[-1]["noise"] == pytest.approx(1, rel=0.1)


def test_the_significance_is_the_chance_of_a_false_input():
    found = sum(bool(linear(torch.randn(100, 8), torch.randn(100, 1), significance=0.4).kept) for _ in seeds(60))
    low, high = stats.binom.interval(0.99, 60, 1 - 0.95**8)
    assert low <= found <= high


@pytest.mark.parametrize("options", [{}, {"optimizer": SGD}, {"batch": 20}, {"prior": LaplacePrior(strength=1e3)}])
def test_the_true_inputs_end_at_their_least_squares(trained, options):
    x, y = sparse_data()
    run = trained(x, y, **options)
    assert run.kept == [0, 1, 2]
    torch.testing.assert_close(run.weight[0, :3].detach(), least_squares(x[:, :3], y), rtol=0.01, atol=0)
    assert run.priors.penalty() == 0 and run.tuner.history[-1]["noise"] == pytest.approx(0.5, rel=0.2)


@pytest.mark.parametrize("factor", [100, 0.01])
def test_units_and_origins_do_not_matter_to_a_linear_model(factor):
    x, y = sparse_data()
    moved = torch.cat([factor * x[:, :2], x[:, 2:4] + 100, factor * x[:, 4:6], x[:, 6:]], 1)
    plain, other = (linear(each, y).tuner.history[-1]["kept"] for each in (x, moved))
    assert [row["index"] for row in other] == [0, 1, 2]
    assert [row["score"] for row in other] == pytest.approx([row["score"] for row in plain], rel=1e-3)


def test_inputs_that_are_not_centred_are_found(trained):
    x, y = sparse_data(200, 30)
    assert trained(x + 3, y, epochs=3000).kept == [0, 1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch": 30, "epochs": 40},
        {"optimizer": SGD, "epochs": 500},
        {"prior": GroupLaplacePrior(strength=1e3, dim=1)},
        {"prior": LaplacePrior(strength=1e-9)},
        {"units": torch.tensor([100.0] + [1] * 13 + [100]), "epochs": 1000},
    ],
    ids=["plain", "minibatches", "SGD", "strong start", "single weights", "rescaled"],
)
def test_a_network_keeps_the_true_inputs(options):
    run = curved(**options).train()
    assert run.kept == [0, 1, 2]
    assert all(row["score"] > row["threshold"] for row in run.tuner.history[-1]["kept"])


def test_a_large_bias_does_not_make_a_network_look_linear():
    (x, y), model = curved().loader[0], network(15, 12, 1)
    nn.init.constant_(model[2].bias, 1000)
    assert Run(model, x, y + 1000, 200).train().kept == [0, 1, 2]


def test_a_score_is_the_t_test_given_the_others():
    x = torch.randn(40, 10)
    x[:, 1] += x[:, 0]
    noise = torch.randn(40, 1).sign()  # Of one size, so that no input has more than its share.
    rows = linear(x, y := x[:, :2].sum(1, keepdim=True) + noise).tuner.history[-1]["kept"]
    design = F.pad(x[:, :2], (0, 1), value=1).double().numpy()
    weights, (squares,), *_ = np.linalg.lstsq(design, y[:, 0].double().numpy())
    t = weights / np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / 37)
    assert [row["score"] for row in rows] == pytest.approx(stats.norm.isf(stats.t.sf(t[:2], 37)), rel=0.05)
    assert [row["threshold"] for row in rows] == pytest.approx([stats.norm.isf(0.05 / 10 / 2)] * 2)


def test_inputs_that_hide_each_other_are_found():
    def is_exact():
        x = torch.randn(70, 250)
        return linear(x, x[:, :15] @ torch.randint(1, 4, (15, 1)).float() + torch.randn(70, 1)).kept == [*range(15)]

    assert sum(is_exact() for _ in seeds(10)) >= 7


def test_an_equation_is_found_among_collinear_terms():
    states = 20 + 8 * torch.randn(400, 3)
    library = PolynomialFeatures(3, include_bias=False).fit(states)
    x, (a, b, c) = torch.tensor(library.transform(states)).float(), states.T
    run = linear(x, (28 * a - b - a * c + torch.randn(400))[:, None])
    assert library.get_feature_names_out()[run.kept].tolist() == ["x0", "x1", "x0 x2"]


def test_a_fit_without_noise_keeps_no_rounding_errors():
    x = torch.randn(60, 100)
    assert linear(x, x[:, :2] @ torch.tensor([[1.0], [1e-3]])).kept == [0, 1]


@pytest.mark.parametrize(
    ("draw", "loss_fn", "oracle"),
    [
        (lambda f: torch.bernoulli((3 * f).sigmoid()), BINARY, LogisticRegression(C=np.inf, tol=1e-8)),
        (lambda f: torch.poisson((3 + f).exp()), F.poisson_nll_loss, PoissonRegressor(alpha=0, tol=1e-8)),
    ],
    ids=["logistic", "Poisson"],
)
def test_other_likelihoods_end_at_their_maximum(draw, loss_fn, oracle):
    x = torch.randn(300, 40)
    run = linear(x, y := draw(0.5 * (x[:, :1] - x[:, 1:2])), loss_fn)
    assert run.kept == [0, 1]
    np.testing.assert_allclose(run.weight[0, :2].detach(), oracle.fit(x[:, :2], y[:, 0]).coef_.ravel(), rtol=0.01)


@pytest.mark.parametrize(
    ("draw", "loss_fn", "outputs"),
    [
        (lambda f: (F.pad(3 * f, (0, 2)) - torch.rand(len(f), 3).log().neg().log()).argmax(1), F.cross_entropy, 3),
        (lambda f: -torch.rand(len(f)).log() / f[:, 0].exp(), cox, 1),
        (lambda f: 100 * (f + 0.3 * torch.distributions.Cauchy(0, 1).sample(f.shape)), F.huber_loss, 1),
    ],
    ids=["softmax", "Cox", "Huber"],
)
def test_any_loss_will_do(draw, loss_fn, outputs):
    x = torch.randn(120, 20)
    assert linear(x, draw(x[:, :1] - x[:, 1:2]), loss_fn, outputs=outputs).kept == [0, 1]


def test_a_bias_that_the_loss_is_blind_to_adds_no_pull():
    x, model = torch.randn(60, 30), nn.Linear(30, 1)
    objective = Objective(model, cox, [(x, times := torch.rand(60))], None, None)
    candidates = Candidates(terms_of(attach(model, LaplacePrior(strength=1.0), on="weight")), 0.05)
    with objective.inspecting(0):
        found = pulls.measure(objective, candidates, 32, with_excess=False)
    torch.testing.assert_close(found.gradient[0], torch.autograd.grad(60 * cox(model(x), times), model.weight)[0])


def test_constant_inputs_go(trained):
    x, y = sparse_data()
    x[:, 5], x[:, 6] = 0, 1
    assert trained(x, y).kept == [0, 1, 2]


def test_one_of_two_equal_inputs_stays():
    x, y = sparse_data()
    x[:, 7] = x[:, 0]
    run = linear(x, y)
    assert run.kept in ([0, 1, 2], [1, 2, 7]) and run.weight.sum().item() == pytest.approx(4, rel=0.05)


def test_rare_columns_stay_only_if_they_matter(trained):
    x = F.one_hot(torch.arange(200) // 2, 100)[:, :60].float()
    kept = [trained(x, 8 * x[:, :1] + torch.randn(200, 1)).kept for _ in seeds(5)]
    assert all(0 in each for each in kept) and sum(map(len, kept)) <= 6


def categories(levels):
    x = torch.cat([F.one_hot(torch.randint(count, (200,)), count) for count in levels], 1).float()
    labels = 10 * torch.arange(len(levels)).repeat_interleave(torch.tensor(levels))
    return x, GroupLaplacePrior(strength=1.0, groups=labels)


def test_a_category_stays_or_goes_whole(trained):
    x, prior = categories([3, 2, 20, 5, 10])
    run = trained(x, x[:, :1] - x[:, 1:2] + 0.5 * torch.randn(200, 1), prior=prior)
    assert run.kept == [0, 1, 2] and [row["index"] for row in run.tuner.history[-1]["kept"]] == [0]


def test_large_groups_are_not_favoured():
    def kept():
        x, prior = categories([2, 20])
        rows = linear(x, torch.randn(200, 1), prior=prior, significance=0.6).tuner.history[-1]["kept"]
        return [row["index"] for row in rows]

    found = [label for _ in seeds(50) for label in kept()]
    low, high = stats.binom.interval(0.99, 50, 0.3)
    assert low <= found.count(0) <= high and low <= found.count(10) <= high


def test_a_strength_of_zero_exempts_an_input(trained):
    x, y = sparse_data()
    run = trained(x, y, prior=LaplacePrior(strength=(torch.arange(120) != 9).float()))
    assert run.kept == [0, 1, 2, 9] and len(run.tuner.history[-1]["kept"]) == 3


def test_rejected_weights_end_at_loc(trained):
    x, y = sparse_data()
    run = trained(x, y + 0.1 * x.sum(1, keepdim=True), prior=LaplacePrior(strength=1.0, loc=0.1))
    assert (run.weight[0] != 0.1).nonzero().flatten().tolist() == [0, 1, 2]


def test_an_elastic_net_keeps_its_gaussian_half(trained):
    x, y = sparse_data()
    run = trained(x, y, prior=ElasticNetPrior(LaplacePrior(strength=1.0), GaussianPrior(strength=0.1)))
    assert run.kept == [0, 1, 2]
    np.testing.assert_allclose(run.weight[0, :3].detach(), Ridge(4.0).fit(x[:, :3], y[:, 0]).coef_, rtol=0.01)


def test_the_pulls_are_those_of_the_centred_inputs():
    x, y, model = torch.randn(200, 4) * torch.tensor([1, 2, 3, 4]) + 5, torch.randn(200, 1), nn.Linear(4, 1)
    objective = Objective(model, F.mse_loss, in_batches(x, y, 50), None, None)
    candidates = Candidates(terms_of(attach(model, LaplacePrior(strength=1.0), on="weight")), 0.05)
    with objective.inspecting(0):
        found = pulls.measure(objective, candidates, 200, with_excess=True)
    errors, x = (model(x) - y).detach(), x - x.mean(0)
    torch.testing.assert_close(found.trace, 2 * x.square().sum(0))
    torch.testing.assert_close(found.gradient[0], 2 * errors.T @ x, rtol=1e-3, atol=0.1)
    assert found.dispersion == pytest.approx(2 * errors.var(correction=0).item(), rel=1e-4)
