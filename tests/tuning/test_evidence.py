"""What the tuner arrives at, against scikit-learn, closed forms and held-out data."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.datasets import make_friedman1
from sklearn.linear_model import ARDRegression, BayesianRidge
from sklearn.preprocessing import scale
from torch import nn
from torch.nn import functional as F

from tests.curvature.models import in_batches
from tests.curvature.test_likelihood import cox
from tests.problems import flat
from tests.tuning.evidence_runs import ADAM, diabetes, digits, fit, network
from torchprior import EvidenceTuner, GaussianPrior, attach
from torchprior.curvature import calibration
from torchprior.tuning import mackay, survey

SGD = partial(torch.optim.SGD, lr=0.2)


def tuned(model, loss_fn, x, y, epochs, batch=None, **options):
    """Train under one tuned prior, and return the last update."""
    priors, loader = attach(model, GaussianPrior(1), dataset_size=len(y)), in_batches(x, y, batch or len(y))
    return fit(model, priors, EvidenceTuner(priors, loss_fn, loader, epochs=epochs), loss_fn, loader, epochs, **options)


def best_fixed(build, loss_fn, x, y, test_x, test_y, epochs, batch, precisions):
    """Return the lowest held-out loss that any of these fixed priors gives."""
    losses = []
    for precision in precisions:
        priors = attach(model := build(), GaussianPrior(strength=precision / len(y)))
        fit(model, priors, None, loss_fn, in_batches(x, y, batch), epochs)
        losses.append(loss_fn(model.eval()(test_x), test_y).item())
    return min(losses)


def seeded(make, *arguments):
    def build():
        torch.manual_seed(0)
        return make(*arguments)

    return build


def linear_data(rows=600, inputs=300, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, inputs))
    return x, x @ rng.normal(0, 0.1, inputs) + rng.normal(size=rows)


def by_hand(output, target):
    return (output - target).square().mean()


@pytest.mark.parametrize(
    ("data", "bind", "loss_fn"),
    [(diabetes, True, nn.MSELoss()), (diabetes, False, by_hand), (linear_data, True, F.mse_loss)],
)
def test_a_linear_model_reaches_bayesian_ridge(data, bind, loss_fn):
    x, y = data()
    ridge = BayesianRidge(fit_intercept=False, tol=1e-10).fit(x, y)
    model, loader = (nn.Linear(x.shape[1], 1, bias=False).double(), [(torch.tensor(x), torch.tensor(y)[:, None])])
    priors = attach(model, GaussianPrior(scale=1), dataset_size=len(y), mse_noise=1)
    tuner = EvidenceTuner(priors, loss_fn, loader, epochs=1500)
    last = fit(model, priors, tuner, loss_fn, loader, 1500, bind=bind)
    assert last["scale"]["weight"] ** -2 == pytest.approx(ridge.lambda_, rel=0.03)
    assert last["mse_noise"] ** -2 == pytest.approx(ridge.alpha_, rel=0.03)
    np.testing.assert_allclose(flat(model), ridge.coef_, atol=0.01 * abs(ridge.coef_).max())
    assert f"{last['scale']['weight']:.3g} {last['strength']['weight']:.3g}" in " ".join(str(priors).split())


@pytest.mark.parametrize(
    ("loss_fn", "factor"), [(lambda f, y: by_hand(f, y) / 2, 0.5), (nn.HuberLoss(delta=10), 0.5), (by_hand, 1)]
)
def test_a_factor_on_the_squared_error_does_not_change_the_fit(loss_fn, factor):
    x, y = diabetes()
    ridge, model = BayesianRidge(fit_intercept=False).fit(x, y), nn.Linear(10, 1, bias=False).double()
    last = tuned(model, loss_fn, torch.tensor(x), torch.tensor(y)[:, None], 500)
    assert last["scale"]["weight"] ** -2 == pytest.approx(ridge.lambda_, rel=0.03)
    assert last["mse_noise"] ** 2 == pytest.approx(factor / ridge.alpha_, rel=0.03)


def test_a_poisson_regression_reaches_the_maximum_of_the_laplace_evidence():
    x = torch.randn(300, 30).double()
    y = torch.poisson((x @ (0.1 * torch.randn(30, 1).double())).exp())

    def evidence(precision):
        w = torch.zeros(30, 1).double()
        for _ in range(20):  # Newton's method
            rate = (x @ w).exp()
            hessian = x.T @ (rate * x) + precision * torch.eye(30)
            w -= torch.linalg.solve(hessian, x.T @ (rate - y) + precision * w)
        return (y * (x @ w) - rate).sum() - precision * w.square().sum() / 2 - (hessian / precision).logdet() / 2

    last = tuned(nn.Linear(30, 1, bias=False).double(), nn.PoissonNLLLoss(), x, y, 400)
    assert last["scale"]["weight"] ** -2 == pytest.approx(max(np.geomspace(10, 1000, 100), key=evidence), rel=0.08)
    assert last["mse_noise"] is None


def test_a_cox_regression_matches_the_best_fixed_prior():
    x = torch.randn(1200, 40)
    time = -torch.rand(1200).log() / (x @ (0.1 * torch.randn(40))).exp()
    data, build = (x[:200], time[:200], x[200:], time[200:]), seeded(nn.Linear, 40, 1, False)
    tuned(model := build(), cox, *data[:2], 100)
    best, unregularised = (best_fixed(build, cox, *data, 100, 200, each) for each in [(30, 100, 300), (0.001,)])
    assert cox(model(data[2]), data[3]) - best < 0.1 * (unregularised - best)


class OneWeightEach(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(1) / 10 for _ in range(inputs))

    def forward(self, x):
        return x @ torch.cat(list(self.weights))


@pytest.mark.parametrize(
    ("optimizer", "bind", "tolerance"), [(ADAM, True, 0.005), (ADAM, False, 0.02), (SGD, True, 0.02)]
)
def test_one_prior_per_input_agrees_with_ard_regression(optimizer, bind, tolerance):
    model, x = OneWeightEach(8), torch.randn(200, 8)
    y = x[:, :3] @ torch.tensor([1.5, -1, 0.5]) + torch.randn(200) / 2
    priors = attach(model, GaussianPrior(1), on="weights.0", dataset_size=200)
    for weight in model.weights[1:]:
        priors.add(GaussianPrior(1), on=weight)
    tuner = EvidenceTuner(priors, F.mse_loss, [(x, y)], epochs=1000)
    scales = list(fit(model, priors, tuner, F.mse_loss, [(x, y)], 1000, optimizer, bind=bind)["scale"].values())
    ard = ARDRegression(fit_intercept=False).fit(x.double(), y.double())
    assert scales[:3] == pytest.approx(ard.lambda_[:3] ** -0.5, rel=0.02)
    assert max(scales[3:]) < min(scales[:3]) / 4
    np.testing.assert_allclose(flat(model), ard.coef_, atol=tolerance)


def test_stacked_priors_reach_the_maximum_of_the_evidence():
    x, old = torch.randn(200, 40).double(), torch.randn(1, 40).double()
    y = x @ (0.7 * old + 0.3 * torch.randn(1, 40)).T + torch.randn(200, 1)

    def surprise(logarithms):
        to_zero, to_old, noise = np.exp(logarithms)
        mean = x @ old[0] * to_old / (to_zero + to_old)
        covariance = x @ x.T / (to_zero + to_old) + noise**2 * torch.eye(200)
        return -torch.distributions.MultivariateNormal(mean, covariance).log_prob(y[:, 0]).item()

    model = nn.Linear(40, 1, bias=False).double()
    priors = attach(model, [GaussianPrior(1), GaussianPrior(1, loc=old)], dataset_size=200)
    tuner = EvidenceTuner(priors, F.mse_loss, [(x, y)], epochs=800)
    last = fit(model, priors, tuner, F.mse_loss, [(x, y)], 800, partial(ADAM, lr=0.1))
    found = [last["scale"]["weight"] ** -2, last["scale"]["weight[1]"] ** -2, last["mse_noise"]]
    assert found == pytest.approx(np.exp(minimize(surprise, np.zeros(3), method="Nelder-Mead").x), rel=0.05)


def test_the_noise_does_not_collapse_when_the_inputs_outnumber_the_rows():
    ratios = []
    for seed in range(4):
        x, y = (torch.tensor(part).float() for part in linear_data(2100, 150, seed))
        model = nn.Linear(150, 1, bias=False)
        assert 0.6 < tuned(model, F.mse_loss, x[:100], y[:100, None], 400)["mse_noise"] < 1.6
        best = torch.linalg.solve(x[:100].T @ x[:100] + 100 * torch.eye(150), x[:100].T @ y[:100])  # the true prior
        ratios.append((by_hand(model(x[100:])[:, 0], y[100:]) / by_hand(x[100:] @ best, y[100:])).item())
    assert max(ratios) < 1.1


def friedman(rows, inputs, noise):
    x, y = make_friedman1(rows + 1000, inputs, noise=noise, random_state=0)
    x, y = torch.tensor(scale(x)).float(), torch.tensor(scale(y)).float()[:, None]
    return x[:rows], y[:rows], x[rows:], y[rows:]


@pytest.mark.parametrize(
    ("rows", "inputs", "noise", "epochs", "precisions"),
    [(400, 20, 1, 60, (3, 10, 30)), (2000, 40, 2, 15, (10, 30, 100))],
    ids=["all the data", "a sample of it"],
)
def test_a_network_with_more_weights_than_rows_matches_the_best_fixed_prior(rows, inputs, noise, epochs, precisions):
    x, y, test_x, test_y = data = friedman(rows, inputs, noise)
    build = seeded(network, inputs, 64, 64, 1)
    last = tuned(model := build(), F.mse_loss, x, y, epochs, 50)
    assert last["effective_parameters"] < rows and last["mse_noise"] > noise / 10  # half the true noise
    assert F.mse_loss(model(test_x), test_y) < 1.1 * best_fixed(build, F.mse_loss, *data, epochs, 50, precisions)


def test_a_short_run_does_not_take_its_misfit_for_noise(monkeypatch):
    x, y, test_x, test_y = friedman(400, 20, 1)
    loader, sgd = in_batches(x, y, 32), partial(torch.optim.SGD, lr=0.02, momentum=0.9)

    def noise_and_loss():
        priors = attach(model := seeded(network, 20, 100, 1)(), GaussianPrior(1), dataset_size=400)
        fit(model, priors, tuner := EvidenceTuner(priors, F.mse_loss, loader, epochs=30), F.mse_loss, loader, 30, sgd)
        return max(row["mse_noise"] for row in tuner.history), F.mse_loss(model(test_x), test_y)

    noise, loss = noise_and_loss()
    monkeypatch.setattr(mackay, "MOST_NOISE", np.inf)
    assert noise**2 < 2.2 * y.square().mean() and loss < noise_and_loss()[1]


def test_a_network_is_kept_from_interpolating(monkeypatch):
    x = torch.randn(200, 250)
    y = x[:, :3].sum(1, keepdim=True).tanh() + 0.3 * torch.randn(200, 1)
    build = seeded(network, 250, 20, 1)
    monkeypatch.setattr(survey, "MOST_LOAD", 0)  # Calibration would do it too.
    guarded = tuned(build(), F.mse_loss, x, y, 100, 50)
    monkeypatch.setattr(mackay, "MOST_GAMMA", 1)
    free = tuned(build(), F.mse_loss, x, y, 100, 50)
    assert guarded["effective_parameters"] < 190 < free["effective_parameters"]
    assert guarded["mse_noise"] > 3 * free["mse_noise"]


def separable():
    return *digits(), seeded(nn.Linear, 64, 10)


def noisy_labels():
    x = torch.randn(2400, 20)
    return (
        x,
        torch.bernoulli((1.5 * x[:, 0] + 2 * x[:, 1].abs() - 1.6).sigmoid()).long(),
        seeded(network, 20, 64, 64, 2),
    )


@pytest.mark.parametrize("make", [separable, noisy_labels], ids=["loosens", "tightens"])
def test_the_correction_for_classifiers_lowers_the_held_out_loss(monkeypatch, make):
    x, y, build = make()

    def held_out():
        tuned(model := build(), F.cross_entropy, x[:400], y[:400], 80, 50)
        return F.cross_entropy(model(x[400:]), y[400:])

    corrected = held_out()
    monkeypatch.setattr(mackay, "_correction", lambda *_: 1)
    assert corrected < 0.9 * held_out()


def test_the_correction_for_depth_lowers_the_held_out_loss(monkeypatch):
    x = torch.randn(2500, 10)
    y = torch.poisson((0.5 + x[:, :1].sin()).exp())

    def held_out():
        tuned(model := seeded(network, 10, 64, 64, 1)(), nn.PoissonNLLLoss(), x[:500], y[:500], 50, 50)
        return (model(x[500:]) - 0.5 - x[500:, :1].sin()).square().mean()

    corrected = held_out()
    monkeypatch.setattr(mackay, "_correction", lambda *_: 1)
    assert corrected < 0.9 * held_out()


def log_loss(p, label):
    return F.nll_loss(p.log(), label)


class Exp(nn.Module):
    def forward(self, x):
        return x.exp()


@pytest.mark.parametrize(
    ("link", "on_logits", "on_linked", "classes"),
    [
        (nn.Sigmoid(), F.binary_cross_entropy_with_logits, F.binary_cross_entropy, 1),
        (nn.Softmax(1), F.cross_entropy, log_loss, 3),
        (Exp(), nn.PoissonNLLLoss(), nn.PoissonNLLLoss(log_input=False), 1),
    ],
)
def test_it_does_not_matter_whether_the_model_or_the_loss_holds_the_link(link, on_logits, on_linked, classes):
    x = torch.randn(200, 10)
    noisy = x[:, :classes] + torch.randn(200, classes) / 2
    y = noisy.argmax(1) if classes > 1 else (noisy > 0).float()
    build = seeded(nn.Linear, 10, classes)
    plain, linked = tuned(build(), on_logits, x, y, 200), tuned(nn.Sequential(build(), link), on_linked, x, y, 200)
    assert linked["scale"]["0.weight"] == pytest.approx(plain["scale"]["weight"], rel=0.01)


def digits_network():
    x, y = digits()
    return x[:600], y[:600], F.cross_entropy, network(64, 20, 10)


def diabetes_network():
    x, y = (torch.tensor(part).float() for part in diabetes())
    return x, y[:, None], F.mse_loss, network(10, 20, 1)


@pytest.mark.parametrize("make", [digits_network, diabetes_network])
def test_the_start_does_not_matter(make):
    """The tuner sets its own start. Here that is overridden, so that the updates alone must bring the runs together."""
    ends, starts = [], []
    for precision in (0.001, 0.3, 30):
        x, y, loss_fn, model = seeded(make)()
        loader, priors = (
            in_batches(x, y, 50),
            attach(model, GaussianPrior(strength=precision / len(x)), dataset_size=len(x)),
        )
        stated = priors.state_dict()
        tuner = EvidenceTuner(priors, loss_fn, loader, epochs=60)
        starts.append(priors.penalty().item())
        priors.load_state_dict(stated)
        ends.append(fit(model, priors, tuner, loss_fn, loader, 60)["scale"]["0.weight"])
    assert len(set(starts)) == 1
    assert max(ends) < 2 * min(ends)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(20), nn.LayerNorm(20)])
def test_weights_that_feed_a_normalisation_do_not_run_away(norm):
    x, y, loss_fn, _ = digits_network()
    model = nn.Sequential(nn.Linear(64, 20, bias=False), norm, nn.ReLU(), nn.Linear(20, 10))
    loader = in_batches(x, y, 50)
    priors = attach(model, GaussianPrior(1), on="0.*", dataset_size=600).add(GaussianPrior(1), exclude="0.*")
    tuner = EvidenceTuner(priors, loss_fn, loader, epochs=40)
    assert fit(model, priors, tuner, loss_fn, loader, 40)["scale"]["0.weight"] > 0.1


def test_weights_that_feed_a_normalisation_do_not_tighten_a_shared_prior():
    x, y, test_x, test_y = data = friedman(400, 20, 1)
    build = seeded(lambda: nn.Sequential(nn.Linear(20, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1)))
    tuned(model := build(), F.mse_loss, x, y, 50, 50)
    assert F.mse_loss(model.eval()(test_x), test_y) < 1.1 * best_fixed(build, F.mse_loss, *data, 50, 50, (1, 3, 10))


def normalised(norm, outputs):
    hidden = nn.Linear(20, 64), norm(64), nn.ReLU(), nn.Linear(64, 64), norm(64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


@pytest.mark.parametrize(("norm", "epochs"), [(nn.BatchNorm1d, 40), (nn.LayerNorm, 40), (nn.RMSNorm, 80)])
def test_a_normalised_classifier_is_kept_from_learning_noise_by_heart(norm, epochs):
    (x, y, _), model = noisy_labels(), normalised(norm, 2)
    tuned(model, F.cross_entropy, x[:400], y[:400], epochs, 50, optimizer=partial(ADAM, lr=0.005))
    # The best fixed prior gives 0.62, and a weak one over 1.2.
    assert F.cross_entropy(model.eval()(x[400:]), y[400:]) < 1.2 * 0.62


def test_allowing_for_many_rivals_lowers_a_normalised_classifiers_held_out_loss(monkeypatch):
    x, y = digits()

    def held_out():
        model = seeded(lambda: nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)))()
        tuned(model, F.cross_entropy, x[:400], y[:400], 30, 40, optimizer=partial(ADAM, lr=0.003))
        return F.cross_entropy(model.eval()(x[400:]), y[400:])

    allowed = held_out()
    monkeypatch.setattr(mackay, "EACH_DOUBLING", 0)
    assert allowed < 0.9 * held_out()


def test_calibration_tightens_a_layer_normalised_regression(monkeypatch):
    x = torch.randn(2400, 20)
    y = torch.poisson((0.5 + x[:, :1].sin()).exp())

    def held_out():
        model = seeded(normalised, nn.LayerNorm, 1)()
        tuned(model, nn.PoissonNLLLoss(), x[:400], y[:400], 40, 50, optimizer=partial(ADAM, lr=0.003))
        return (model(x[400:]) - 0.5 - x[400:, :1].sin()).square().mean()

    calibrated = held_out()
    monkeypatch.setattr(calibration, "overconfidence", lambda *_, **__: None)
    assert calibrated < 0.8 * held_out()


def test_a_regression_is_tightened_warily_once_its_training_loss_climbs(monkeypatch):
    """Whether a run overshoots is down to chance, so this takes the mean of several."""

    def held_out(seed):
        torch.manual_seed(seed)
        x = torch.randn(2400, 50)
        y = 0.6 * x[:, :1] * x[:, 1:2] + x[:, 2:3].abs() + 0.4 * x[:, 3:4] + 0.5 * torch.randn(2400, 1)
        y = (y - y.mean()) / y.std()
        hidden = [layer for width in (50, 24) for layer in (nn.Linear(width, 24), nn.LayerNorm(24), nn.GELU())]
        model = nn.Sequential(*hidden, nn.Linear(24, 1))
        tuned(model, F.mse_loss, x[:400], y[:400], 250, optimizer=partial(ADAM, lr=0.01))
        return F.mse_loss(model(x[400:]), y[400:]).item()

    wary = sum(map(held_out, range(6)))
    monkeypatch.setattr(mackay, "WARY_RISE", mackay.RISE)
    assert wary < 0.97 * sum(map(held_out, range(6)))


def noisy_values():
    x = torch.randn(2400, 20)
    y = x[:, :1].sin() + 0.5 * x[:, 1:2] + 0.8 * torch.randn(2400, 1)
    return x[:400], y[:400], x[400:], y[400:]


def with_large_weights():
    model = network(20, 64, 64, 1)
    for layer in model[::2]:
        layer.weight.data *= 4
    return model


@pytest.mark.parametrize(
    "make", [partial(normalised, nn.BatchNorm1d, 1), with_large_weights], ids=["BatchNorm", "large"]
)
def test_a_regression_that_the_evidence_leaves_too_free_matches_the_best_fixed_prior(make):
    data, build = noisy_values(), seeded(make)
    tuned(model := build(), F.mse_loss, *data[:2], 40, 40)
    best = best_fixed(build, F.mse_loss, *data, 40, 40, (10, 30, 100))
    assert F.mse_loss(model.eval()(data[2]), data[3]) < 1.1 * best


def test_calibration_does_not_run_away_where_a_normalised_network_fits_every_point():
    (x, y, test_x, test_y), model = friedman(200, 20, 0.1), normalised(nn.BatchNorm1d, 1)
    tuned(model, F.mse_loss, x, y, 150, optimizer=partial(ADAM, lr=0.01))
    assert F.mse_loss(model.eval()(test_x), test_y) < 0.5 * test_y.var()  # A prior that ran away would give all of it.


def test_targets_far_from_zero_do_not_pass_for_overconfidence(monkeypatch):
    x, y, test_x, test_y = noisy_values()

    def held_out():
        model = seeded(normalised, nn.BatchNorm1d, 1)()
        tuned(model, F.mse_loss, x, 5 + y / 2, 50, 40, optimizer=partial(ADAM, lr=0.003))
        return F.mse_loss(model.eval()(test_x), 5 + test_y / 2)

    guarded = held_out()
    monkeypatch.setattr(calibration, "OFF_CENTRE", np.inf)
    assert guarded < held_out() / 2


def test_a_network_is_kept_from_learning_counts_by_heart():
    x = torch.randn(2200, 200)
    y = torch.poisson((0.5 * x[:, :20].sum(1, keepdim=True) / 20**0.5).exp())
    build, loss_fn = (
        seeded(lambda: nn.Sequential(nn.Linear(200, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 1))),
        nn.PoissonNLLLoss(),
    )
    tuned(model := build(), loss_fn, x[:200], y[:200], 200, 100)
    best = best_fixed(build, loss_fn, x[:200], y[:200], x[200:], y[200:], 200, 100, (30, 300))
    assert loss_fn(model.eval()(x[200:]), y[200:]) < 1.1 * best


def test_a_classifier_that_has_learned_its_labels_by_the_first_update_gets_a_head_start(monkeypatch):
    x = torch.randn(2200, 200)
    y = (x[:, 0] + 0.7 * torch.randn(2200) > 0).long()

    def held_out():
        model = seeded(lambda: nn.Sequential(nn.Linear(200, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Linear(48, 2)))()
        tuned(model, F.cross_entropy, x[:200], y[:200], 200, 100, optimizer=partial(ADAM, lr=0.003))
        return F.cross_entropy(model.eval()(x[200:]), y[200:])

    monkeypatch.setattr(survey, "FEW_LABELS", 0)  # As on more labels, which have no baseline to bound the loss.
    ahead = held_out()
    monkeypatch.setattr(mackay, "MOST_HEAD_START", 1)
    assert ahead < 0.9 * held_out()


def test_pure_noise_does_not_drive_sgd_to_diverge():
    model, x, y = nn.Linear(20, 1), torch.randn(100, 20), torch.randn(100, 1)
    y -= 0.8 * x @ torch.linalg.lstsq(x, y).solution  # The evidence now grows with the strength for ever.
    tuned(model, F.mse_loss, x, y, 200, optimizer=SGD)
    assert model.weight.abs().max() < 0.05


def test_the_prior_does_not_tighten_for_ever_against_weights_that_it_cannot_reach(monkeypatch):
    x, y, *_ = friedman(400, 20, 1)
    monkeypatch.setattr(survey, "MOST_LOAD", 0)  # Calibration would keep gamma clear of that rule.

    def last_strength():
        model = seeded(normalised, nn.BatchNorm1d, 1)()
        return tuned(model, F.mse_loss, x, y, 60, 50, optimizer=partial(ADAM, lr=0.005))["strength"]["0.weight"]

    found = last_strength()
    monkeypatch.setattr(mackay, "LEAST_REACH", 0)
    assert found < last_strength() / 2
