"""Targets under ``groups=``: a share of the groups, the FLOPs or the parameters."""

import copy
import itertools
import math

import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.problems import flat
from tests.test_state import through_a_file, through_dcp
from torchprior import WEIGHTS, Channels, GroupLaplacePrior, LaplacePrior, SparsityTuner, attach, shrink
from torchprior.tuning import redundancy
from torchprior.tuning.budget import Budget
from torchprior.tuning.redundancy import Redundancy


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(24, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 24, 1))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(96, 40), nn.ReLU(), nn.Linear(40, 3))

    def forward(self, x):
        h = self.stem(x)
        return self.head(h + self.branch(h))


X = torch.randn(16, 3, 4, 4, generator=torch.Generator().manual_seed(0))
CHANNELS = Channels(Residual(), X[:1])
STEPS = 40


def build(target=0.75, counting="flops", seed=0, strength=1e-4, steps=STEPS, dtype=torch.float32, **selectors):
    torch.manual_seed(seed)
    model = Residual().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    priors = attach(model, GroupLaplacePrior(strength=strength, groups=CHANNELS), on=CHANNELS, **selectors)
    priors.bind(optimizer)
    return model, optimizer, priors, SparsityTuner(priors, target, steps=steps, counting=counting)


def train(parts, steps=range(STEPS)):
    model, optimizer, _, tuner = parts
    for step in steps:
        x = torch.randn(X.shape, generator=torch.Generator().manual_seed(step)).to(model.head[1].weight)
        optimizer.zero_grad()
        (model(x) - x.mean((2, 3))).square().mean().backward()
        optimizer.step()
        tuner.step()
    return model


def count(model, counting):
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(model).float().eval()(X[:1])
    return counter.get_total_flops() if counting == "flops" else sum(p.numel() for p in model.parameters())


def removed(model, counting="flops"):
    return 1 - count(shrink(copy.deepcopy(model).float(), X[:1]), counting) / count(model, counting)


@pytest.mark.parametrize("counting", ["flops", "parameters"])
@pytest.mark.parametrize("target", [0.2, 0.5, 0.75, 0.97])
def test_the_shrunk_model_has_lost_the_share_that_was_asked(target, counting):
    model = train(parts := build(target, counting))
    assert removed(model, counting) == pytest.approx(target, abs=0.01)
    assert removed(model, counting) == pytest.approx(parts[3].history[-1]["sparsity"])
    assert all(model.get_parameter(name).any() for name in CHANNELS)


@pytest.mark.parametrize("case", [{"strength": 1e3}, {"dtype": torch.bfloat16}, {"steps": 1}], ids=str)
def test_so_it_has_under_a_huge_strength_in_half_precision_and_in_one_step(case):
    assert removed(train(build(**case), range(case.get("steps", STEPS)))) == pytest.approx(0.75, abs=0.01)


def test_counting_zeros_counts_groups():
    model = train(build(0.5, "zeros"))
    small = shrink(model, X[:1])
    assert small.stem[0].out_channels + small.branch[0].out_channels + small.head[1].out_features == 96 / 2


@pytest.mark.parametrize("stop", [0, 3, STEPS])
def test_finish_reaches_the_target_and_then_changes_nothing(stop):
    model = train(parts := build(), range(stop))
    parts[3].finish()
    before = flat(model)
    parts[3].finish()
    assert torch.equal(flat(model), before) and removed(model) == pytest.approx(0.75, abs=0.01)


def test_zeros_beyond_the_target_come_back():
    model, _, priors, _ = parts = build(0.9)
    train(parts)
    SparsityTuner(priors, 0.5, steps=10, counting="flops").finish()
    assert removed(model) == pytest.approx(0.5, abs=0.01)


def test_a_channel_stays_if_one_of_its_readers_is_left_out_or_frozen():
    excluded, frozen = build(0.4, exclude="head.1.weight"), build(0.4)
    frozen[0].head[1].requires_grad_(False)
    for parts in (excluded, frozen):
        model = train(parts)
        assert removed(model) == pytest.approx(0.4, abs=0.01) and model.branch[0].weight.any(0).any(-1).any(-1).all()


@pytest.mark.parametrize("stop", [5, 30])
@pytest.mark.parametrize("way", ["file", "dcp"])
def test_a_resumed_run_goes_on_exactly(stop, way, tmp_path):
    train(first := build(), range(stop))
    second = build(seed=1, strength=1.0 if way == "file" else 1e-4)
    for old, new in zip(first[: 4 if way == "file" else 2], second, strict=False):
        new.load_state_dict(through_a_file(old.state_dict()))
    if way == "dcp":
        through_dcp(first[2:], second[2:], tmp_path)
    assert torch.equal(*(flat(train(parts, range(stop, STEPS))) for parts in (first, second)))
    assert first[3].history == second[3].history


def test_a_finished_state_goes_on_to_another_counting():
    model = train(parts := build(0.3))
    tuner = SparsityTuner(parts[2], 0.3, steps=2 * STEPS, counting="parameters")
    tuner.load_state_dict(parts[3].state_dict())
    train((*parts[:3], tuner), range(2))
    assert removed(model, "parameters") == pytest.approx(0.3, abs=0.01)


def test_units_that_repeat_others_go_at_no_loss_without_any_training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 16))
    for param in model[0].parameters():
        param.data[6:] = param.data[:6]
    x, channels = torch.randn(4000, 8), Channels(model, torch.randn(1, 8))
    before, optimizer = model(x).detach(), torch.optim.SGD(model.parameters(), lr=0)
    priors = attach(model, GroupLaplacePrior(strength=1e-4, groups=channels), on=channels)
    priors.bind(optimizer)
    tuner = SparsityTuner(priors, 0.5, steps=1000)
    for rows in torch.randint(len(x), (400, 32)):
        optimizer.zero_grad()
        (model(x[rows]) * torch.randn(32, 16)).sum().backward()
        optimizer.step()
        tuner.step()
    assert model[2].weight.any(0).view(2, 6).sum(0).tolist() == [1] * 6
    assert (model(x) - before).square().mean() < 0.01 * before.var()  # Dropping them loses about half.


def test_it_finds_the_true_groups_among_more_inputs_than_rows():
    torch.manual_seed(0)
    x, labels = torch.randn(100, 120), torch.arange(40).repeat_interleave(torch.tensor([1, 2, 3, 6]).repeat(10))
    y = x @ (torch.isin(labels, torch.tensor([4, 9, 22, 31])) * 1.0) + 0.3 * torch.randn(100)
    model = nn.Linear(120, 1)
    priors = attach(model, GroupLaplacePrior(strength=0.01, groups=labels), on="weight")
    priors.bind(optimizer := torch.optim.Adam(model.parameters(), lr=0.02))
    tuner = SparsityTuner(priors, 0.9, steps=1000)
    for rows in torch.randint(100, (400, 32)):
        optimizer.zero_grad()
        (model(x[rows])[:, 0] - y[rows]).square().mean().backward()
        optimizer.step()
        tuner.step()
    assert labels[model.weight[0] != 0].unique().tolist() == [4, 9, 22, 31]


def test_groups_of_a_gain_and_a_bias_are_counted_over_all_calls():
    model, prior = nn.Sequential(nn.LayerNorm(6), nn.LayerNorm(6)), GroupLaplacePrior(strength=1, groups=range(6))
    model[0].weight.data, model[1].weight.data = torch.arange(1.0, 7), torch.arange(11.0, 17)
    SparsityTuner(attach(model, prior, on=model[0]).add(prior, on=model[1]), 0.5, steps=9).finish()
    assert [norm.weight.nonzero().flatten().tolist() for norm in model] == [[5], [1, 2, 3, 4, 5]]


def test_a_model_too_coarse_for_the_target_is_not_passed_off_as_on_it():
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))
    channels = Channels(model, torch.randn(1, 4))
    priors = attach(model, GroupLaplacePrior(strength=1, groups=channels), on=channels)
    with pytest.warns(UserWarning, match="removed 33.3% of the flops"):
        SparsityTuner(priors, 0.4, steps=9, counting="flops").finish()


def test_what_cannot_be_counted_is_refused():
    model, labelled = Residual(), GroupLaplacePrior(strength=1, groups=dict(CHANNELS))
    for priors in (attach(model, LaplacePrior(strength=1), on=WEIGHTS), attach(model, labelled, on=CHANNELS)):
        with pytest.raises(ValueError, match="groups=channels"):
            SparsityTuner(priors, 0.5, steps=9, counting="flops")
    with pytest.raises(ValueError, match="together with the weights of 'stem.0.weight'"):
        SparsityTuner(priors.add(LaplacePrior(strength=1), on="stem.0.weight"), 0.5, steps=9)
    with pytest.raises(ValueError, match="out of reach: at most"):
        build(0.99, exclude="branch.2.weight")
    with pytest.raises(ValueError, match="'flops' or 'parameters', got 'macs'"):
        build(counting="macs")
    with pytest.raises(ValueError, match="pattern of zeros"):
        build("2:4")


def test_compensation_is_a_ridge_regression_on_the_other_inputs(monkeypatch):
    monkeypatch.setattr("torchprior.tuning.sensitivity.UNSEEN", 0)
    torch.manual_seed(0)
    w, grads = torch.randn(4, 5, 3).double(), (torch.randn(6, 4, 5, 3) + torch.randn(6, 4, 1, 3)).double()
    found, cut = Redundancy(w, 1, block=8), torch.tensor([False, True, False, False, True])
    for grad in grads:
        found.observe(grad)
    samples = grads.movedim(2, -1).reshape(-1, 5)
    scale = samples.norm(dim=0)
    ridge = Ridge(alpha=redundancy.DAMPING + 5 / len(samples), fit_intercept=False)
    stand_ins = torch.tensor(ridge.fit((samples / scale)[:, ~cut], samples[:, cut]).coef_) / scale[~cut]
    change = found.compensation(w, cut.view(1, 5, 1), ~cut.view(1, 5, 1))
    torch.testing.assert_close(change[:, ~cut], torch.einsum("ock,cd->odk", w[:, cut], stand_ins))


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_within_tolerance_wherever_some_choice_is(seed):
    """Two families whose sizes multiply, as in a chain of layers, and one of a few large groups, as heads are."""
    generator, families = torch.Generator().manual_seed(seed), torch.tensor([0] * 12 + [1] * 30 + [2] * 4)

    def cost(a, b, heads):
        return 4 * a + a * b + 2 * b + 40 * heads

    budget = Budget(lambda kept: cost(*(kept[families == family].sum() for family in range(3))), families, 0.01)
    scores, target = torch.randn(46, generator=generator).double().mul(2).exp(), 0.05 + 0.04 * seed
    gone = budget.choose(scores, torch.zeros(46, dtype=torch.bool), target)
    shares = [
        1 - cost(*sizes) / cost(12, 30, 4) for sizes in itertools.product(range(1, 13), range(1, 31), range(1, 5))
    ]
    assert min(abs(share - target) for share in shares) < 0.01
    assert math.isclose(budget.share(gone), target, abs_tol=0.01) and families[~gone].unique().tolist() == [0, 1, 2]


def test_another_default_device_changes_nothing():
    model = Residual()
    with torch.device("meta"):
        priors = attach(model, GroupLaplacePrior(0.1, groups=Channels(model, X)), on=CHANNELS, dataset_size=9)
        priors.bind(optimizer := torch.optim.SGD(model.parameters()))
        tuner = SparsityTuner(priors, 0.75, steps=1, counting="flops")
        model(X).sum().backward()
        optimizer.step()
        assert "Optimality" not in priors.summary() and priors.log_prob().isfinite()
        tuner.step()
        priors.load_state_dict(priors.state_dict())
    assert removed(model) == pytest.approx(0.75, abs=0.01)
