"""A classifier of few rows, whose training loss the tuner keeps within bounds from before training."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.curvature.models import in_batches
from tests.problems import flat
from tests.test_state import through_a_file, through_dcp
from tests.tuning.evidence_runs import ADAM, fit
from tests.tuning.test_evidence import best_fixed, seeded, tuned
from torchprior import EvidenceTuner, GaussianPrior, attach
from torchprior.curvature import familiarity
from torchprior.tuning import survey


def classifier(inputs, norm=nn.LayerNorm):
    hidden = [layer for width in (inputs, 32, 32) for layer in (nn.Linear(width, 32), norm(32), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(32, 2))


def noisy(inputs, noise):
    x = torch.randn(2200, inputs)
    y = (x[:, :10].sum(1) / 10**0.5 + noise * torch.randn(2200) > 0).long()
    return x[:200], y[:200], x[200:], y[200:]


def held_out(build, x, y, test_x, test_y, epochs=80, rate=0.02):
    tuned(model := build(), F.cross_entropy, x, y, epochs, 40, optimizer=partial(ADAM, lr=rate))
    return F.cross_entropy(model.eval()(test_x), test_y).item()


def test_memorising_that_the_curvature_does_not_show_is_stopped(monkeypatch):
    data, build = noisy(100, 0.5), seeded(classifier, 100)
    bounded = held_out(build, *data)
    assert bounded < 1.3 * best_fixed(build, F.cross_entropy, *data, 80, 40, (30, 100))
    monkeypatch.setattr(survey, "FEW_LABELS", 0)
    assert bounded < 0.7 * held_out(build, *data)


def test_a_rule_that_no_linear_fit_finds_is_not_taken_for_memorising(monkeypatch):
    x = torch.randn(2400, 12).sign()
    y = (x[:, :3].prod(1) > 0).long()
    run = partial(held_out, seeded(classifier, 12), x[:400], y[:400], x[400:], y[400:], 40, 0.01)
    assert run() < 0.03
    monkeypatch.setattr(familiarity, "BY_CHANCE", -1)
    assert run() > 0.1


def test_a_network_is_not_killed_where_a_linear_fit_would_do(monkeypatch):
    data, build = noisy(20, 0.5), seeded(classifier, 20, nn.BatchNorm1d)
    bounded = held_out(build, *data, 200, 0.003)
    assert bounded < 1.2 * best_fixed(build, F.cross_entropy, *data, 200, 40, (10, 30))
    monkeypatch.setattr(survey, "FEW_LABELS", 0)
    assert bounded < 0.9 * held_out(build, *data, 200, 0.003)


class Run:
    def __init__(self, loader, seed):
        torch.manual_seed(seed)
        self.model, self.loader = classifier(100), loader
        self.priors = attach(self.model, GaussianPrior(1), dataset_size=200)
        self.tuner = EvidenceTuner(self.priors, F.cross_entropy, loader, epochs=20)

    def go_on(self, epochs):
        fit(self.model, self.priors, self.tuner, F.cross_entropy, self.loader, epochs, bind=False)
        return flat(self.model).tolist(), self.tuner.history


@pytest.mark.parametrize("epochs", [2, 7])
def test_a_resumed_run_keeps_the_bounds_of_its_own_start(epochs, tmp_path):
    loader = in_batches(*noisy(100, 0.5)[:2], 40)
    first, second, third = (Run(loader, seed) for seed in range(3))
    first.go_on(epochs)
    for name in ("model", "priors", "tuner"):
        getattr(second, name).load_state_dict(through_a_file(getattr(first, name).state_dict()))
    through_dcp([first.model, first.priors, first.tuner], [third.model, third.priors, third.tuner], tmp_path)
    assert first.go_on(10) == second.go_on(10) == third.go_on(10)


def test_the_state_has_only_keys_that_a_distributed_checkpoint_of_format_2_has():
    state = Run(in_batches(*noisy(100, 0.5)[:2], 40), 0).tuner.state_dict()
    assert set(state) == {"kind", "format", "epoch", "names", "history"}
