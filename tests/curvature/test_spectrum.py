import weakref
from types import SimpleNamespace

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F

from tests.curvature.models import MODELS, gauss_newton, in_batches, size_of
from tests.curvature.test_likelihood import cox
from torchprior.curvature import budget, products, spectrum
from torchprior.curvature.calibration import overconfidence
from torchprior.curvature.lanczos import Lanczos
from torchprior.curvature.objective import Objective

EVERYTHING = [slice(None)]


def read(model, loss_fn, loader, size, examples=4096, forward=None):
    objective = Objective(model, loss_fn, loader, forward, size)
    model.eval()
    with objective.inspecting(0):
        reading = objective.read(examples)
        return SimpleNamespace(curvature=objective.curvature(objective.params, reading), **reading._asdict())


def gamma_of(h, strength):
    values = torch.linalg.eigvalsh(h.double())
    return (values / (values + strength)).sum().item()


@pytest.mark.parametrize("make", MODELS)
def test_effective_parameters_agree_with_a_dense_computation(make):
    model, x, y, loss_fn = make()
    h = gauss_newton(model, x, y, loss_fn)
    ridge, slices = torch.where(torch.arange(len(h)) < len(h) - 12, 0.02, 0.005), [slice(-12), slice(-12, None)]
    shares = torch.linalg.solve(h + ridge.diag(), h).diagonal()
    expected = [shares[part].sum().item() for part in slices]
    curvature = read(model, loss_fn, in_batches(x, y, 20), size_of(y)).curvature
    exact, estimate = spectrum.exact(curvature, ridge, slices), spectrum.estimate(curvature, ridge, slices, 2000, 1)
    assert exact.gammas == pytest.approx(expected, rel=1e-3)
    assert estimate.gammas == pytest.approx(expected, rel=0.08, abs=0.3)  # 100 probes: a deviation of about 0.1
    tighter = torch.linalg.solve(h + 10 * ridge.diag(), h).trace().item()
    assert exact.gamma_at(10) == pytest.approx(tighter, rel=1e-3)
    assert estimate.gamma_at(10) == pytest.approx(tighter, rel=0.08, abs=0.3)
    assert 0 < estimate.stiffest <= exact.stiffest * 1.001
    assert exact.stiffest == pytest.approx(torch.linalg.eigvalsh(h)[-1].item(), rel=1e-3)


def test_a_loss_that_mixes_examples_keeps_its_batches():
    model, x, time = nn.Linear(5, 1), torch.randn(60, 5), torch.rand(60)
    loader = in_batches(x, time, 20)
    expected = sum(gauss_newton(model, *batch, cox) for batch in loader) / 3
    torch.testing.assert_close(read(model, cox, loader, 60).curvature.dense(), expected.float())


def test_batches_whose_rows_are_not_examples_stay_whole():
    model, x = nn.RNN(2, 2), torch.randn(6, 6, 2)
    assert Objective(model, F.mse_loss, [(x, x)], lambda m, b: (m(b[0])[0], b[1]), x.numel()).chunk is None


def test_gamma_never_exceeds_the_observations_and_its_bounds_hold():
    model = nn.Sequential(nn.Linear(10, 40), nn.ReLU(), nn.Linear(40, 1)).double()
    x, y = torch.randn(80, 10).double(), torch.randn(80, 1).double()
    h, curvature = gauss_newton(model, x, y, F.mse_loss), read(model, F.mse_loss, [(x, y)], 80).curvature
    ridge, (probe, signs) = torch.full((len(h),), 1e-4).double(), curvature.probe()
    truth, run = probe @ torch.linalg.solve(h + ridge.diag(), probe), Lanczos(curvature, ridge.rsqrt(), probe, signs)
    bounds = [run.bounds() for _ in run.vectors(30)][1:]
    assert len(bounds) > 10 and all(lower <= truth <= upper <= 80 for lower, upper in bounds)


@pytest.mark.parametrize("strength", [0.3, 0.01])
def test_a_sample_tells_the_gamma_of_far_more_data(strength):
    model, x = nn.Linear(1000, 1, bias=False), torch.randn(3000, 1000) * torch.arange(1, 1001) ** -0.7 * 5
    reading = read(model, F.mse_loss, in_batches(x, torch.randn(3000, 1), 100), 3000, examples=256)
    found = spectrum.estimate(reading.curvature, torch.full((1000,), strength), EVERYTHING, 400, reading.share)
    assert not reading.is_complete
    assert found.gammas[0] == pytest.approx(gamma_of(2 * x.T @ x / 3000, strength), rel=0.2)


@pytest.mark.parametrize("splits", [True, False])
def test_a_large_data_set_is_sampled_within_bounds_and_without_bias(monkeypatch, splits):
    monkeypatch.setattr(budget, "GRAPH_BYTES", 1)
    model, x = nn.Linear(8, 1), torch.randn(40_000, 8)
    model.weight.data *= 10
    y = torch.bernoulli(model(x).detach().sigmoid())
    loader = [batch if splits else (*batch, "a name") for batch in in_batches(x, y, 100)]
    reading = read(model, nn.BCEWithLogitsLoss(), loader, len(x), forward=lambda m, b: (m(b[0]), b[1]))
    alive, sizes = weakref.WeakSet(), []

    class Watched(products.Graph):
        def __init__(self, whole, part):
            assert not alive
            super().__init__(whole, part)
            alive.add(self)
            sizes.append(len(part.batch[0]))

    monkeypatch.setattr(products, "Graph", Watched)
    inputs, p = F.pad(x, (0, 1), value=1), model(x).detach().sigmoid()
    expected = gamma_of(inputs.T @ (p * (1 - p) * inputs) / len(x), 0.05)
    assert gamma_of(reading.curvature.dense(), 0.05) == pytest.approx(expected, rel=0.05)
    assert max(sizes) == 100 and sum(sizes) <= 4096


def test_class_weights_survive_sampling():
    model, x, y = nn.Linear(3, 2), torch.randn(20_000, 3), (torch.rand(20_000) < 0.05).long()
    x[y == 1, 0] *= 3
    weights = torch.tensor([1.0, 19.0])
    found = read(model, nn.CrossEntropyLoss(weights), in_batches(x, y, 500), len(x), 2000).curvature.dense()
    curvatures = weights[y] / weights[y].sum() * model(x).detach().softmax(1).prod(1)
    torch.testing.assert_close(found.diagonal()[:3], curvatures @ x.square(), rtol=0.15, atol=0)


@pytest.mark.parametrize("strength", [0.002, 0.02, 0.2])
@pytest.mark.parametrize("classes", [1, 2])
def test_overconfidence_is_that_of_leaving_each_example_out(strength, classes):
    x = torch.randn(150, 30).double()
    y = torch.bernoulli((x[:, :4].sum(1)).sigmoid())

    def solve(x, y):
        return torch.tensor(LogisticRegression(C=1 / strength / 150, fit_intercept=False).fit(x, y).coef_)

    left_out = torch.cat([solve(x[torch.arange(150) != i], y[torch.arange(150) != i]) @ x[i] for i in range(150)])
    p = left_out.sigmoid()
    expected = ((p - y) * left_out).sum() / (p * (1 - p) * left_out**2).sum()
    model = nn.Linear(30, classes, bias=False).double()
    if classes == 1:
        model.weight.data, loss_fn, target = solve(x, y), F.binary_cross_entropy_with_logits, y[:, None]
    else:  # the same fit, under twice the strength
        model.weight.data, loss_fn, target = torch.cat([-solve(x, y), solve(x, y)]) / 2, F.cross_entropy, y.long()
    curvature = read(model, loss_fn, in_batches(x, target, 50), 150).curvature
    gamma = gamma_of(curvature.dense(), strength * classes)
    found = overconfidence(curvature, torch.ones(curvature.size).double(), gamma, is_linear=True)
    assert found == pytest.approx(expected.item(), rel=0.15, abs=0.05)
