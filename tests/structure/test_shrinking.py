"""What ``shrink`` removes and keeps, and ``load_shrunk``."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.structure.checks import assert_same_outputs, parameters, randomised
from tests.test_state import through_a_file
from torchprior import Channels, GroupLaplacePrior, attach, load_shrunk, shrink
from torchprior.structure import shrinking

X = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def mlp(seed=0):
    torch.manual_seed(seed)
    return randomised(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3)))


def widths(model):
    return [len(each.weight) for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d)][:-1]


def shrunk(model, *shape):
    small = shrink(model, torch.randn(1, *shape))
    assert_same_outputs(model, small, 3 * torch.randn(4, *shape))
    return small


def test_a_unit_goes_once_its_last_reader_has_gone():
    model = mlp()
    model[4].weight.data[:, :2] = 0
    model[2].weight.data[2:, 5] = 0  # Only the two units that go read this one.
    assert widths(shrunk(model, 5)) == [7, 4]


def test_constant_units_fold_into_the_biases_after_them():
    model = mlp()
    model[0].weight.data[:3] = 0
    model[2].weight.data[0, 3:] = 0  # This one reads only constants.
    assert widths(shrunk(model, 5)) == [5, 5]


@pytest.mark.parametrize(
    ("reader", "left"),
    [
        (lambda: [nn.Conv2d(8, 4, 3)], 5),
        (lambda: [nn.Conv2d(8, 4, 1, bias=False), nn.BatchNorm2d(4)], 5),
        (lambda: [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)], 5),
        # These fold only the channel that ReLU makes 0: padding varies a constant's share, or there is no bias.
        (lambda: [nn.Conv2d(8, 4, 3, padding=1)], 7),
        (lambda: [nn.AvgPool2d(3, 1, 1), nn.Conv2d(8, 4, 1)], 7),
        (lambda: [nn.Conv2d(8, 4, 1, bias=False)], 7),
    ],
)
def test_a_zero_gain_folds_only_where_that_is_exact(reader, left):
    torch.manual_seed(0)
    model = randomised(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), *reader()))
    model[1].weight.data[:3], model[1].bias.data[:3] = 0, torch.tensor([0.7, 0.3, -0.5])
    small = shrink(model, X)
    assert small[0].out_channels == small[1].num_features == left
    assert_same_outputs(model, small, torch.randn(3, 3, 9, 9))


def test_a_unit_that_is_silent_on_the_example_alone_stays():
    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 2))
    model[0].bias.data[:] = -1
    assert widths(shrink(model, torch.zeros(1, 5))) == [8]


@pytest.mark.parametrize("seed", range(10))
def test_random_zeros_never_change_the_outputs(seed):
    model = mlp(seed)
    for layer in model[::2]:
        prune.random_unstructured(layer, "weight", 0.8)
    small = shrunk(model, 5)
    assert parameters(small) < parameters(model) and not prune.is_pruned(small) and prune.is_pruned(model)
    assert widths(shrunk(small, 5)) == widths(small)


def test_no_layer_is_left_empty():
    model = mlp()
    model[2].weight.data.zero_()
    assert widths(shrunk(model, 5)) == [1, 1]


def test_the_original_is_left_alone_and_shares_nothing():
    model = mlp().train()
    model[4].weight.data[:, 0] = 0
    model[0].requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    small = shrink(model, torch.randn(1, 5))
    for param in small.parameters():
        param.data += 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert small.training and [p.requires_grad for p in small.parameters()] == [False] * 2 + [True] * 4


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes_stay(dtype):
    model = mlp().to(dtype)
    model[0].weight.data[0] = model[4].weight.data[:, 0] = 0
    small = shrink(model, torch.randn(2, 5).to(dtype))
    assert widths(small) == [7, 5] and {p.dtype for p in small.parameters()} == {dtype}


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_wrappers_are_seen_through(wrap):
    model = mlp()
    model[4].weight.data[:, 0] = 0
    channels = Channels(wrap(model), torch.randn(1, 5))
    priors = attach(wrap(model), GroupLaplacePrior(strength=1, groups=channels), on=channels)
    assert list(priors.masks()) == ["2.weight", "4.weight"]
    small = shrink(wrap(model), torch.randn(1, 5))
    assert type(small) is nn.Sequential and widths(small) == [8, 5]


def test_weight_norm_shrinks_and_spectral_norm_is_left():
    for change, expected in ((parametrizations.weight_norm, [7, 6]), (parametrizations.spectral_norm, [8, 6])):
        model = mlp()
        model[2].weight.data[:, 0] = 0
        change(model[2])
        assert widths(shrunk(model.eval(), 5)) == expected


def test_a_copy_that_would_differ_is_never_returned(monkeypatch):
    model = mlp()
    model[0].weight.data[0] = 0
    monkeypatch.setattr(shrinking, "fold", lambda *_: None)
    with pytest.raises(RuntimeError, match="would not give the same outputs"):
        shrink(model, torch.randn(1, 5))


def test_a_plain_state_dict_reloads_it():
    model = mlp()
    model[2].weight.data[:, :3] = 0
    small = shrunk(model, 5)
    loaded = load_shrunk(mlp(1), through_a_file(small.state_dict()))
    assert repr(loaded) == repr(small) and torch.equal(loaded(x := torch.randn(3, 5)), small(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("0.bias"), "lacks '0.bias'"),
        (lambda state: state.update(extra=torch.ones(1)), "unexpected 'extra'"),
        (lambda state: state.update({"2.bias": torch.ones(9)}), "cannot have shrunk"),
        (lambda state: None, "tensors for '0' do not fit each other"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    model, state = mlp(), mlp(1).state_dict()
    state["0.weight"] = state["0.weight"][:4]
    change(state)
    with pytest.raises(ValueError, match=message):
        load_shrunk(model, state)
    torch.testing.assert_close(model.state_dict(), mlp().state_dict())
