"""The laws that every prior obeys. A new prior adds one line to ``CASES``."""

import copy
import inspect
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import distributions, nn

import torchprior
from tests.problems import assert_same_weights, batches, mlp, recipe, train, weights
from torchprior import ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior, Prior


class Logistic(Prior):
    def log_prob(self, w):
        return -w - 2 * nn.functional.softplus(-w, threshold=700)


def f64(*values):
    return torch.tensor(values, dtype=torch.float64).squeeze()


def normalised(shape):
    mass = integrate.quad(shape, -30, 30, points=[0.25])[0]
    return lambda w: np.log(shape(w) / mass)


COVARIANCE = [[1.0, 0.5], [0.5, 2.0]]
SechPrior = recipe("code.md", "SechPrior", __name__=__name__)  # the docs' example of a new prior
MIXTURE = distributions.MixtureSameFamily(
    distributions.Categorical(f64(0.25, 0.75)), distributions.Normal(f64(0, 0), f64(0.5, 2))
)

# Each prior, with its log-density from SciPy for an array of shape (rows, 2).
CASES = [
    (GaussianPrior(0.7, loc=0.25), stats.norm(0.25, 0.7).logpdf),
    (GaussianPrior(f64(0.5, 2), loc=f64(-1, 1)), stats.norm([-1, 1], [0.5, 2]).logpdf),
    (LaplacePrior(0.7, loc=0.25), stats.laplace(0.25, 0.7).logpdf),
    (LaplacePrior(f64(0.5, 2), loc=f64(-1, 1)), stats.laplace([-1, 1], [0.5, 2]).logpdf),
    (
        ElasticNetPrior(LaplacePrior(0.7, loc=0.25), GaussianPrior(1.5, loc=0.25)),
        normalised(lambda w: stats.laplace.pdf(w, 0.25, 0.7) * stats.norm.pdf(w, 0.25, 1.5)),
    ),
    (
        GroupLaplacePrior(0.7),  # The radius is gamma-distributed, and the angle uniform.
        lambda w: stats.gamma(2, scale=0.7).logpdf(r := np.hypot(*w.T)) - np.log(math.tau * r),
    ),
    (SechPrior(0.7), stats.hypsecant(0, 0.7).logpdf),
    (Logistic(), stats.logistic.logpdf),
    (distributions.StudentT(8.0, 0.0, 0.5), stats.t(8, 0, 0.5).logpdf),
    (MIXTURE, lambda w: np.log(0.25 * stats.norm.pdf(w, 0, 0.5) + 0.75 * stats.norm.pdf(w, 0, 2))),
    (
        distributions.MultivariateNormal(f64(0, 0), f64(*COVARIANCE)),
        stats.multivariate_normal([0, 0], COVARIANCE).logpdf,
    ),
]
PRIORS = [prior for prior, _ in CASES]
BUILT_IN = [prior for prior in PRIORS if type(prior).__name__ in [*torchprior.__all__, "SechPrior"]]


def label(value):
    return type(value).__name__ if isinstance(value, Prior | distributions.Distribution) else ""


def attached(prior, w, **options):
    model = nn.ParameterList([w])
    return model[0], torchprior.attach(model, prior, **{"dataset_size": 50} | options)


def test_every_public_prior_is_listed():
    classes = {item for item in vars(torchprior).values() if inspect.isclass(item) and issubclass(item, Prior)}
    assert classes - {Prior} == set(map(type, BUILT_IN)) - {SechPrior}


@pytest.mark.parametrize(("prior", "reference"), CASES, ids=label)
def test_log_prob_agrees_with_scipy(prior, reference):
    w, priors = attached(prior, torch.randn(7, 2, dtype=torch.float64), mse_noise=0.3)
    priors.multiplier = 5
    expected = reference(w.detach().numpy())
    assert priors.log_prob().item() == pytest.approx(expected.sum(), rel=1e-9)
    if isinstance(prior, Prior):
        np.testing.assert_allclose(prior.log_prob(w).detach(), expected, rtol=1e-9)


@pytest.mark.parametrize("prior", PRIORS, ids=label)
def test_density_integrates_to_one(prior):
    # Points crowd towards the middle, where the kinks are.
    axis = 3 * torch.linspace(-3, 3, 1001, dtype=torch.float64).sinh()
    density = prior.log_prob(torch.cartesian_prod(axis, axis)).reshape(1001, 1001, -1).sum(-1).exp()
    assert torch.trapezoid(torch.trapezoid(density, axis), axis).item() == pytest.approx(1, abs=2e-4)


@pytest.mark.parametrize("size", [1, 3, 50])
def test_group_density_integrates_to_one_in_any_dimension(size):
    def shell(radius):
        log_area = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2) + (size - 1) * math.log(radius)
        return math.exp(log_area + GroupLaplacePrior(0.5).log_prob(f64(radius) * torch.eye(1, size).double()))

    assert integrate.quad(shell, 0, 100)[0] == pytest.approx(1)


@pytest.mark.parametrize(("prior", "reference"), CASES, ids=label)
@pytest.mark.parametrize(("noise", "k"), [(None, 1), (0.3, 0.18)])
def test_penalty_is_the_scaled_negative_log_density_up_to_a_constant(prior, reference, noise, k):
    w, priors = attached(prior, torch.zeros(7, 2, dtype=torch.float64), mse_noise=noise)
    priors.multiplier = 3
    gaps = []
    for _ in range(4):
        nn.init.normal_(w)
        gaps.append(priors.penalty().item() + 3 * k / 50 * reference(w.detach().numpy()).sum())
    assert np.ptp(gaps) < 1e-10


def as_function(priors):
    # gradcheck changes its input in place, which is the parameter itself.
    return lambda _: priors.penalty()


@pytest.mark.parametrize("prior", PRIORS, ids=label)
def test_first_and_second_derivatives(prior):
    w, priors = attached(prior, torch.randn(3, 2, dtype=torch.float64))
    assert torch.autograd.gradcheck(as_function(priors), (w,))
    assert torch.autograd.gradgradcheck(as_function(priors), (w,))


def test_gaussian_derivatives_at_zero():
    w, priors = attached(GaussianPrior(strength=0.3), torch.zeros(3, 2, dtype=torch.float64))
    assert torch.autograd.gradcheck(as_function(priors), (w,))
    assert torch.autograd.gradgradcheck(as_function(priors), (w,))


@pytest.mark.parametrize("prior", PRIORS, ids=label)
@pytest.mark.parametrize("maximize", [False, True])
def test_bind_adds_the_gradient_of_the_penalty(prior, maximize):
    w, priors = attached(prior, torch.randn(7, 2, dtype=torch.float64))
    priors.multiplier = 2
    data = torch.randn_like(w)
    expected = w - 1e-3 * (data + torch.autograd.grad(priors.penalty(), w)[0])
    optimizer = torch.optim.SGD([w], lr=1e-3, maximize=maximize)
    priors.bind(optimizer)
    w.grad = -data if maximize else data
    optimizer.step()
    assert_same_weights(w, expected, 1e-14)


@pytest.mark.parametrize("prior", PRIORS, ids=label)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrow_weights_get_a_float32_penalty(prior, dtype):
    values = torch.randn(7, 2).to(dtype)
    w, priors = attached(prior, values)
    _, exact = attached(prior, values.double())
    priors.penalty().backward()
    torch.testing.assert_close(priors.penalty(), exact.penalty().float())
    assert w.grad.dtype == dtype


@pytest.mark.parametrize("prior", BUILT_IN, ids=label)
def test_priors_are_immutable_picklable_values(prior):
    assert pickle.loads(pickle.dumps(prior)) == prior == copy.deepcopy(prior)
    assert len({prior, copy.copy(prior)}) == 1
    assert [other == prior for other in BUILT_IN].count(True) == 1
    with pytest.raises(AttributeError, match="immutable|cannot assign"):
        prior.scale = 2.0


def test_worked_examples():
    model = weights(3, 4)
    penalty = torchprior.attach(model, GaussianPrior(strength=0.1)).penalty()
    penalty.backward()
    assert penalty.shape == () and penalty.item() == pytest.approx(1.25)
    assert model.weight.grad[0].tolist() == pytest.approx([0.3, 0.4])


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_zero_group_has_a_zero_gradient(create_graph):
    w, priors = attached(GroupLaplacePrior(strength=1), torch.tensor([[0.0, 0], [3, 4]]))
    (grad,) = torch.autograd.grad(priors.penalty(), w, create_graph=create_graph)
    assert priors.penalty().item() == 5
    torch.testing.assert_close(grad, torch.tensor([[0, 0], [0.6, 0.8]]))


def test_a_normal_distribution_trains_as_the_gaussian_prior_does():
    results = []
    for prior in (distributions.Normal(0.0, 0.5), GaussianPrior(0.5)):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        torchprior.attach(model, prior, dataset_size=20).bind(optimizer)
        results.append(train(model, optimizer, batches(30)))
    assert_same_weights(*results)
