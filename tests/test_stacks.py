"""Several priors on the same parameters."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from sklearn.linear_model import ElasticNet
from torch import distributions, nn, optim
from torch.nn.functional import mse_loss

from tests.problems import assert_same_weights, batches, flat, mlp, regression, train, weights
from tests.test_state import through_a_file, through_dcp
from torchprior import ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior, Prior, attach

ANCHORS = torch.randn(3, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
STRENGTHS = torch.rand(3, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(4))


class Smoothness(Prior):
    def log_prob(self, w):
        return -40 * w.diff().square()


@pytest.fixture(params=["", "eager"], autouse=True)
def back_end(request, monkeypatch):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", request.param)


def solve(stack, way="bind", outputs=1):
    """Return the weights, and the gradient of the data's loss there."""
    x, y = (part.double() for part in regression()[:2])
    y = y * torch.linspace(1, 0.5, outputs)
    model = nn.Linear(12, outputs, bias=False).double()
    optimizer, priors = optim.SGD(model.parameters(), lr=0.15), attach(model, stack, dataset_size=200)
    if way == "bind":
        priors.bind(optimizer)
    for rate in (0.15, 0.05):  # A small group's norm is sharply curved, and circles at the higher rate.
        optimizer.param_groups[0]["lr"] = rate
        train(model, optimizer, [(x, y)] * 250, priors.penalty)
    return model.weight.detach(), torch.autograd.grad(mse_loss(model(x), y), model.weight)[0]


@pytest.mark.parametrize("way", ["penalty", "bind"])
def test_anchors_beside_weight_decay_give_the_closed_form(way):
    anchors = [GaussianPrior(strength=strength, loc=loc) for strength, loc in zip(STRENGTHS, ANCHORS, strict=True)]
    x, y = (part.double() for part in regression()[:2])
    hessian = x.T @ x / 100 + (STRENGTHS.sum(0) + 0.1).diag()
    expected = torch.linalg.solve(hessian, x.T @ y[:, 0] / 100 + (STRENGTHS * ANCHORS).sum(0))
    assert_same_weights(solve([*anchors, GaussianPrior(strength=0.1)], way)[0][0], expected)


def test_l1_beside_l2_is_the_elastic_net():
    x, y = (part.double() for part in regression()[:2])
    expected = ElasticNet(0.25, l1_ratio=0.6, fit_intercept=False, tol=1e-14).fit(x, y).coef_
    found, _ = solve((GaussianPrior(strength=0.2), LaplacePrior(strength=0.3)))
    assert_same_weights(found[0], torch.tensor(expected), 1e-8)


SMOOTH = {
    "anchor": (GaussianPrior(strength=0.4, loc=ANCHORS[0]), lambda w: 0.2 * (w - ANCHORS[0]).square().sum()),
    "smoothness": (Smoothness(), lambda w: 0.2 * w.diff().square().sum()),
    "Cauchy": (distributions.Cauchy(1.0, 0.5), lambda w: (4 * (w - 1) ** 2).log1p().sum() / 200),
}


@pytest.mark.parametrize("smooth", [["anchor"], ["smoothness"], ["Cauchy", "Cauchy"], list(SMOOTH)], ids=" ".join)
@pytest.mark.parametrize("sparse", [LaplacePrior(strength=0.3), GroupLaplacePrior(strength=0.3, dim=1)], ids=repr)
@pytest.mark.parametrize("first", [False, True])
def test_the_optimality_conditions_hold(smooth, sparse, first):
    stack, grouped = [SMOOTH[name][0] for name in smooth], isinstance(sparse, GroupLaplacePrior)
    w, gradient = solve([sparse, *stack] if first else [*stack, sparse], outputs=1 + grouped)
    pull = -gradient - torch.func.grad(lambda w: sum(SMOOTH[name][1](w) for name in smooth))(w)
    active = w.any(0)
    assert 2 < active.sum() < 12 and (pull.norm(dim=0)[~active] < 0.3).all()
    torch.testing.assert_close(pull[:, active], 0.3 * (w / w.norm(dim=0))[:, active], rtol=0, atol=1e-7)


def mixed(seed=0, factor=1):
    model = mlp(seed=seed)
    anchor = GaussianPrior(strength=0.1 * factor, loc=model.state_dict())
    stack = [anchor, LaplacePrior(strength=0.05 * factor), distributions.Cauchy(0, 1), GaussianPrior(factor)]
    return model, stack, attach(model, stack, on="0.*", dataset_size=50 * factor).add(stack[::3], on="2.weight")


def test_the_penalty_is_the_sum_of_each_to_the_second_derivative():
    model, stack, _ = mixed()
    model.load_state_dict(mlp(seed=1).state_dict())
    priors, w = attach(model, stack, dataset_size=50), model[0].weight
    torch.testing.assert_close(priors.penalty(), sum(attach(model, p, dataset_size=50).penalty() for p in stack))
    assert torch.autograd.gradcheck(lambda _: priors.penalty(), (w,))
    assert torch.autograd.gradgradcheck(lambda _: priors.penalty(), (w,))
    gradients = (torch.autograd.grad(priors.penalty(), w, create_graph=graph)[0] for graph in (False, True))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("way", ["file", "distributed checkpoint"])
def test_a_stack_resumes(tmp_path, way):
    (model, _, priors), (twin, _, fresh) = mixed(), mixed(1, 3)
    optimizer, twin_optimizer = (optim.SGD(each.parameters(), lr=0.1) for each in (model, twin))
    priors.bind(optimizer), fresh.bind(twin_optimizer)
    train(model, optimizer, batches(20))
    twin.load_state_dict(model.state_dict())
    if way == "file":
        fresh.load_state_dict(through_a_file(priors.state_dict()))
    else:
        through_dcp([priors], [fresh], tmp_path)
    assert torch.equal(train(twin, twin_optimizer, batches(40)), train(model, optimizer, batches(40)))
    assert fresh.summary() == priors.summary() and priors.sparsity() > 0


def test_a_state_of_a_longer_stack_is_refused(tmp_path):
    model, prior = mlp(), GaussianPrior(strength=1)
    with pytest.raises(ValueError, match="is GaussianPrior, GaussianPrior in the state and GaussianPrior here"):
        through_dcp([attach(model, [prior, prior])], [attach(model, prior)], tmp_path)


def test_the_summary_has_a_line_for_each():
    priors = attach(weights(3, 0), [GaussianPrior(strength=0.04, loc=1), LaplacePrior(0.5)], dataset_size=100)
    lines = [" ".join(line.split()) for line in str(priors).splitlines()]
    assert lines[1:3] == ["weight 1x2 Gaussian 0.5 0.04 2.12 50.0%", "Laplace 0.5 0.02"]


@pytest.mark.parametrize(
    ("stack", "densities"),
    [
        ([GaussianPrior(0.5, loc=1), GaussianPrior(2, loc=-1)], [stats.norm(1, 0.5), stats.norm(-1, 2)]),
        ([GaussianPrior(0.5, loc=1), GaussianPrior(strength=0)], [stats.norm(1, 0.5)]),
        ([GaussianPrior(1, loc=1), LaplacePrior(2, loc=1)], [stats.norm(1, 1), stats.laplace(1, 2)]),
        (
            [ElasticNetPrior(LaplacePrior(1), GaussianPrior(2)), GaussianPrior(3)],
            [stats.laplace(0, 1), stats.norm(0, 2), stats.norm(0, 3)],
        ),
    ],
)
def test_log_prob_is_that_of_the_normalised_product(stack, densities):
    def product(w):
        return np.prod([density.pdf(w) for density in densities])

    expected = np.log(product(0.3) * product(-2) / integrate.quad(product, -20, 20, points=[0, 1])[0] ** 2)
    assert attach(weights(0.3, -2), stack, dataset_size=7).log_prob().item() == pytest.approx(expected)


@pytest.mark.parametrize("other", [Smoothness(), LaplacePrior(1, loc=1), GroupLaplacePrior(1)], ids=repr)
def test_log_prob_raises_where_the_normaliser_is_not_known(other):
    with pytest.raises(ValueError, match=r"normaliser.*is not known.*penalty\(\)"):
        attach(weights(1, 2), [GaussianPrior(1), other], dataset_size=7).log_prob()


def test_what_is_refused():
    model, l1, l2 = mlp(), LaplacePrior(strength=1), GaussianPrior(strength=1)
    priors = attach(model, l2, on="0.*")
    with pytest.raises(ValueError, match=r"'0.weight' already has.*one list: attach\(model, \[first, second\]\)"):
        priors.add(l1)
    with pytest.raises(ValueError, match="may hold one sparse prior"):
        priors.add([l1, l2, GroupLaplacePrior(strength=1)], on="2.*")
    for wrong in ([], [l1, [l2]], [l1, 0.1]):
        with pytest.raises(TypeError, match="or a list of those"):
            priors.add(wrong, on="2.*")
    assert priors.penalty().item() == pytest.approx(flat(model[0]).square().sum().item() / 2)
    with pytest.raises(ValueError, match="also decays it"):
        attach(model, [l1, l2]).bind(optim.AdamW(model.parameters()))
