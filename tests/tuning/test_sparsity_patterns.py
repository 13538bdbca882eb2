"""N:M targets."""

import copy

import pytest
import torch
from torch import nn

from tests.test_state import through_a_file
from torchprior import WEIGHTS, GroupLaplacePrior, LaplacePrior, SparsityTuner, attach


def train(model, loss, target, steps=60, lr=0.01, prior=None, **selectors):
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    priors = attach(model, prior or LaplacePrior(strength=1e-4), on=WEIGHTS, **selectors)
    priors.bind(optimizer)
    tuner = SparsityTuner(priors, target, steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        tuner.step()
    return priors, tuner


def kept_per_block(weight, dim, size):
    return weight.movedim(dim, -1).reshape(-1, size).count_nonzero(1).unique().tolist()


@pytest.mark.parametrize(("target", "kept", "size"), [("2:4", 2, 4), ("1:4", 1, 4), (" 3 : 8", 3, 8), ("1:2", 1, 2)])
def test_every_block_along_the_inputs_conforms(target, kept, size):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 16, 3), nn.ConvTranspose2d(16, 6, 2), nn.Flatten(), nn.Linear(24, 8), nn.Tanh(), conv1d(3, 8)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    priors, _ = train(model, lambda: (model(x := torch.randn(16, 8, 3, 3)) - x[:, 0, 0]).square().mean(), target)
    for index, dim in [(0, 1), (1, 0), (3, 1), (5, 0)]:
        assert kept_per_block(model[index].weight, dim, size) == [kept]
    assert priors.sparsity() == 1 - kept / size


def test_it_keeps_the_inputs_that_matter_and_not_the_largest_weights():
    torch.manual_seed(0)
    model, units = nn.Linear(8, 1, bias=False), torch.tensor([10, 10, 0.1, 0.1, 0.1, 10, 0.1, 10])
    model.weight.data = torch.tensor([[0.1, 0.1, 1, 1, 1, 0.1, 1, 0.1]])
    teacher = copy.deepcopy(model).requires_grad_(False)

    def loss():
        x = torch.randn(64, 8) * units
        return (model(x) - teacher(x) - torch.randn(64, 1)).square().mean()

    train(model, loss, "2:4", steps=200, lr=1e-4)
    assert model.weight[0].nonzero().flatten().tolist() == [0, 1, 5, 7]


def test_a_state_from_a_plain_half_goes_on_to_the_pattern():
    torch.manual_seed(0)
    model = nn.Linear(16, 8)
    priors, tuner = train(model, lambda: model(torch.randn(8, 16)).square().mean(), 0.5, steps=10)
    assert kept_per_block(model.weight, 1, 4) != [2]
    with pytest.raises(ValueError, match="a target of 2:4"):
        SparsityTuner(priors, "2:4", steps=10).load_state_dict(through_a_file(tuner.state_dict()))
    (longer := SparsityTuner(priors, "2:4", steps=20)).load_state_dict(tuner.state_dict())
    longer.finish()
    assert kept_per_block(model.weight, 1, 4) == [2]


@pytest.mark.parametrize("target", ["4:4", "0:4", "4:2", "2/4", "0.5", ""])
def test_a_malformed_pattern_is_refused(target):
    with pytest.raises(ValueError, match="'N:M'"):
        SparsityTuner(attach(nn.Linear(4, 4), LaplacePrior(strength=1), on=WEIGHTS), target, steps=10)


@pytest.mark.parametrize(
    ("prior", "on", "message"),
    [
        (LaplacePrior(strength=1), None, r"exclude=\['0.weight', '0.bias', '1.bias'\]"),
        (GroupLaplacePrior(strength=1), "1.weight", "needs a LaplacePrior"),
        (LaplacePrior(strength=torch.tensor([0, 0, 0, 1.0])), "1.weight", "strength of 0"),
    ],
)
def test_layers_that_cannot_follow_it_are_refused(prior, on, message):
    with pytest.raises(ValueError, match=message):
        SparsityTuner(attach(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4)), prior, on=on), "2:4", steps=10)
