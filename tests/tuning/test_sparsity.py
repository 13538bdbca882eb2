from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from tests.problems import batches, flat, mlp, train
from tests.test_state import through_a_file
from torchprior import WEIGHTS, ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior, SparsityTuner, attach

ADAM, SGD = partial(torch.optim.Adam, lr=0.01), partial(torch.optim.SGD, lr=0.02, momentum=0.9)


def task(seed=0):
    """Return an MLP and batches in which 5 of 50 inputs matter."""
    torch.manual_seed(seed)
    x = torch.randn(1024, 50)
    y = x[:, 3] - x[:, 11] + (2 * x[:, 20]).tanh() + x[:, 34].abs() + 0.7 * x[:, 49] + 0.1 * torch.randn(1024)
    model = nn.Sequential(nn.Linear(50, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1))
    return model, list(zip(x.split(64), y[:, None].split(64), strict=True))


def tune(model, priors, target, data, make=ADAM):
    optimizer = make(model.parameters())
    priors.bind(optimizer)
    tuner = SparsityTuner(priors, target, steps=len(data))
    go_on(model, optimizer, tuner, data)
    return optimizer, tuner


def go_on(model, optimizer, tuner, data):
    for batch in data:
        train(model, optimizer, [batch])
        tuner.step()


@pytest.mark.parametrize("make", [ADAM, SGD], ids=["Adam", "SGD"])
@pytest.mark.parametrize("strength", [1e-5, 1e-3, 1e-1])
@pytest.mark.parametrize("target", [0.5, 0.9, 0.98])
def test_it_ends_at_the_target_and_stays_there(make, strength, target):
    model, data = task()
    priors = attach(model, LaplacePrior(strength=strength), on=WEIGHTS)
    optimizer, tuner = tune(model, priors, target, data * 40, make)
    masks = priors.masks()
    assert priors.sparsity() == pytest.approx(target, abs=0.001) and all(mask.any() for mask in masks.values())
    assert mse_loss(model(data[0][0]), data[0][1]) < 0.15 * data[0][1].var()
    assert priors.multiplier == 1 and tuner.history[-1]["sparsity"] == pytest.approx(target, abs=0.001)
    train(model, optimizer, [(x, -5 * y.flip(0)) for x, y in data[:3]] + data)
    assert all(torch.equal(mask, masks[name]) for name, mask in priors.masks().items())
    assert priors.penalty() == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("strength", [1e-4, 1.0])
def test_a_group_prior_keeps_the_informative_inputs(seed, strength):
    model, data = task(seed)
    priors = attach(model, GroupLaplacePrior(strength=strength, dim=1), on="0.weight")
    tune(model, priors, 0.9, data * 40)
    assert model[0].weight.any(0).nonzero().flatten().tolist() == [3, 11, 20, 34, 49]


@pytest.mark.parametrize("steps", [1, 2, 30])
def test_a_short_run_with_a_loc_and_unpenalised_weights(steps):
    model = mlp()
    start = model[0].weight.detach().clone()
    prior = LaplacePrior(strength=torch.tensor([0.0, 1, 1, 1, 1, 1]), loc=model.state_dict())
    tune(model, attach(model, prior, on="0.weight"), 0.6, batches(steps))
    assert (model[0].weight == start).sum() == 18 and (model[0].weight != start)[:, 0].all()


def test_a_layer_of_small_weights_is_not_cut_to_nothing():
    model, data = task()
    model[2].weight.data *= 1e-4
    priors = attach(model, LaplacePrior(strength=1), on=WEIGHTS)
    tune(model, priors, 0.95, data, partial(torch.optim.SGD, lr=1e-6))
    assert model[2].weight.any() and priors.sparsity() == pytest.approx(0.95, abs=0.001)


def test_smooth_priors_keep_their_strength():
    model = nn.ParameterList([torch.ones(100), torch.ones(1)])
    priors = attach(model, ElasticNetPrior(LaplacePrior(strength=1), GaussianPrior(strength=0.1)), on="0")
    priors.add(GaussianPrior(strength=0.1), on="1").multiplier = 2
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    priors.bind(optimizer)
    tuner = SparsityTuner(priors, 0.5, steps=50)
    for _ in range(50):
        model[0].grad, model[1].grad = torch.randn(100), torch.zeros(1)
        optimizer.step()
        tuner.step()
    assert model[1].item() == pytest.approx(0.98**50) and priors.multiplier == 2


@pytest.mark.parametrize("stop", [10, 60, 90])
def test_resuming_is_bit_for_bit(stop):
    def build(seed, strength):
        model = mlp(seed=seed)
        optimizer, priors = (ADAM(model.parameters()), attach(model, LaplacePrior(strength=strength), on=WEIGHTS))
        priors.bind(optimizer)
        return model, optimizer, priors, SparsityTuner(priors, 0.8, steps=100)

    data, first, second = batches(100), build(0, 0.01), build(1, 3)
    go_on(*first[:2], first[3], data[:stop])
    for part, state in zip(second, through_a_file([part.state_dict() for part in first]), strict=True):
        part.load_state_dict(state)
    for model, optimizer, _, tuner in (first, second):
        go_on(model, optimizer, tuner, data[stop:])
    assert torch.equal(flat(first[0]), flat(second[0])) and first[3].history == second[3].history
    with pytest.raises(ValueError, match="Nothing was loaded"):
        SparsityTuner(attach(mlp(), LaplacePrior(strength=1)), 0.5, steps=9).load_state_dict(first[3].state_dict())


@pytest.mark.parametrize(
    ("prior", "target", "steps", "message"),
    [
        (LaplacePrior(strength=1), 90, 10, "such as 0.9"),
        (LaplacePrior(strength=1), 1, 10, "between 0 and 1"),
        (LaplacePrior(strength=1), 0.9, 0, "steps must be"),
        (LaplacePrior(strength=1), 0.99, 10, "out of reach"),
        (LaplacePrior(strength=0), 0.5, 10, "strength is 0"),
        (GaussianPrior(strength=1), 0.5, 10, "needs a sparse prior"),
    ],
)
def test_early_errors(prior, target, steps, message):
    priors = attach(mlp(), prior, on=WEIGHTS)
    with pytest.raises(ValueError, match=message):
        SparsityTuner(priors, target, steps=steps)
    assert priors.multiplier == 1


def test_it_needs_bind_and_never_cuts_a_nan():
    model = mlp()
    priors = attach(model, LaplacePrior(strength=1))
    tuner = SparsityTuner(priors, 0.5, steps=1)
    with pytest.raises(RuntimeError, match="bind"):
        tuner.step()
    priors.bind(ADAM(model.parameters()))
    model[0].weight.data[0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="diverged"):
        tuner.step()
