"""A posterior obeys the laws of every prior, in both forms."""

import copy
import io
import pickle
import runpy
import warnings
from functools import cache

import pytest
import torch
from scipy import stats
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from tests.continual.cases import DATA, FORMS, NOISE, SIZE, attached, error, in_form, learned, precision, stddevs
from tests.curvature.models import gauss_newton
from tests.problems import assert_same_weights, batches, flat, mlp, train
from torchprior import EvidenceTuner, GaussianPrior, LaplacePrior, attach, load_posterior, posterior
from torchprior.kernels import blocks
from torchprior.priors.precision import Precision

each_form = pytest.mark.parametrize("form", FORMS)
made = cache(learned)
CENTRE, UNIT = flat(mlp()), 2 * NOISE**2 / SIZE


@cache
def matrix(form):
    return precision(mlp(), made(form))


def by_hand(model, form):
    d = torch.cat([param.flatten() for param in model.parameters()]) - CENTRE
    return UNIT / 2 * d @ matrix(form) @ d


@pytest.mark.parametrize("widths", [(7, 5), (3, 2), (1, 3), (4, 1), (1, 1)])
def test_blocks_of_any_width_against_the_whole_matrix(widths):
    g, d = torch.randn(2, 7, 5, dtype=torch.float64)
    left, right = blocks.gram(g, widths[0]), blocks.gram(g.T, widths[1])
    own = Precision((7, 5), left, right, torch.tensor(0.3, dtype=torch.float64))
    same_block = [
        (at := torch.arange(size) // width) == at[:, None] for size, width in zip((7, 5), widths, strict=True)
    ]
    whole = torch.kron(g @ g.T * same_block[0], g.T @ g * same_block[1]) + 0.3 * torch.eye(35).double()
    values, vectors = torch.linalg.eigh(whole)
    torch.testing.assert_close(own.times(d, 2.0).flatten(), 2 * whole @ d.flatten())
    torch.testing.assert_close(own.diagonal().flatten(), whole.diag())
    torch.testing.assert_close(own.variances().flatten(), whole.inverse().diag())
    assert (own.log_determinant, own.largest) == pytest.approx((whole.logdet().item(), values[-1].item()))
    for rate in (1 / 32, 1 / 2, 8):
        limited = vectors / (rate * values).clamp(min=1) @ vectors.T @ d.flatten()
        torch.testing.assert_close((d + own.shortening(d, rate)).flatten(), limited)


def test_an_uneven_ridge_is_exact_for_diagonal_factors_and_near_for_full_ones():
    g, ridge = torch.randn(6, 6, dtype=torch.float64), 1 + torch.rand(6, 6, dtype=torch.float64)
    diagonal = Precision((6, 6), blocks.gram(g, 1), blocks.gram(g.T, 1), ridge)
    torch.testing.assert_close(diagonal.variances(), 1 / diagonal.diagonal())
    exact = (torch.kron(g @ g.T, g.T @ g) + ridge.flatten().diag()).inverse().diag()
    assert error(Precision((6, 6), blocks.gram(g, 6), blocks.gram(g.T, 6), ridge).variances().flatten(), exact) < 0.2


@each_form
def test_penalty_and_log_prob_are_those_of_its_gaussian(form):
    model = mlp(seed=1)
    priors = attached(model, made(form))
    priors.multiplier = 3
    torch.testing.assert_close(priors.penalty(), 3 * by_hand(model, form))
    torch.testing.assert_close(stddevs(made(form)), matrix(form).inverse().diag().sqrt())
    gaussian = stats.multivariate_normal(CENTRE, matrix(form).inverse())
    assert priors.log_prob().item() == pytest.approx(gaussian.logpdf(flat(model)))
    torch.testing.assert_close(attach(model, made(form), dataset_size=5).penalty(), by_hand(model, form) / UNIT / 5)
    assert torch.autograd.gradcheck(lambda _: priors.penalty(), (model[2].weight,))
    assert "Posterior#" in priors.summary()


OPTIMIZERS = {
    "SGD": lambda model: optim.SGD(model.parameters(), 0.05, 0.9),
    "fused Adam": lambda model: optim.Adam(model.parameters(), 0.01, fused=True),
    "unlike groups": lambda model: optim.Adam(
        [{"params": model[0].parameters(), "fused": True}, {"params": model[2].parameters(), "lr": 0.02}]
    ),
}


@each_form
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_bound_and_stacked_it_trains_as_by_hand(form, kind):
    model, twin = mlp(seed=1), mlp(seed=1)
    priors, optimizer = attached(model, [GaussianPrior(strength=0.1), made(form)]), OPTIMIZERS[kind](model)
    priors.multiplier = 2
    priors.bind(optimizer)

    def penalty():
        return 2 * by_hand(twin, form) + 0.1 * sum(param.square().sum() for param in twin.parameters())

    assert_same_weights(train(model, optimizer, DATA), train(twin, OPTIMIZERS[kind](twin), DATA, penalty))


@each_form
@pytest.mark.parametrize("fused", [False, True])
def test_under_a_scaler_autocast_and_maximize(form, fused):
    model, scaler = mlp(torch.float32, seed=1), torch.amp.GradScaler("cpu")
    priors = attached(model, made(form))
    with torch.autocast("cpu"):
        value = priors.penalty()
    assert value.item() == pytest.approx(by_hand(mlp(seed=1), form).item(), rel=1e-5)
    expected = flat(model) - 0.01 * UNIT * matrix(form) @ (flat(model) - CENTRE)
    optimizer = optim.SGD(model.parameters(), 0.01, fused=fused, maximize=True)
    priors.bind(optimizer)
    scaler.scale(0 * model(DATA[0][0].float()).sum()).backward()
    with torch.autocast("cpu"):
        scaler.step(optimizer)
    assert_same_weights(flat(model), expected.float(), 1e-7)


@each_form
@pytest.mark.parametrize("how", ["frozen", "excluded", "in two calls", "no gradient", "another optimizer"])
def test_part_of_the_model(form, how):
    model = mlp(seed=1)
    model[2].requires_grad_(how != "frozen")
    priors = attached(model, made(form), exclude="2.*" if how in ("excluded", "in two calls") else None)
    if how == "in two calls":
        priors.add(made(form), on="2.*")
    d = flat(model) - CENTRE
    if how in ("frozen", "excluded"):
        d[35:] = 0  # They count as staying at the centre.
    expected = (UNIT * matrix(form) @ d)[:35]
    slopes = torch.autograd.grad(priors.penalty(), list(model[0].parameters()))
    torch.testing.assert_close(torch.cat([each.flatten() for each in slopes]), expected)
    parts = [model[0], model[2]] if how == "another optimizer" else [model]
    optimizers = [optim.SGD(part.parameters(), 0.01) for part in parts]
    priors.bind(*optimizers)
    for param in model[0].parameters():
        param.grad = torch.zeros_like(param)
    optimizers[0].step()
    assert_same_weights(flat(model), flat(mlp(seed=1)) - 0.01 * F.pad(expected, (0, 18)))


@each_form
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}])
@pytest.mark.parametrize("frozen_bias", [False, True])
def test_sgd_finds_the_optimum_under_a_stiff_posterior(form, options, frozen_bias):
    model, (old, x) = nn.Linear(3, 2).double(), torch.randn(2, 40, 3, dtype=torch.float64)
    old, y = old * torch.tensor([100, 10, 1]) + 1, x[:, :2] + 1
    with in_form(form):
        prior = posterior(attached(model, GaussianPrior(1.0), dataset_size=80), F.mse_loss, [(old, y)])
    model.bias.requires_grad_(not frozen_bias)
    priors = attached(model, [prior, GaussianPrior(strength=0.5)], dataset_size=80)
    assert 0.1 * torch.linalg.eigvalsh(precision(model, prior))[-1] * 2 * NOISE**2 / 80 > 100
    optimizer = optim.SGD(model.parameters(), 0.1, **options)
    with priors.bind(optimizer):
        train(model, optimizer, [(x, y)] * 300)
    params = [param for param in model.parameters() if param.requires_grad]
    slopes = torch.autograd.grad(F.mse_loss(model(x), y) + priors.penalty(), params)
    assert max(slope.abs().max() for slope in slopes) < 1e-4


@each_form
@pytest.mark.parametrize(
    ("options", "limit"), [({}, 2), ({"momentum": 0.5}, 3), ({"momentum": 0.5, "nesterov": True}, 1.5)]
)
@pytest.mark.parametrize("share", [0.9, 1.1])
def test_penalty_warns_just_where_sgd_diverges(form, options, limit, share):
    model = mlp(seed=1)
    rate = share * limit / (UNIT * torch.linalg.eigvalsh(matrix(form))[-1].item())
    priors, optimizer = attached(model, made(form)), optim.SGD(model.parameters(), rate, **options)
    start = priors.penalty()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(40):
            optimizer.zero_grad()
            priors.penalty().backward()
            optimizer.step()
    assert any("too stiff" in str(each.message) for each in caught) == (priors.penalty() > start) == (share > 1)


@each_form
def test_beside_a_laplace_prior_it_reaches_the_zeros_of_the_optimum(form):
    model, (x, y) = nn.Linear(6, 3).double(), batches(1, 64)[0]
    prior = learned(form, model=model)
    optimizer = optim.SGD(model.parameters(), 0.2)
    with attached(model, [prior, LaplacePrior(strength=0.3)]).bind(optimizer):
        w = train(model, optimizer, [(x, y)] * 300)
    smooth = F.mse_loss(model(x), y) + attached(model, prior).penalty()
    slope = torch.cat([each.flatten() for each in torch.autograd.grad(smooth, list(model.parameters()))])
    assert 0 < (w == 0).sum() < len(w) and slope[w == 0].abs().max() <= 0.3
    torch.testing.assert_close(slope[w != 0], -0.3 * w[w != 0].sign(), atol=1e-4, rtol=0)


@each_form
def test_it_follows_the_model_through_dtypes_devices_and_wrappers(form):
    model = mlp(seed=1)
    expected, priors = by_hand(model, form).item(), attached(model, made(form))
    assert attached(torch.compile(model), made(form)).penalty().item() == pytest.approx(expected)
    assert torch.compile(priors.penalty, backend="eager", fullgraph=True)().item() == pytest.approx(expected)
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.bfloat16, 0.02)]:
        model.to(dtype)
        assert priors.penalty().dtype == torch.float32
        assert priors.penalty().item() == pytest.approx(expected, rel=tolerance)
    assert attached(mlp().to("meta"), made(form)).penalty().is_meta


@each_form
def test_it_is_a_value_that_ships_as_plain_data(form):
    prior, file = made(form), io.BytesIO()
    torch.save(state := prior.state_dict(), file)
    loaded = load_posterior(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert loaded == prior == pickle.loads(pickle.dumps(prior)) == copy.deepcopy(prior) != learned(form, prior)
    model = nn.ModuleDict({"net": mlp(seed=1)})
    state["parameters"] = {f"net.{name}": own for name, own in state["parameters"].items()}
    renamed = load_posterior(state)
    state["parameters"]["net.0.bias"]["loc"] += 1  # Neither posterior shares this tensor.
    for priors in (attached(model, renamed), attached(model.net, prior)):
        torch.testing.assert_close(priors.penalty(), by_hand(model, form))
    with pytest.raises(AttributeError, match="immutable"):
        prior.scale = 2.0


@each_form
def test_a_run_resumes_exactly_but_only_under_the_same_posterior(form):
    def start(prior):
        model = mlp(seed=1)
        priors, optimizer = attached(model, prior), optim.SGD(model.parameters(), 0.3)
        priors.bind(optimizer)
        return model, optimizer, priors

    model, optimizer, priors = start(made(form))
    priors.multiplier = 20
    train(model, optimizer, DATA)
    twin, twins_optimizer, resumed = start(load_posterior(made(form).state_dict()))
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(priors.state_dict())
    assert_same_weights(train(twin, twins_optimizer, DATA), train(model, optimizer, DATA), 0)
    with pytest.raises(ValueError, match="Posterior#.* in the state and Posterior#"):
        start(learned(form, model=model))[2].load_state_dict(priors.state_dict())


@each_form
def test_it_keeps_its_precision_while_evidence_tuner_learns_the_noise(form):
    model = mlp()
    priors = attached(model, made(form), on="0.*").add(GaussianPrior(1.0), on="2.*")
    optimizer = optim.Adam(model.parameters(), 0.03)
    priors.bind(optimizer)
    with pytest.warns(UserWarning, match="keep the scale or strength"):
        tuner = EvidenceTuner(priors, F.mse_loss, DATA, epochs=3)
    for _ in range(3):
        train(model, optimizer, DATA)
        tuner.step()
    noise, scale = tuner.history[-1]["mse_noise"], tuner.history[-1]["scale"]["2.weight"]
    same = attached(model, made(form), on="0.*", mse_noise=noise).add(GaussianPrior(scale), on="2.*")
    assert noise != NOISE and priors.penalty().item() == pytest.approx(same.penalty().item())


def test_a_parametrized_model_needs_no_selector():
    model = mlp()
    parametrizations.weight_norm(model[0])
    x, y = (torch.cat(column) for column in zip(*DATA, strict=True))
    expected = gauss_newton(model, x, y, F.mse_loss) / UNIT + torch.eye(58) / 0.7**2
    torch.testing.assert_close(precision(model, learned("dense", model=model)), expected)


@each_form
def test_refusals(form):
    prior, wider, longer, normed, tied = made(form), mlp(), mlp().append(nn.Linear(3, 3)), mlp(), mlp()
    wider[2], tied[2].bias = nn.Linear(5, 4), tied[0].bias
    parametrizations.weight_norm(normed[0])
    for refused, message in [
        (lambda: attached(longer, prior), r"does not know it.*exclude='3.weight'.*GaussianPrior"),
        (lambda: attached(wider, prior), r"knows it with the shape \(3, 5\).*exclude='2.weight'"),
        (lambda: attached(nn.ModuleDict({"net": mlp()}), prior), "attach to that part.*closest name it has is '0.w"),
        (lambda: attached(normed, prior, on="0.weight"), "now computed"),
        (lambda: attached(tied, prior), "one tied parameter"),
        (lambda: attach(mlp(), prior), "needs dataset_size"),
        (lambda: attached(mlp(), [prior, learned(form, prior)]), "The latest includes the earlier"),
        (lambda: attached(mlp(), [prior, GaussianPrior(1.0)]).log_prob(), "normaliser"),
        (lambda: prior.log_prob(CENTRE), "bare tensor"),
        (lambda: load_posterior(mlp().state_dict()), "not the state of a Posterior"),
        (lambda: load_posterior(prior.state_dict() | {"format": 99}), "Upgrade"),
        (lambda: load_posterior(prior.state_dict() | {"parameters": {"w": {"loc": CENTRE}}}), "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            refused()
    priors = attached(longer.double().requires_grad_(False), prior)  # Only what is trainable needs to be known.
    longer.requires_grad_()
    with pytest.raises(ValueError, match="does not know it"):
        priors.penalty()


def test_the_example_remembers(pytestconfig):
    found = runpy.run_path(str(pytestconfig.rootpath / "scripts" / "continual.py"))
    assert found["remembering"] > 2 * found["forgetful"]
