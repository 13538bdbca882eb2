"""What ``Channels`` finds free or pinned, on small models that each hold one difficulty."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.structure.checks import check_shrinks
from torchprior import Channels


class Between(nn.Module):
    """Applies ``function`` between a layer with 8 outputs and one that reads ``width`` inputs."""

    def __init__(self, function, width=8):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(5, 8), function, nn.Linear(width, 3)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(5, 8), nn.Linear(5, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.down(self.up(x) * functional.silu(self.gate(x)))


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.last = nn.Linear(5, 4), nn.Linear(5, 6), nn.Linear(15, 3)

    def forward(self, x):
        return self.last(torch.cat([self.a(x), x, self.b(x)], 1).tanh())


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.last = kind(5, 6, 2, batch_first=True, bidirectional=True), nn.Linear(12, 3)

    def forward(self, x):
        return self.last(self.rnn(x)[0])


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.middle(self.middle(self.first(x)).relu()))


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.extra = nn.Linear(5, 8), nn.Linear(8, 3), nn.Linear(8, 2)

    def forward(self, x):
        h = self.first(x).relu()
        return (self.last(h), self.extra(h)) if self.training else self.last(h)


def convolutions(*middle, width=8):
    return nn.Sequential(nn.Conv2d(3, 8, 3), *middle, nn.Conv2d(width, 2, 1))


IMAGE = (3, 6, 6)
FREE = {  # with the shape of one example, and the number of channels
    "activations": (lambda: Between(nn.Sequential(nn.PReLU(8), nn.GELU(), nn.Dropout(), nn.Hardswish())), (5,), 8),
    "batch norm": (lambda: Between(nn.BatchNorm1d(8)), (5,), 8),
    "a view that follows": (lambda: Between(lambda h: h[:, None].view(len(h), -1)), (5,), 8),
    "halves that multiply": (lambda: Between(lambda h: torch.mul(*h.chunk(2, -1)), 4), (5,), 4),
    "glu": (lambda: Between(nn.GLU(), 4), (5,), 4),
    "gated": (Gated, (7, 5), 8),
    "concatenation with the input": (Joining, (5,), 10),
    "a layer used twice": (Twice, (5,), 8),
    "a head for training only": (Auxiliary, (5,), 8),
    "LSTM": (lambda: Recurrent(nn.LSTM), (4, 5), 6),
    "GRU": (lambda: Recurrent(nn.GRU), (4, 5), 6),
    "flattening": (
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 2)),
        IMAGE,
        8,
    ),
    "depthwise": (lambda: convolutions(nn.Conv2d(8, 16, 3, groups=8), width=16), IMAGE, 8),
    "grouped": (lambda: convolutions(nn.Conv2d(8, 12, 3, groups=4), width=12), IMAGE, 4),
    "transposed": (lambda: convolutions(nn.ConvTranspose2d(8, 6, 2, 2), nn.Upsample(9), width=6), IMAGE, 14),
    "instance norm": (lambda: convolutions(nn.InstanceNorm2d(8, affine=True), nn.ReflectionPad2d(1)), IMAGE, 8),
    "bare instance norm": (lambda: convolutions(nn.InstanceNorm2d(8)), IMAGE, 8),
    "1-D": (lambda: nn.Sequential(nn.Conv1d(3, 8, 3), nn.AvgPool1d(2), nn.Conv1d(8, 2, 1)), (3, 6), 8),
    "3-D": (lambda: nn.Sequential(nn.Conv3d(1, 8, 2), nn.BatchNorm3d(8), nn.Conv3d(8, 2, 1)), (1, 3, 3, 3), 8),
    "torch's transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), (4, 8), 12),
}
PINNED = {  # with what the printout must blame
    "layer norm": (nn.LayerNorm(8), "layer_norm"),
    "group norm": (nn.GroupNorm(2, 8), "group_norm"),
    "softmax": (nn.Softmax(1), "softmax"),
    "a norm by hand": (lambda h: h / h.square().mean(1, keepdim=True).sqrt(), "mean"),
    "an unknown op": (lambda h: torch.fft.fft(h).abs(), "fft"),
    "a roll": (lambda h: h.roll(1, 1), "roll"),
    "a constant": (lambda h: h * torch.arange(8.0), "constant|arange"),
    "a fixed view": (lambda h: h.view(-1, 8), "fixed"),
    "a scale by the width": (lambda h: h / h.shape[1] ** 0.5, "fixed"),
    "a slice": (lambda h: torch.cat([h[:, 3:], h[:, :3]], 1), "slice"),
    "heads of our own": (lambda h: h.view(len(h), 2, 4).softmax(-1).flatten(1), "view"),
}


@pytest.mark.filterwarnings("error:input's size")
@pytest.mark.parametrize("name", FREE)
@pytest.mark.parametrize("batch", [1, 2])
def test_these_channels_can_go(name, batch):
    torch.manual_seed(0)
    build, shape, count = FREE[name]
    channels, small = check_shrinks(build(), torch.randn(batch, *shape), torch.randn(3, *shape))
    assert len(channels._families) == count
    small.train()(torch.randn(4, *shape))


@pytest.mark.parametrize("name", PINNED)
def test_these_are_pinned_and_the_printout_says_by_what(name):
    function, cause = PINNED[name]
    channels = Channels(Between(function), torch.randn(2, 5))
    [line] = [line for line in repr(channels).splitlines() if "8 channels of first" in line]
    assert not channels and any(word in line.partition("pinned by")[2] for word in cause.split("|"))


def test_a_fixed_size_pins_only_its_own_family():
    class LeNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d = nn.Conv2d(3, 6, 3), nn.Conv2d(6, 4, 3), nn.Linear(16, 9), nn.Linear(9, 2)

        def forward(self, x):
            return self.d(self.c(self.b(self.a(x).relu()).view(-1, 16)).relu())

    channels, _ = check_shrinks(LeNet(), torch.randn(1, *IMAGE), torch.randn(2, *IMAGE))
    assert list(channels) == ["b.weight", "d.weight"]


def test_a_layer_that_other_arguments_reach_pins_its_inputs():
    class Tasks(Auxiliary):
        def forward(self, x, other=False):
            return (self.extra if other else self.last)(self.first(x))

    assert "extra.weight, which the example does not reach" in repr(Channels(Tasks(), torch.randn(1, 5)))


def test_labels_mark_the_slices_that_read_a_channel():
    channels = Channels(Joining(), x=torch.randn(1, 5))
    assert channels["last.weight"].tolist() == [[0, 1, 2, 3, -1, -1, -1, -1, -1, 4, 5, 6, 7, 8, 9]]
    assert pickle.loads(pickle.dumps(channels)) == copy.deepcopy(channels) == channels


def test_the_model_and_the_random_state_are_left_alone():
    model, x = Between(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())), torch.randn(4, 5)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    Channels(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Between(lambda h: h if h.sum() > 0 else -h), "cannot be traced.*another path"),
        (lambda: Between(lambda h: torch.tensor(h.tolist())), "cannot be traced.*another path"),
        (lambda: Between(lambda h, outside=nn.Linear(8, 8): outside(h)), "cannot be traced.*closure"),  # noqa: B008
        (lambda: nn.Linear(4, 2), "cannot be traced on this example"),
        (lambda: nn.LazyLinear(2), "Run the model once first"),
        (lambda: Between(nn.ReLU()).state_dict(), "must be an nn.Module"),
    ],
)
def test_what_cannot_be_traced_gets_a_clear_error(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Channels(build(), torch.randn(2, 5))
