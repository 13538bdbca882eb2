"""Deep networks, which could learn the noise through useless inputs, and the decay that keeps them from it."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.tuning.evidence_runs import network
from tests.tuning.selection_runs import ADAM, INPUTS, Run, curved
from torchprior import SparsityTuner, attach
from torchprior.attachment import terms_of
from torchprior.curvature.objective import Objective
from torchprior.tuning import escapes
from torchprior.tuning.candidates import Candidates

pytestmark = pytest.mark.filterwarnings("ignore:SelectionTuner")


def labels(logits):
    return torch.bernoulli(logits.sigmoid()), F.binary_cross_entropy_with_logits


@pytest.mark.parametrize(
    ("inputs", "draw", "true"),
    [
        (15, lambda x: labels(0 * x[:, :1]), []),
        (15, lambda x: labels(3 * x[:, :1] * x[:, 1:2] + 2 * x[:, 2:3]), [0, 1, 2]),
        (5, lambda x: (x[:, :1] * x[:, 1:2] + torch.randn(len(x), 1), F.mse_loss), [0, 1]),
    ],
    ids=["noise", "classifier", "regression"],
)
def test_a_deep_network_keeps_the_true_inputs(inputs, draw, true):
    def kept(seed):
        torch.manual_seed(seed)
        y, loss_fn = draw(x := torch.randn(500, inputs))
        return (
            Run(network(inputs, 16, 64, 64, 1), x, y, 60, loss_fn, batch=64, optimizer=partial(ADAM, lr=0.01))
            .train()
            .kept
        )

    assert sum(kept(seed) == true for seed in range(5)) >= 4


@pytest.mark.parametrize(
    ("later", "powers"),
    [
        (lambda: [], {}),
        (lambda: [nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6)], {"2.weight": 1, "4.weight": 1}),
        (lambda: [nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6)], {"2.weight": 1}),
    ],
    ids=["linear", "ReLU", "normalised"],
)
def test_the_powers_are_those_of_the_layers(later, powers):
    model = nn.Sequential(nn.Linear(4, 6), *later())
    objective = Objective(model, F.mse_loss, [(torch.randn(50, 4), torch.randn(50, 6))], None, None)
    with objective.inspecting(0):
        found = escapes.find(objective, Candidates(terms_of(attach(model, INPUTS, on="0.weight")), 0.05))
    named = {name: found.powers[param] for name, param in model.named_parameters() if param in found.powers}
    assert named == pytest.approx(powers, rel=1e-4) and (found.room > 0) == bool(powers)


@pytest.mark.parametrize(("sign", "scale"), [(1, None), (-1, None), (1, 1024.0)])
def test_the_decay_is_an_l2_term_at_the_recorded_strength(sign, scale):
    sgd = partial(torch.optim.SGD, lr=0.03, fused=True, maximize=sign < 0)
    run = curved(40, optimizer=sgd)
    ((x, y),) = run.loader
    run.model.load_state_dict(curved(40).train(10).model.state_dict())
    run.tuner.step()
    last, plain = run.model[2].weight, copy.deepcopy(run.model)
    ((name, strength),) = run.tuner.history[-1]["decay"].items()
    (F.mse_loss(plain(x), y) + strength / 2 * plain[2].weight.square().sum()).backward()
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
    scaler.scale(sign * F.mse_loss(run.model(x), y)).backward()
    scaler.step(run.optimizer)
    assert name == "2.weight" and strength > 1e-4
    torch.testing.assert_close((plain[2].weight - last) / 0.03, plain[2].weight.grad, rtol=0, atol=5e-6)


@pytest.mark.parametrize("end", [lambda run: run.tuner.finish(), lambda run: SparsityTuner(run.priors, 0.5, steps=9)])
def test_the_decay_ends_with_the_search(end):
    run = curved(40).train(10)
    assert terms_of(run.priors).decays
    end(run)
    assert not terms_of(run.priors).decays


@pytest.mark.parametrize("epochs", [2, 10])
def test_many_rows_and_few_epochs_leave_no_input_for_its_first_weights(epochs):
    def kept(seed):
        torch.manual_seed(seed)
        x = torch.randn(6000, 15)
        y = x[:, :1] + x[:, 1:2].abs() - 0.8 + 0.7 * torch.randn(6000, 1)
        return Run(network(15, 48, 48, 1), x, y, epochs, batch=100, optimizer=partial(ADAM, lr=0.002)).train().kept

    assert sum(kept(seed) == [0, 1] for seed in range(4)) >= 3
