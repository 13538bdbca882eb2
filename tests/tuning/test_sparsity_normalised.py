"""``SparsityTuner`` on weights before a batch normalisation."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from torchprior import WEIGHTS, LaplacePrior, SparsityTuner, attach
from torchprior.tuning import normalised, steering


def network(norm=nn.BatchNorm1d):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 16), norm(16), nn.ReLU(), nn.Linear(16, 10))


def parts(model, steps, rate=0.01):
    optimizer, priors = (
        torch.optim.Adam(model.parameters(), rate),
        attach(model, LaplacePrior(strength=1.0), on=WEIGHTS),
    )
    priors.bind(optimizer)
    return model, optimizer, priors, SparsityTuner(priors, 0.8, steps=steps)


def train(model, optimizer, priors, tuner, steps):
    for step in steps:
        x = torch.randn(32, 12, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        F.cross_entropy(model(x), x[:, :10].argmax(1)).backward()
        optimizer.step()
        tuner.step()
    return tuner


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("norm", "expected"),
    [(nn.BatchNorm1d, True), (lambda n: nn.BatchNorm1d(n).eval(), False), (nn.LayerNorm, False), (nn.Identity, False)],
)
def test_one_gradient_shows_which_rows_could_be_rescaled(norm, expected, dtype):
    model, x = network(norm).to(dtype), torch.randn(32, 12, dtype=dtype)
    F.cross_entropy(model(x), torch.arange(32) % 10).backward()
    assert [normalised.is_normalised(model[i].weight, model[i].weight.grad) for i in (0, 3)] == [expected, False]


def test_a_gain_that_starts_at_zero_does_not_hide_them():
    model = network()
    nn.init.zeros_(model[1].weight), nn.init.ones_(model[1].bias)
    assert train(*parts(model, 100), range(3)).state_dict()["share"][-1] == ("0.weight",)


def test_a_row_that_was_empty_for_a_step_is_no_dearer_for_it():
    def kept_in_first_row(is_emptied):
        model, *others = parts(network(), 1000, rate=0.0)
        model[1].bias.data.fill_(0.5)
        before = model[0].weight[0].clone()
        train(model, *others, range(3))
        model[0].weight.data[0] *= not is_emptied
        train(model, *others, [3])
        model[0].weight.data[0] = before
        others[-1].finish()
        return int(model[0].weight[0].count_nonzero())

    assert kept_in_first_row(True) <= kept_in_first_row(False) < 8


def test_the_priors_pull_harder_on_a_normalised_network(monkeypatch):
    def first_multiplier(norm):
        return train(*parts(network(norm), 100), range(1)).history[0]["multiplier"]

    found = [first_multiplier(norm) for norm in (nn.BatchNorm1d, nn.Identity)]
    most = steering.NORMALISED_SHARE / steering.SHARE
    monkeypatch.setattr(steering, "NORMALISED_SHARE", 0)
    assert 2 < found[0] / first_multiplier(nn.BatchNorm1d) < most and found[1] == first_multiplier(nn.Identity)


def test_a_resumed_run_goes_on_bit_for_bit():
    whole, resumed = parts(network(), 100), parts(network(), 100)
    train(*whole, range(40))
    for part, other in zip(whole, resumed, strict=True):
        other.load_state_dict(copy.deepcopy(part.state_dict()))
    train(*whole, range(40, 100)), train(*resumed, range(40, 100))
    torch.testing.assert_close(resumed[0].state_dict(), whole[0].state_dict(), rtol=0, atol=0)
