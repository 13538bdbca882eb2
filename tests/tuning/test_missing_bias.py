"""A first layer without a bias keeps no useless inputs in place of one, and loses no useful one for it."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.tuning.selection_runs import ADAM, Run
from torchprior.tuning import doubts

pytestmark = pytest.mark.filterwarnings("ignore:SelectionTuner")
WIDTH = 16


def run(layers, target, seed, rows=800, epochs=40, is_constant=False):
    torch.manual_seed(seed)
    x = torch.randn(rows, WIDTH)
    if is_constant:
        x[:, -1] = 1
    model = nn.Sequential(nn.Linear(WIDTH, 24, bias=False), *layers())
    y = target(x)[:, None] + 0.2 * torch.randn(rows, 1)
    return Run(model, x, y, epochs, batch=60, optimizer=partial(ADAM, lr=0.01)).train()


def curved(x):
    return 0.3 * (x[:, 0].square() + x[:, 1]) + 2


def layer_norm():
    return nn.LayerNorm(24), nn.ReLU(), nn.Linear(24, 1)


LAYERS = {
    "LayerNorm": layer_norm,
    "RMSNorm": lambda: (nn.RMSNorm(24), nn.SiLU(), nn.Linear(24, 1)),
    "no bias at all": lambda: (nn.ReLU(), nn.Linear(24, 1, bias=False)),  # Its kinks all lie at zero.
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("seed", range(2))
def test_inputs_that_stand_in_for_a_bias_are_dropped_and_the_cause_is_named(name, seed):
    done = run(LAYERS[name], curved, seed)
    assert done.kept == [0, 1] and doubts.LACKS_BIAS in done.tuner.history[-1]["doubts"]


def test_a_constant_input_may_stand_in_for_the_bias():
    done = run(layer_norm, curved, 0, is_constant=True)
    assert done.kept == [0, 1, WIDTH - 1] and doubts.LACKS_BIAS not in done.tuner.history[-1]["doubts"]


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_weak_effects_are_not_taken_for_a_bias(norm):
    def target(x):
        return curved(x) + 0.15 * x[:, 2] + 0.3 * x[:, 3].abs() + 0.2 * x[:, 4] * x[:, 1]

    done = run(lambda: (norm(24), nn.ReLU(), nn.Linear(24, 1)), target, 0, rows=1500, epochs=25)
    assert done.kept == [0, 1, 2, 3, 4]
    assert (doubts.LACKS_BIAS in done.tuner.history[-1]["doubts"]) == (norm is nn.LayerNorm)
