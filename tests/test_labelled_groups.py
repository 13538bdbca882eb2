"""``groups=``: groups of unequal size, made by labels within and across tensors."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn, optim
from torch.nn.utils import parametrize

from tests.problems import FIRST_ORDER, Idle, flat
from tests.test_state import through_a_file, through_dcp
from torchprior import GaussianPrior, GroupLaplacePrior, LaplacePrior, attach

# Six groups of 1 to 5 coefficients, which lie in three tensors, and two coefficients in no group.
LABELS = {
    "0": torch.tensor([0, 0, 1, -1, 2, 2, 2]),
    "1": torch.tensor([[2], [3], [4]]),
    "2": torch.tensor([4, 5, -1, 5, 5]),
}
SHAPES = [(7,), (3, 2), (5,)]
OF_ELEMENTS = torch.cat([labels.expand(shape).flatten() for labels, shape in zip(LABELS.values(), SHAPES, strict=True)])
STRENGTHS = torch.tensor([0.3, 0.2, 0.4, 0.3, 0.25, 0.35], dtype=torch.float64)


@pytest.fixture(params=["", "eager"], ids=["numba", "torch-ops"])
def back_end(request, monkeypatch):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", request.param)


def coefficients(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.ParameterList([torch.randn(shape, dtype=torch.float64).to(dtype) for shape in SHAPES])


def joined(model):
    return torch.cat([param.flatten().double() for param in model])


def by_hand(w, strengths=STRENGTHS):
    return sum(strength * w[label == OF_ELEMENTS].norm() for label, strength in enumerate(strengths))


def prior():
    return GroupLaplacePrior(strength=STRENGTHS, groups=LABELS)


def regression(seed=0):
    """Return correlated inputs, and targets that depend on groups 0, 2 and 5 and on the free coefficients."""
    torch.manual_seed(seed)
    x = torch.randn(200, len(OF_ELEMENTS), dtype=torch.float64) + 0.4 * torch.randn(200, 1, dtype=torch.float64)
    truth = torch.isin(OF_ELEMENTS, torch.tensor([-1, 0, 2, 5])) * torch.randn(len(OF_ELEMENTS)).sign().double()
    return x, x @ truth + 0.3 * torch.randn(200, dtype=torch.float64)


def fit(model, optimizer, x, y, steps, batch=None, anneal=True):
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps if anneal else math.inf)
    for _ in range(steps):
        rows = torch.randperm(len(x))[:batch] if batch else slice(None)
        optimizer.zero_grad()
        ((x[rows] @ joined(model) - y[rows]).square().mean() / 2).backward()
        optimizer.step()
        schedule.step()


def assert_optimal(w, x, y, tolerance, l2=0.0):
    pull = x.T @ (y - x @ w) / len(x) - l2 * w
    assert pull[OF_ELEMENTS < 0].abs().max() < tolerance
    for label, strength in enumerate(STRENGTHS):
        own = label == OF_ELEMENTS
        if w[own].any():
            assert (pull[own] - strength * w[own] / w[own].norm()).norm() < tolerance
        else:
            assert pull[own].norm() <= strength
    assert OF_ELEMENTS[w != 0].unique().tolist() == [-1, 0, 2, 5]


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("zeroed", [None, 2])
def test_the_penalty_and_its_gradient_are_those_written_by_hand(zeroed):
    model = coefficients()
    for param, labels in zip(model, LABELS.values(), strict=True):
        param.data *= labels != zeroed
    priors = attach(model, prior())
    priors.multiplier = 0.5
    value, expected = priors.penalty(), 0.5 * by_hand(joined(model))
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * each, list(model)) for each in (value, expected)))


def test_the_penalty_has_a_second_derivative_and_survives_transforms():
    model = coefficients()
    priors, direction = attach(model, prior()), joined(coefficients(1)).detach()

    def curvature(value):
        slopes = torch.autograd.grad(value, list(model), create_graph=True)
        return torch.autograd.grad(joined(slopes) @ direction, list(model))

    expected = by_hand(joined(model))
    torch.testing.assert_close(torch.compile(priors.penalty, backend="aot_eager", fullgraph=True)(), expected)
    torch.testing.assert_close(torch.vmap(lambda x: x * priors.penalty())(torch.ones(2).double()), expected.expand(2))
    torch.testing.assert_close(curvature(priors.penalty()), curvature(expected))


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("change", ["float32", "bfloat16", "parametrized", "frozen"])
def test_the_penalty_keeps_groups_whole_over_unlike_tensors(change):
    model = coefficients(dtype=torch.float32 if change == "bfloat16" else torch.float64)
    if change == "parametrized":
        holder = nn.ModuleList([nn.ParameterDict({"w": param}) for param in model])
        parametrize.register_parametrization(holder[1], "w", nn.Tanh())
        groups = {f"{name}.w": labels for name, labels in LABELS.items()}
        value = attach(holder, GroupLaplacePrior(strength=STRENGTHS, groups=groups), on=groups).penalty()
        torch.testing.assert_close(value, by_hand(joined([each.w for each in holder])))
        return
    if change == "frozen":
        model[1].requires_grad_(False)
    else:
        model[1].data = model[1].data.to(getattr(torch, change))
    counted = joined([param * param.requires_grad for param in model])
    value, expected = attach(model, prior()).penalty().double(), by_hand(counted)
    torch.testing.assert_close(value, expected, rtol=1e-6, atol=0)
    trained = [param for param in model if param.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(each, trained) for each in (value, expected)), rtol=1e-2, atol=0)


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("seed", range(3))
def test_an_orthonormal_design_ends_at_the_block_soft_threshold(seed):
    model, size = coefficients(seed), len(OF_ELEMENTS)
    x = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64)).Q * size**0.5
    unshrunk = 0.2 * torch.randn(size, dtype=torch.float64)
    expected = unshrunk.clone()
    for label, strength in enumerate(STRENGTHS):
        expected[label == OF_ELEMENTS] *= (1 - strength / unshrunk[label == OF_ELEMENTS].norm()).clamp(min=0)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    attach(model, prior()).bind(optimizer)
    fit(model, optimizer, x, x @ unshrunk, 600)  # A group near zero is sharply curved, and needs a falling rate.
    torch.testing.assert_close(joined(model), expected, atol=1e-4, rtol=0)
    assert torch.equal(joined(model) == 0, expected == 0) and (expected == 0).any()


@pytest.mark.parametrize("name", ["SGD", "Nesterov", "Adam", "RMSprop", "Adagrad", "hand-written"])
@pytest.mark.parametrize("batch", [None, 50])
def test_a_fit_meets_the_optimality_conditions(name, batch):
    (x, y), model = regression(), coefficients()
    optimizer = FIRST_ORDER[name](model.parameters())
    attach(model, prior()).bind(optimizer)
    fit(model, optimizer, x, y, 800, batch)
    assert_optimal(joined(model).detach(), x, y, 0.06 if batch else 0.005)


def test_it_stacks_and_spans_calls_and_parameter_groups():
    (x, y), model, shared = regression(), coefficients(dtype=torch.float32), prior()
    optimizer = optim.Adam([{"params": [model[0]], "lr": 0.06}, {"params": model[1:].parameters()}], lr=0.03)
    ridge = GaussianPrior(strength=0.1)
    attach(model, [shared, ridge], on="0").add([ridge, shared], on=["1", "2"]).bind(optimizer)
    fit(model, optimizer, x, y, 1000)
    assert_optimal(joined(model).detach(), x, y, 0.005, l2=0.1)


def test_a_tensor_without_a_gradient_steps_only_if_its_groups_do():
    model = nn.ParameterList([torch.tensor([3.0]), torch.tensor([4.0, 1.0]), torch.tensor([1.0]), torch.tensor([1.0])])
    optimizer = Idle(model.parameters(), {})
    attach(model, GroupLaplacePrior(strength=1.0, groups={"0": [0], "1": [0, 1], "2": [1], "3": [2]})).bind(optimizer)
    model[0].grad = torch.zeros(1)
    optimizer.step()
    torch.testing.assert_close(torch.cat([p.grad for p in model[:3]]), torch.tensor([0.6, 0.8, 0.5**0.5, 0.5**0.5]))
    assert model[3].grad is None


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_labels_that_name_each_slice_step_as_dim_does(dtype):
    def run(**groups):
        torch.manual_seed(0)
        model = nn.Conv2d(6, 40, 3, bias=False).to(dtype=dtype, memory_format=torch.channels_last)
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        attach(model, GroupLaplacePrior(strength=1.0, **groups)).bind(optimizer)
        for _ in range(40):
            model.weight.grad = torch.randn_like(model.weight) * 0.02 - 0.03 * torch.arange(6).view(6, 1, 1).to(dtype)
            optimizer.step()
        return model.weight.detach()

    expected = run(dim=1)
    torch.testing.assert_close(run(groups=torch.arange(6).view(6, 1, 1) * 10), expected)
    assert 0 < expected.count_nonzero() < expected.numel()


def test_one_tensor_of_labels_ties_a_gain_to_its_bias_and_serves_each_call_anew():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    for norm in model:
        norm.weight.data, norm.bias.data = torch.tensor([3.0, 0.0]), torch.tensor([4.0, 1.0])
    each = GroupLaplacePrior(strength=1.0, groups=torch.arange(2))
    assert attach(model, each, on=model[0]).add(each, on=model[1]).penalty().item() == pytest.approx(12)
    assert attach(model, each).penalty().item() == pytest.approx(6 * 2**0.5)


def test_log_prob_has_a_gamma_radius_and_a_uniform_direction_in_each_group():
    model, scales = coefficients(), 1 / STRENGTHS
    expected = 0.0
    for label, scale in enumerate(scales.tolist()):
        w = joined(model)[label == OF_ELEMENTS].detach().numpy()
        n, radius = len(w), np.linalg.norm(w)
        area = 2 * math.pi ** (n / 2) / math.gamma(n / 2) * radius ** (n - 1)
        expected += stats.gamma(n, scale=scale).logpdf(radius) - math.log(area)
    priors = attach(model, GroupLaplacePrior(scales, groups=LABELS), dataset_size=7)
    assert priors.log_prob().item() == pytest.approx(expected)
    assert priors.penalty().item() == pytest.approx(by_hand(joined(model)).item() / 7)


@pytest.mark.parametrize("strength", [torch.tensor([1.0, 10.0]), torch.tensor([0, 0, 1.0, 0, 0, 10.0])])
@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda labels: torch.tensor(labels).expand(2, 3)])
def test_labels_may_have_gaps_and_come_in_any_form(strength, form):
    model = nn.ParameterList([torch.ones(2, 3)])
    value = attach(model, GroupLaplacePrior(strength=strength, groups=form([5, 2, 5]))).penalty()
    assert value.item() == pytest.approx(2**0.5 + 10 * 2)


def test_the_reports_leave_out_what_has_no_label():
    model = nn.ParameterList([torch.tensor([0.0, 1.0, 0.0, 0.0])])
    priors = attach(model, GroupLaplacePrior(strength=1.0, groups=[0, 1, -1, -1]))
    assert priors.sparsity() == 0.5
    assert "GroupLaplace(groups)" in priors.summary()


def test_the_prior_is_a_value():
    labels = dict(LABELS)
    kept = GroupLaplacePrior(strength=0.5, groups=labels)
    labels.clear()
    assert pickle.loads(pickle.dumps(kept)) == kept == GroupLaplacePrior(strength=0.5, groups=LABELS)
    assert kept != GroupLaplacePrior(strength=0.5, groups=LABELS | {"0": LABELS["0"].flip(0)})
    assert repr(kept) == "GroupLaplacePrior(strength=0.5, groups=<3 names>)"
    model = coefficients()
    torch.testing.assert_close(copy.deepcopy(attach(model, prior())).penalty(), by_hand(joined(model)))


@pytest.mark.parametrize("way", ["file", "dcp"])
def test_a_resumed_run_goes_on_exactly(way, tmp_path):
    def build(groups=LABELS):
        model = coefficients()
        priors = attach(model, GroupLaplacePrior(strength=STRENGTHS, groups=groups))
        priors.bind(optimizer := optim.SGD(model.parameters(), lr=0.05))
        return model, optimizer, priors

    (x, y), (model, optimizer, priors), (other, other_optimizer, resumed) = regression(), build(), build()
    fit(model, optimizer, x, y, 20, anneal=False)
    other.load_state_dict(model.state_dict())
    if way == "dcp":
        through_dcp([priors], [resumed], tmp_path)
    else:
        resumed.load_state_dict(through_a_file(priors.state_dict()))
    for pair in [(model, optimizer), (other, other_optimizer)]:
        fit(*pair, x, y, 100, anneal=False)
    assert torch.equal(flat(model), flat(other))
    with pytest.raises(ValueError, match="labelling of '0'"):
        build(LABELS | {"0": LABELS["0"].flip(0)})[2].load_state_dict(priors.state_dict())


def test_a_group_cannot_be_stepped_in_two_places():
    model = coefficients()
    with pytest.raises(ValueError, match="'0' and '1' share a group.*different optimizers"):
        attach(model, prior()).bind(optim.SGD([model[0]]), optim.Adam(model[1:].parameters()))
    apart = GroupLaplacePrior(strength=1.0, groups={"0": 0, "1": 1, "2": 1})
    attach(model, apart).bind(optim.SGD([model[0]]), optim.Adam(model[1:].parameters()))
    model[0].data = model[0].data.float()
    attach(model, prior()).bind(optimizer := optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="only one is in float64"):
        optimizer.step()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": torch.zeros(3)}, "whole numbers.*long"),
        ({"groups": ["a", "b"]}, "whole numbers"),
        ({"groups": [0, -2, 1]}, "-1 for no group, got -2"),
        ({"groups": [[0, 1, 1], [1, 1, 1]]}, "vary along the dimensions"),
        ({"groups": [-1, -1, -1]}, "holds no group"),
        ({"groups": {}}, "holds no group"),
        ({"groups": [0, 1, 1], "dim": 1}, "dim or groups"),
        ({"groups": [0, 1, 1], "strength": torch.ones(3)}, "each of the 2 labels"),
        ({"groups": [0, 1, 1], "strength": {"weight": 1.0}}, "each of the 2 labels"),
        ({"groups": [0, 1], "strength": torch.ones(2)}, r"labels in groups= have shape \(2,\).*'weight'"),
        ({"groups": {"weight": [0, 1, 1]}}, "no labels for 'bias'.*on="),
    ],
)
def test_bad_labels_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attach(nn.Linear(3, 2), GroupLaplacePrior(**{"strength": 1.0} | arguments))


def test_groups_of_one_are_the_lasso():
    (x, y), ends = regression(), []
    for each in (LaplacePrior(strength=0.3), GroupLaplacePrior(strength=0.3, groups=torch.arange(x.shape[1]))):
        model = nn.ParameterList([torch.zeros(x.shape[1], dtype=torch.float64)])
        attach(model, each).bind(optimizer := optim.SGD(model.parameters(), lr=0.2))
        fit(model, optimizer, x, y, 500, anneal=False)
        ends.append(flat(model))
    torch.testing.assert_close(*ends)
    assert torch.equal(ends[0] == 0, ends[1] == 0)
