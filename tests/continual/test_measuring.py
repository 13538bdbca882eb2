"""What ``posterior`` finds, against closed forms and against autograd's own Jacobian and Hessian."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import distributions, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader, TensorDataset

from tests.continual.cases import DATA, FORMS, NOISE, SIZE, attached, error, in_form, learned, precision, stddevs
from tests.curvature.models import MODELS, convolutional, gauss_newton, in_batches, size_of
from tests.problems import flat, mlp
from torchprior import (
    WEIGHTS,
    ElasticNetPrior,
    GaussianPrior,
    GroupLaplacePrior,
    LaplacePrior,
    attach,
    continual,
    posterior,
)
from torchprior.curvature import factors
from torchprior.curvature.hessians import VOCABULARY, Softmax, _plain_shares, _shares
from torchprior.priors.posterior import SPREAD

X, Y = (torch.cat(column) for column in zip(*DATA, strict=True))


def data_precision(model):
    return gauss_newton(model, X, Y, F.mse_loss) * SIZE / (2 * NOISE**2)


def traces(prior):
    """Return the trace of the data's precision in each parameter, which the right factor holds."""
    return [own["right"].diagonal(dim1=1, dim2=2).sum() for own in prior.state_dict()["parameters"].values()]


def solve(model, priors, x, y):
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=300, tolerance_grad=1e-12, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    with priors.bind(optimizer):
        optimizer.step(closure)


@pytest.mark.parametrize("on", [None, WEIGHTS])
def test_a_linear_model_that_learns_in_parts_is_ridge_regression_on_all(on):
    x = torch.randn(150, 6, dtype=torch.float64) @ torch.randn(6, 6, dtype=torch.float64) + 1
    y = x[:, :2] - 3 + torch.randn(150, 2, dtype=torch.float64)
    model, prior = nn.Linear(6, 2).double(), GaussianPrior(0.3)
    for index, part in enumerate(zip(x.split([4, 101, 45]), y.split([4, 101, 45]), strict=True)):
        priors = attach(model, prior, on=None if index else on, dataset_size=part[1].numel(), mse_noise=0.8)
        solve(model, priors, *part)
        prior = posterior(priors, F.mse_loss, in_batches(*part, 16))
    inputs = F.pad(x, (0, 1), value=1)
    ridge = Ridge((0.8 / 0.3) ** 2, fit_intercept=on is WEIGHTS).fit(x if on is WEIGHTS else inputs, y)
    expected = np.c_[ridge.coef_, ridge.intercept_] if on is WEIGHTS else ridge.coef_
    np.testing.assert_allclose(torch.cat([model.weight, model.bias[:, None]], 1).detach(), expected, atol=1e-6)
    of_prior = torch.tensor([1.0] * 6 + [on is None], dtype=torch.float64).diag() / 0.3**2
    closed = (inputs.T @ inputs / 0.8**2 + of_prior).inverse().diag().sqrt()
    torch.testing.assert_close(prior.stddev(), {"weight": closed[:6].expand(2, 6), "bias": closed[6].expand(2)})


@pytest.mark.parametrize("squashed", [False, True])
def test_logistic_regression_has_the_errors_of_the_inverse_hessian(squashed):
    x = torch.randn(200, 4, dtype=torch.float64)
    y = torch.bernoulli((x[:, :1] - 2 * x[:, 1:2]).sigmoid())
    w = torch.tensor(LogisticRegression(C=4, fit_intercept=False).fit(x, y.flatten()).coef_)
    model = nn.Sequential(nn.Linear(4, 1, bias=False), nn.Sigmoid() if squashed else nn.Identity())
    model[0].weight.data = w
    loss = nn.BCELoss() if squashed else nn.BCEWithLogitsLoss()
    found = posterior(attach(model, GaussianPrior(2.0), dataset_size=200), loss, in_batches(x, y, 64))
    hessian = torch.autograd.functional.hessian(
        lambda w: F.binary_cross_entropy_with_logits(x @ w, y[:, 0], reduction="sum") + w @ w / 8, w[0]
    )
    torch.testing.assert_close(stddevs(found), hessian.inverse().diag().sqrt())
    torch.testing.assert_close(precision(model, found), hessian)


@pytest.mark.parametrize("make", MODELS)
def test_any_layer_and_loss_in_both_forms(make):
    model, x, y, loss = make()
    model, x, y = model.double(), *(each.double() if each.is_floating_point() else each for each in (x, y))
    noise = {"mse_noise": 0.5**0.5} if loss is F.mse_loss else {}
    priors = attach(model, GaussianPrior(1.0), dataset_size=size_of(y), **noise)
    exact = gauss_newton(model, x, y, loss) * size_of(y)
    dense = posterior(priors, loss, in_batches(x, y, 10))
    torch.testing.assert_close(stddevs(dense), (exact + torch.eye(len(exact))).inverse().diag().sqrt())
    with in_form("Kronecker"):
        found = posterior(priors, loss, in_batches(x, y, 10))
    expected = [each.sum() for each in exact.diag().split([param.numel() for param in model.parameters()])]
    torch.testing.assert_close(traces(found), expected, rtol=0.5, atol=1e-9)  # 64 probes have noise of up to 18%.


def correlated(rows, inputs=5, outputs=3):
    """One linear layer before a fixed mixing: under a squared error, its Kronecker form is exact."""
    model = nn.Sequential(nn.Linear(inputs, outputs, bias=False), nn.Linear(outputs, outputs).requires_grad_(False))
    x = torch.randn(rows, inputs) @ torch.randn(inputs, inputs)
    mixing = model[1].weight
    return model, x, torch.zeros(rows, outputs), lambda x: torch.kron(mixing.T @ mixing, x.T @ x)


@pytest.mark.parametrize("batch_size", [1, 37, 500])
@pytest.mark.parametrize("splits", [True, False])
def test_the_factors_are_the_dense_matrix_where_that_is_exact(batch_size, splits, monkeypatch):
    monkeypatch.setattr(factors, "PROBES", 500)
    model, x, y, exact = correlated(500)
    forward = None if splits else lambda model, batch: (model(batch[0]).flatten(), batch[1].flatten())
    priors = attach(model, GaussianPrior(0.1), dataset_size=1500, mse_noise=1.0)
    with in_form("Kronecker"):
        found = posterior(priors, F.mse_loss, in_batches(x, y, batch_size), forward=forward)
    expected = exact(x) + 100 * torch.eye(15)
    assert error(precision(model, found), expected) < 4 * math.sqrt(2 / 500)
    assert error(stddevs(found), expected.inverse().diag().sqrt()) < 0.05


def test_factors_add_up_over_tasks_from_a_dense_start(monkeypatch):
    monkeypatch.setattr(factors, "PROBES", 500)
    model, x, y, exact = correlated(900)
    x[:300, :2] *= 4
    prior, sizes = GaussianPrior(0.1), []
    for form, rows in [("dense", slice(300)), ("Kronecker", slice(300, 400)), ("dense", slice(400, None))]:
        with in_form(form):
            priors = attach(model, prior, dataset_size=y[rows].numel(), mse_noise=1.0)
            prior = posterior(priors, F.mse_loss, [(x[rows], y[rows])])
        sizes.append({key: each.shape for key, each in prior.state_dict()["parameters"]["0.weight"].items()})
    assert error(precision(model, prior), exact(x) + 100 * torch.eye(15)) < 0.1
    assert sizes[1] == sizes[2] and "left" in sizes[2]


@pytest.mark.parametrize("masked", ["ignored", "zeroed"])
def test_the_dense_form_does_not_depend_on_batches_or_their_padding(masked):
    x, y = torch.randn(30, 4, 3, dtype=torch.float64), torch.randint(3, (30, 4))
    y[:12, 1:] = y[14:21, masked == "zeroed" :] = -100  # A mean over all terms needs some in each batch.
    model = nn.Linear(3, 3).double()

    def loss(output, target):
        if masked == "ignored":
            return F.cross_entropy(output, target)
        return F.cross_entropy(output, target, reduction="none").mean()

    def forward(model, batch):  # Flat outputs keep the batches from being joined.
        return model(batch[0]).flatten(0, 1), batch[1].flatten()

    priors = attach(model, GaussianPrior(1.0), dataset_size=size_of(y) if masked == "ignored" else y.numel())
    exact = gauss_newton(model, x[y >= 0], y[y >= 0], F.cross_entropy) * size_of(y) + torch.eye(12)
    for batch_size in (2, 7, 30):
        found = posterior(priors, loss, in_batches(x, y, batch_size), forward=forward)
        torch.testing.assert_close(precision(model, found), exact)


@pytest.mark.parametrize("has_length", [True, False])
def test_the_factors_weigh_masked_terms_as_the_loss_does(has_length):
    x, y, model = torch.randn(600, 4), torch.randn(600, 1), nn.Linear(4, 1, bias=False)
    y[300:] = y[300:].where(torch.rand(300, 1) < 0.1, torch.nan)
    x[300:] *= 3
    batches = in_batches(x, y, 100)

    class Unsized:
        def __iter__(self):
            return iter(batches)

    def loss(output, target):  # Masked terms count in its mean, which the first batch does not show.
        return ((output - target.nan_to_num(0)) * target.isfinite()).square().mean()

    priors = attach(model, GaussianPrior(1.0), dataset_size=600, mse_noise=1.0)
    with in_form("Kronecker"):
        found = posterior(priors, loss, batches if has_length else Unsized())
    assert error(traces(found)[0], x[y[:, 0].isfinite()].square().sum()) < 0.25


def test_small_pieces_of_a_batch_keep_their_class_weights(monkeypatch):
    monkeypatch.setattr(factors, "PROBES", 400)
    x = torch.randn(400, 2)
    y, model = (x[:, 0] > 1).long(), nn.Linear(2, 2, bias=False)
    x[y == 1] *= 3
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 20.0]))
    with in_form("Kronecker"):
        found = posterior(attach(model, GaussianPrior(1.0), dataset_size=400), loss, [(x, y)])
    exact = 400 * gauss_newton(model, x, y, copy.deepcopy(loss).double())
    assert error(traces(found)[0], exact.trace()) < 0.2


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"ignore_index": 3}, {"weight": "uneven"}])
@pytest.mark.parametrize("size", [0, 3])
def test_the_shortcut_for_a_vocabulary_gives_the_same_shares(options, size):
    options = {"weight": torch.rand(VOCABULARY)} if "weight" in options else options
    output, target = size * torch.randn(2, VOCABULARY, 4), torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    target[0, 2] = options.get("ignore_index", -100)
    arguments = nn.CrossEntropyLoss(**options), output, target, 1
    torch.testing.assert_close(Softmax(*arguments).shares, _shares(*arguments))
    assert (_plain_shares(*arguments) is not None) == (size > 0 and not options)


def test_a_classifiers_penalty_counts_once_per_layer_in_use_but_not_its_errors():
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 3)).double()
    model.unused, x, y = nn.Parameter(torch.ones(2, 2)), torch.randn(64, 4).double(), torch.randint(3, (64,))
    with in_form("Kronecker"):
        found = posterior(attach(model, GaussianPrior(0.5), dataset_size=64), F.cross_entropy, [(x, y)])
    own, ridge = found.state_dict()["parameters"]["0.weight"], 4 * torch.eye(12)
    left, right = own["left"][0], own["right"][0]
    untempered = (torch.kron(left, right) + ridge).inverse().diag().sqrt()
    torch.testing.assert_close(found.stddev()["0.weight"].flatten(), untempered)
    spread = (1 - SPREAD) * left + SPREAD * torch.eye(3) / 3
    tempering = 2 * (24 / 64) ** 0.25  # Two matrices, and 24 weights in use for 64 examples.
    torch.testing.assert_close(precision(model, found)[4:16, 4:16], tempering * torch.kron(spread, right) + ridge)


def test_a_small_task_hardly_changes_the_tempering_of_a_large_one():
    model, prior, found = nn.Sequential(nn.Linear(30, 30), nn.Linear(30, 3)), GaussianPrior(0.5), []
    for size in (1023, 4):
        task = [(torch.randn(size, 30), torch.randint(3, (size,)))]
        with in_form("Kronecker"):
            prior = posterior(attach(model, prior, dataset_size=size), F.cross_entropy, task)
        found.append(prior.state_dict()["tempering"])
    assert found[0] == pytest.approx(2) and found[0] < found[1] < 2.05  # Alone, the second would have 8.


@pytest.mark.parametrize("form", FORMS)
def test_it_leaves_no_trace_and_repeats(form):
    model, x, y, loss = convolutional()
    model.insert(3, nn.Dropout(0.5))
    loss(model(x), y).backward()
    loader = DataLoader(TensorDataset(x, y), 16, shuffle=True)
    priors = attach(model, GaussianPrior(1.0), dataset_size=64)

    def snapshot():
        tensors = [*model.state_dict().values(), *(param.grad for param in model.parameters()), torch.get_rng_state()]
        modes = [module.training for module in model.modules()]
        return [each.tolist() for each in tensors], modes, random.getstate(), np.random.get_state()[1].tolist()

    before = snapshot()
    with in_form(form):
        found = posterior(priors, loss, loader)
        assert snapshot() == before
        with torch.inference_mode():
            again = posterior(priors, loss, loader)
    assert again == found
    attach(model, again, dataset_size=64).penalty().backward()


def tails(w):
    return (4 * (3 * 0.01 - w**2) / (3 * 0.01 + w**2) ** 2).clamp(min=0)


UNIT = 2 * NOISE**2 / SIZE
PRECISIONS = {  # of each prior, as a function of the weights
    "strength": (GaussianPrior(strength=0.2, loc=5.0), lambda w: 0.2 / UNIT),
    "stack": ([GaussianPrior(0.5), GaussianPrior(0.25, loc=1.0)], lambda w: 20.0),
    "Laplace": (LaplacePrior(0.1), lambda w: 50.0 * (w == 0)),
    "elastic net": (ElasticNetPrior(LaplacePrior(0.1), GaussianPrior(0.5)), lambda w: 4 + 50.0 * (w == 0)),
    "groups": (GroupLaplacePrior(0.1), lambda w: 100 / (w[0].numel() + 1) * (w == 0).double()),
    "Normal": (distributions.Normal(0.0, 0.5), lambda w: 4.0),
    "Student": (distributions.StudentT(3.0, 0.0, 0.1), tails),
}


@pytest.mark.parametrize("kind", PRECISIONS)
def test_what_each_prior_adds_whatever_the_multiplier(kind):
    (prior, of), model = PRECISIONS[kind], mlp()
    model[0].weight.data[1] = 0
    priors = attached(model, prior)
    priors.multiplier = 7
    ridge = torch.cat([(torch.zeros_like(w) + of(w.detach())).flatten() for w in model.parameters()])
    found = posterior(priors, F.mse_loss, DATA)
    torch.testing.assert_close(precision(model, found), data_precision(model) + ridge.diag(), rtol=1e-6, atol=1e-6)
    assert attached(model, found).penalty() == 0


@pytest.mark.parametrize("form", FORMS)
def test_an_idle_head_keeps_its_prior_and_a_frozen_layer_its_past(form):
    model = nn.ModuleDict({"net": mlp(), "head": nn.Linear(2, 2).double(), "empty": nn.ParameterList([torch.ones(0)])})
    model.forward = model.net.forward
    once = learned(form, model=model)
    twice = learned(form, once, model)
    model.net[0].requires_grad_(False)
    assert learned(form, once, model) == twice and not model.net[0].weight.requires_grad
    assert "net.0.weight" not in learned(form, model=model).stddev()
    torch.testing.assert_close(twice.stddev()["head.weight"], torch.full((2, 2), 0.7, dtype=torch.float64))


def test_a_new_head_joins_the_dense_matrix():
    old, model = learned("dense"), mlp()
    model[2] = nn.Sequential(nn.Linear(5, 3)).double()
    priors = attached(model, old, on="0.*").add(GaussianPrior(0.5), on="2.*")
    expected = data_precision(model) + torch.block_diag(precision(mlp(), old)[:35, :35], 4 * torch.eye(18))
    torch.testing.assert_close(precision(model, posterior(priors, F.mse_loss, DATA)), expected)


def test_tied_weights_count_once_with_both_uses():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)).double()
    model[1].weight, x = model[0].weight, torch.randint(5, (64,))
    priors = attach(model, GaussianPrior(1.0), dataset_size=64)
    exact, found = 64 * gauss_newton(model, x, x, F.cross_entropy), posterior(priors, F.cross_entropy, [(x, x)])
    assert list(found.stddev()) == ["0.weight"]
    torch.testing.assert_close(precision(model, found), exact + torch.eye(15))
    with in_form("Kronecker"):
        assert error(traces(posterior(priors, F.cross_entropy, [(x, x)]))[0], exact.trace()) < 0.3


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrow_dtypes(form, dtype):
    data = [(x.to(dtype), y.to(dtype)) for x, y in DATA]
    with in_form(form):
        found = posterior(attached(mlp(dtype), GaussianPrior(0.7)), F.mse_loss, data)
    assert stddevs(found).dtype == torch.float32
    assert error(stddevs(found), stddevs(learned(form))) < (0.02 if form == "dense" else 0.2)


def test_weights_that_nothing_fixes_do_not_spoil_the_others():
    x, model = torch.randn(50, 3, dtype=torch.float64) * torch.tensor([1, 1, 0]), nn.Linear(3, 1, bias=False).double()
    found = posterior(
        attach(model, GaussianPrior(strength=0), dataset_size=50, mse_noise=1), F.mse_loss, [(x, x[:, :1])]
    )
    torch.testing.assert_close(stddevs(found)[:2], (x[:, :2].T @ x[:, :2]).inverse().diag().sqrt())
    assert stddevs(found)[2] > 1e5


SHAPES = {
    "language model": [(50304, 768), *[(2304, 768), (768, 768), (3072, 768), (768, 3072), (768,)] * 12],
    "adapters": [(8, 4096), (4096, 8)] * 128,
    "odd sizes": [(1009, 1013), (1, 197, 768), (1, 5000), (512, 512, 3, 3), ()],
}


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_and_work_are_bounded(kind, dtype):
    params = [torch.empty(shape, device="meta", dtype=dtype) for shape in SHAPES[kind]]
    widths, size = factors.affordable_widths(params), sum(param.nbytes for param in params)
    sides = [factors.Factors(*pair) for pair in zip(params, widths, strict=True)]
    assert size + sum(2 * own.left.nbytes + own.right.nbytes for own in sides) <= max(4 * size, 64e6)
    assert max(map(sum, widths)) <= factors.WIDTHS


def test_factors_need_no_second_derivative():
    bags, mean = (
        nn.EmbeddingBag(500, 4),
        nn.Sequential(nn.Embedding(500, 4), nn.AdaptiveAvgPool2d((1, 4)), nn.Flatten()),
    )
    mean[0].weight, task = bags.weight, [(torch.randint(500, (64, 3)), torch.randint(4, (64,)))]
    with in_form("Kronecker"):
        found = [posterior(attach(m, GaussianPrior(1.0), dataset_size=64), F.cross_entropy, task) for m in (bags, mean)]
    torch.testing.assert_close(*map(stddevs, found))


@pytest.mark.parametrize(("width", "rows", "probes"), [(40, 128, 64), (800, 128, 8)])
def test_few_rows_get_few_probes_only_where_those_take_long(width, rows, probes, monkeypatch):
    model, x, made = nn.Linear(width, width), torch.randn(rows, width), []
    monkeypatch.setattr(factors, "_probe", lambda *each, probe=factors._probe: made.append(probe(*each)))
    priors = attach(model, GaussianPrior(1.0), dataset_size=x.numel(), mse_noise=1.0)
    with in_form("Kronecker"):
        found = posterior(priors, F.mse_loss, [(x, x)])
    assert len(made) == probes and error(traces(found)[0], width * x.square().sum()) < 0.02


def test_one_layer_stays_exact_for_longer():
    assert continual._stays_dense(dict(nn.Linear(2000, 1).named_parameters()), {})
    assert not continual._stays_dense(dict(nn.GRUCell(16, 16).named_parameters()), {})


def test_refusals():
    model, gaussian = mlp(), GaussianPrior(1.0)
    labels = [(x, y.argmax(1)) for x, y in DATA]
    normed = mlp()
    parametrizations.weight_norm(normed[0])
    coupled = distributions.MultivariateNormal(torch.zeros(3), torch.eye(3) + 1)
    for priors, loss, data, message in [
        (attach(model, GaussianPrior(strength=1)), F.mse_loss, DATA, "Pass dataset_size="),
        (attached(model, gaussian, mse_noise=None), F.mse_loss, DATA, "as mse_noise="),
        (attached(model, gaussian, dataset_size=64), F.cross_entropy, labels, "Leave mse_noise out"),
        (attached(model, gaussian, dataset_size=5000), F.mse_loss, DATA, "the loader gives 192"),
        (attached(model, gaussian), F.mse_loss, [*DATA[:-1], (X[:8] * math.nan, Y[:8])], "NaN|loader gives"),
        (attached(model, coupled, on="2.bias"), F.mse_loss, DATA, "ties the weights.*Attach a GaussianPrior"),
        (attached(normed, gaussian, on="0.weight"), F.mse_loss, DATA, "is computed.*Attach a GaussianPrior"),
        (attached(mlp().requires_grad_(False), gaussian), F.mse_loss, DATA, "all are frozen"),
    ]:
        with pytest.raises(ValueError, match=message):
            posterior(priors, loss, data)
    assert torch.equal(flat(model), flat(mlp()))
