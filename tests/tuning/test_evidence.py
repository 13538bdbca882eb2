import copy
import math
import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes, load_digits
from sklearn.linear_model import BayesianRidge
from sklearn.preprocessing import scale
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.problems import flat, mlp
from tests.test_state import through_a_file
from torchprior import WEIGHTS, EvidenceTuner, GaussianPrior, LaplacePrior, attach
from torchprior.curvature import products
from torchprior.tuning import survey


def pairs(model, batch):
    return model(batch[0]), batch[1]


def fit(model, priors, tuner, loss_fn, loader, epochs, lr=0.02, forward=pairs, bind=True):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    if bind:
        priors.bind(optimizer)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            (loss_fn(*forward(model, batch)) + (0 if bind else priors.penalty())).backward()
            optimizer.step()
        schedule.step()
        tuner.step()
    return tuner.history[-1]


def diabetes():
    return map(scale, load_diabetes(return_X_y=True))


def wide():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 300))
    return x, x @ rng.normal(0, 0.1, 300) + rng.normal(size=600)


@pytest.mark.parametrize(("data", "bind"), [(diabetes, True), (diabetes, False), (wide, True)])
def test_a_linear_model_reaches_bayesian_ridge(data, bind):
    x, y = data()
    ridge = BayesianRidge(fit_intercept=False, tol=1e-10).fit(x, y)
    model, loader = (nn.Linear(x.shape[1], 1, bias=False).double(), [(torch.tensor(x), torch.tensor(y)[:, None])])
    priors = attach(model, GaussianPrior(scale=1), dataset_size=len(y), mse_noise=1)
    tuner = EvidenceTuner(priors, nn.MSELoss(), loader, epochs=1500)
    last = fit(model, priors, tuner, F.mse_loss, loader, 1500, bind=bind)
    assert last["scale"]["weight"] ** -2 == pytest.approx(ridge.lambda_, rel=0.03)
    assert last["mse_noise"] ** -2 == pytest.approx(ridge.alpha_, rel=0.03)
    np.testing.assert_allclose(flat(model), ridge.coef_, atol=0.01 * abs(ridge.coef_).max())
    assert f"{last['scale']['weight']:.3g} {last['strength']['weight']:.3g}" in " ".join(str(priors).split())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(7, 4), nn.LSTM(4, 5, batch_first=True)
        self.head = nn.Linear(5, 3)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0]).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(7, 4), nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
        self.head, self.unused = nn.Linear(4, 1), nn.Parameter(torch.ones(2))

    def forward(self, tokens):
        return self.head(self.layer(self.embed(tokens)).mean(1))


def convolutional():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.LayerNorm(12)
    x = torch.randn(64, 1, 6, 6)
    return nn.Sequential(*layers, nn.Linear(12, 3)), x, x.flatten(1)[:, 14:17].argmax(1), F.cross_entropy


def recurrent():
    x = torch.randint(7, (64, 4))
    return Recurrent(), x, torch.where(x == 0, -100, x % 3), nn.CrossEntropyLoss()


def attention():
    x = torch.randint(7, (64, 4))
    return Attention(), x, (x == 0).any(1, keepdim=True).float(), nn.BCEWithLogitsLoss()


def several_outputs():
    x = torch.randn(64, 6)
    return (
        nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)),
        x,
        x[:, :3] + torch.randn(64, 3) / 2,
        F.mse_loss,
    )


MODELS = [convolutional, recurrent, attention, several_outputs]


def dense_gammas(model, x, y, loss_fn, strengths):
    """Return each parameter's gamma, from autograd's own Jacobian of the model and Hessian of the loss."""
    model, x = copy.deepcopy(model).double().eval(), x.double() if x.is_floating_point() else x
    output, params = model(x), list(model.parameters())
    rows = [torch.autograd.grad(f, params, retain_graph=True, materialize_grads=True) for f in output.flatten()]
    jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    y = y.double() if y.is_floating_point() else y
    hessian = torch.autograd.functional.hessian(lambda f: loss_fn(f.view(output.shape), y), output.flatten().detach())
    h = jacobian.T @ hessian @ jacobian
    ridge = torch.cat([torch.full((p.numel(),), s) for p, s in zip(params, strengths, strict=True)])
    shares = torch.linalg.solve(h + ridge.diag(), h).diagonal()
    return [part.sum().item() for part in shares.split([p.numel() for p in params])]


def two_priors(model, y):
    names = [name for name, _ in model.named_parameters()]
    size = int((y != -100).sum())
    priors = attach(model, GaussianPrior(1), exclude=names[-2:], dataset_size=size)
    return priors.add(GaussianPrior(1), on=names[-2:])


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize(("method", "tolerance"), [("dense", 1e-3), ("probes", 0.08)])
def test_effective_parameters_agree_with_a_dense_computation(monkeypatch, make, method, tolerance):
    monkeypatch.setattr(survey, "DENSE", 10_000 if method == "dense" else 0)
    model, x, y, loss_fn = make()
    priors = two_priors(model, y)
    tuner = EvidenceTuner(priors, loss_fn, list(zip(x.split(20), y.split(20), strict=True)), epochs=10_000)
    for name, strength in zip(tuner._groups, (0.02, 0.005), strict=True):
        tuner._set(name, strength)
    found = tuner._survey.measure(list(tuner._groups.values()), 0).gammas
    expected = dense_gammas(model, x, y, loss_fn, [0.02] * (len(list(model.parameters())) - 2) + [0.005] * 2)
    assert found == pytest.approx([sum(expected[:-2]), sum(expected[-2:]), 0], rel=tolerance)


def by_keys(model, batch):
    return model(batch["x"]), batch["y"]


@pytest.mark.parametrize("make", MODELS)
def test_any_module_with_dict_batches_and_no_trace_left(make):
    model, x, y, loss_fn = make()
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader([{"x": a, "y": b} for a, b in zip(x, y, strict=True)], 16, True, generator=generator)
    priors = two_priors(model, y)
    fit(
        model,
        priors,
        EvidenceTuner(priors, loss_fn, loader, epochs=12, forward=by_keys),
        loss_fn,
        loader,
        12,
        0.03,
        by_keys,
    )
    next(model.children()).eval()

    def snapshot():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters() if p.grad is not None)]
        tensors += [torch.get_rng_state(), generator.get_state()]
        return [t.tolist() for t in tensors], [m.training for m in model.modules()], random.getstate()

    before = snapshot()
    tuner = EvidenceTuner(priors, loss_fn, loader, epochs=1, forward=by_keys)
    with torch.no_grad():
        tuner.step()
    assert snapshot() == before and torch.backends.mkldnn.enabled
    assert all(0.01 < value < 10 for value in tuner.history[0]["scale"].values())


def digits():
    x, y = load_digits(return_X_y=True)
    x, y = torch.tensor(x[:600] / 16).float(), torch.tensor(y[:600])
    return x, y, F.cross_entropy, nn.Sequential(nn.Linear(64, 20), nn.ReLU(), nn.Linear(20, 10))


def diabetes_network():
    x, y = (torch.tensor(part).float() for part in diabetes())
    return x, y[:, None], F.mse_loss, nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 1))


@pytest.mark.parametrize("make", [digits, diabetes_network])
def test_the_start_does_not_matter(make):
    ends = []
    for start in (0.01, 1, 100):
        torch.manual_seed(0)
        x, y, loss_fn, model = make()
        loader = list(zip(x.split(50), y.split(50), strict=True))
        priors = attach(model, GaussianPrior(start), dataset_size=len(x))
        last = fit(model, priors, EvidenceTuner(priors, loss_fn, loader, epochs=60), loss_fn, loader, 60)
        ends.append(last["scale"]["0.weight"])
    assert max(ends) < 2 * min(ends)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(20), nn.LayerNorm(20)])
def test_weights_that_feed_a_normalisation_do_not_run_away(norm):
    x, y, loss_fn, _ = digits()
    model = nn.Sequential(nn.Linear(64, 20, bias=False), norm, nn.ReLU(), nn.Linear(20, 10))
    loader = list(zip(x.split(50), y.split(50), strict=True))
    priors = attach(model, GaussianPrior(1), on="0.*", dataset_size=600).add(GaussianPrior(1), exclude="0.*")
    tuner = EvidenceTuner(priors, loss_fn, loader, epochs=40)
    assert fit(model, priors, tuner, loss_fn, loader, 40)["scale"]["0.weight"] > 0.1


def small(prior=None, count=200, **options):
    model, x = mlp(torch.float32), torch.randn(count, 6)
    priors = attach(model, prior or GaussianPrior(1), **{"dataset_size": 3 * count} | options)
    return model, priors, TensorDataset(x, x[:, :3] + torch.randn(count, 3) / 3)


@pytest.mark.parametrize("value", [0.0, math.nan, 1e30])
@pytest.mark.parametrize("dense", [0, 100])
@pytest.mark.filterwarnings("ignore:The model's outputs are not finite")
def test_a_broken_model_never_breaks_the_scale(monkeypatch, value, dense):
    monkeypatch.setattr(survey, "DENSE", dense)
    model, priors, data = small()
    tuner = EvidenceTuner(priors, F.mse_loss, DataLoader(data, 50), epochs=10)
    before = tuner.state_dict()["strength"]
    for param in model.parameters():
        nn.init.constant_(param, value)
    for _ in range(10):
        tuner.step()
    assert tuner.state_dict()["strength"] == before


@pytest.mark.parametrize("splits", [True, False])
def test_a_large_data_set_is_sampled_within_bounds_and_without_bias(monkeypatch, splits):
    monkeypatch.setattr(survey, "GRAPH", 1)
    x = torch.randn(40_000, 8)
    model = nn.Linear(8, 1)
    model.weight.data *= 10
    y = torch.bernoulli(model(x).detach().sigmoid())
    loader = [(a, b) if splits else (a, b, "a name") for a, b in zip(x.split(100), y.split(100), strict=True)]
    priors = attach(model, GaussianPrior(1), dataset_size=len(x))
    tuner = EvidenceTuner(priors, nn.BCEWithLogitsLoss(), loader, epochs=1000, forward=pairs)
    tuner._set("weight", 0.05)
    alive, sizes, graph = weakref.WeakSet(), [], products._Graph

    def watched(whole, batch, weights):
        assert not alive
        sizes.append(len(batch[0]))
        alive.add(made := graph(whole, batch, weights))
        return made

    watched.times, watched.probe = graph.times, graph.probe
    monkeypatch.setattr(products, "_Graph", watched)
    found = tuner._survey.measure(list(tuner._groups.values()), 0).gammas[0]
    inputs, p = F.pad(x, (0, 1), value=1), model(x).detach().sigmoid()
    values = torch.linalg.eigvalsh(inputs.T @ (p * (1 - p) * inputs) / len(x))
    assert found == pytest.approx((values / (values + 0.05)).sum().item(), rel=0.05)
    assert max(sizes) == 100 and sum(sizes) <= 4096


def test_batches_whose_rows_are_not_examples_stay_whole():
    model, x = nn.RNN(2, 2), torch.randn(6, 6, 2)
    priors = attach(model, GaussianPrior(1), dataset_size=x.numel())
    tuner = EvidenceTuner(priors, F.mse_loss, [(x, x)], epochs=1, forward=lambda m, b: (m(b[0])[0], b[1]))
    assert tuner._survey.chunk == 0


def test_other_priors_keep_their_strengths_and_the_user_is_told():
    model, priors, data = small(LaplacePrior(0.5), on="0.weight", mse_noise=1)
    priors.add(GaussianPrior(1), on="2.weight")
    loader = DataLoader(data, 50)
    with pytest.warns(UserWarning, match="LaplacePrior.*keep their strengths"):
        tuner = EvidenceTuner(priors, F.mse_loss, loader, epochs=30)
    assert fit(model, priors, tuner, F.mse_loss, loader, 30)["mse_noise"] == pytest.approx(1 / 3, rel=0.15)
    assert priors.state_dict()["parameters"]["0.weight"]["settings"][0]["strength"] == pytest.approx(2 / 600 / 0.5)


def test_resuming_is_bit_for_bit():
    def build(start):
        torch.manual_seed(0)
        model, priors, data = small(GaussianPrior(start))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        priors.bind(optimizer)
        loader = list(DataLoader(data, 50))
        return [model, optimizer, priors, EvidenceTuner(priors, F.mse_loss, loader, epochs=20)], loader

    def run(parts, loader, epochs):
        for _ in range(epochs):
            for x, y in loader:
                parts[1].zero_grad()
                F.mse_loss(parts[0](x), y).backward()
                parts[1].step()
            parts[3].step()

    (first, loader), (second, _) = build(1), build(50)
    run(first, loader, 7)
    for part, state in zip(second, through_a_file([part.state_dict() for part in first]), strict=True):
        part.load_state_dict(state)
    run(first, loader, 13), run(second, loader, 13)
    assert torch.equal(flat(first[0]), flat(second[0])) and first[3].history == second[3].history
    other = EvidenceTuner(small(on="2.*")[1], F.mse_loss, loader, epochs=20)
    with pytest.raises(ValueError, match="Nothing was loaded"):
        other.load_state_dict(first[3].state_dict())


@pytest.mark.parametrize(
    ("attaching", "tuning", "error", "message"),
    [
        ({}, {"loss_fn": nn.L1Loss()}, ValueError, "read as a likelihood"),
        ({}, {"loss_fn": lambda a, b: F.mse_loss(a, b)}, ValueError, "read as a likelihood"),
        ({}, {"loss_fn": nn.MSELoss(reduction="sum")}, ValueError, "reduction='sum'"),
        ({}, {"loss_fn": partial(F.mse_loss, reduction="sum")}, ValueError, "reduction='sum'"),
        ({}, {"loss_fn": nn.CrossEntropyLoss(torch.ones(3))}, ValueError, "weighted loss"),
        ({"mse_noise": 1}, {"loss_fn": F.cross_entropy}, ValueError, "Leave mse_noise out"),
        ({"dataset_size": 200}, {}, ValueError, "dataset_size is 200, but the loader gives 600 targets"),
        ({"dataset_size": 601}, {}, ValueError, "dataset_size is 601"),
        ({"dataset_size": None, "prior": GaussianPrior(strength=1)}, {}, ValueError, "Pass dataset_size"),
        ({"prior": LaplacePrior(1), "on": WEIGHTS}, {}, ValueError, "no prior to tune"),
        ({"prior": GaussianPrior(torch.ones(1))}, {}, ValueError, "no prior to tune"),
        ({}, {"epochs": 0}, ValueError, "epochs must be"),
        ({}, {"loader": iter([])}, TypeError, "read many times"),
        ({}, {"loader": []}, ValueError, "gives 0 targets"),
        ({}, {"loader": [{"x": 0}]}, TypeError, "Pass forward"),
        ({}, {"forward": lambda m, b: (m(b[0]), b[1][:, :1])}, ValueError, "would broadcast"),
    ],
)
def test_early_errors_change_nothing(attaching, tuning, error, message):
    _, priors, data = small(**attaching)
    before = priors.summary()
    with pytest.raises(error, match=message):
        EvidenceTuner(priors, **{"loss_fn": F.mse_loss, "loader": DataLoader(data, 64), "epochs": 5} | tuning)
    assert priors.summary() == before


def test_a_dropped_last_batch_is_no_disagreement():
    _, priors, data = small()
    tuner = EvidenceTuner(priors, F.mse_loss, DataLoader(data, 64, drop_last=True), epochs=1)
    tuner.step()
    assert len(tuner.history) == 1


def test_a_layer_with_no_second_derivative_is_refused_early():
    model = nn.EmbeddingBag(5, 2)
    priors = attach(model, GaussianPrior(1), dataset_size=8)
    with pytest.raises(ValueError, match="differentiate the model twice"):
        EvidenceTuner(priors, F.mse_loss, [(torch.randint(5, (4, 3)), torch.randn(4, 2))], epochs=5)
