"""The choice does not depend on how the first layer is written, or on the units of the targets."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.tuning.selection_runs import ADAM, INPUTS, Run
from torchprior import GroupLaplacePrior, LaplacePrior, SelectionTuner, attach
from torchprior.attachment import terms_of
from torchprior.curvature.objective import Objective
from torchprior.tuning import doubts, pulls, removal
from torchprior.tuning.candidates import Candidates
from torchprior.tuning.reading import Reads

pytestmark = pytest.mark.filterwarnings("ignore:SelectionTuner")
WIDTH = 12  # of the data and the hidden layer, so that no shape shows which dimension is which


class Own(nn.Module):
    def __init__(self, first, shape=(WIDTH, WIDTH)):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(shape) / 6), nn.Parameter(torch.zeros(WIDTH))
        self.first, self.last = first, nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.last(self.first(x, self.w, self.b).relu_())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.last = nn.LSTM(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.last(self.steps(x.expand(2, -1, -1))[0][-1])


MASK = torch.arange(WIDTH**2).view(WIDTH, WIDTH) % 7 > 0
FIRST_LAYERS = {  # and the dimension of the weight that goes with the inputs
    "functional": (lambda: Own(F.linear), 1),
    "transposed": (lambda: Own(lambda x, w, b: x @ w.T + b), 1),
    "inputs first": (lambda: Own(lambda x, w, b: torch.addmm(b, x, w)), 0),
    "from the left": (lambda: Own(lambda x, w, b: (w @ x.T).T + b), 1),
    "einsum": (lambda: Own(lambda x, w, b: torch.einsum("bi,io->bo", x, w) + b), 0),
    "masked": (lambda: Own(lambda x, w, b: F.linear(x, w * MASK.float(), b)), 1),
    "checkpointed": (lambda: Own(partial(checkpoint, F.linear, use_reentrant=False)), 1),
    "a vector for each input": (lambda: Own(lambda x, w, b: (x[..., None] * w).sum(1) + b), 0),
    "gates": (lambda: Own(lambda x, w, b: x * w + b, [WIDTH]), 0),
    "recurrent": (Recurrent, 1),
}


def first_layer_under_a_prior(name):
    make, dim = FIRST_LAYERS[name]
    weight = next((model := make()).parameters())
    prior = GroupLaplacePrior(strength=1.0, dim=dim) if weight.ndim > 1 else LaplacePrior(strength=1.0)
    return model, attach(model, prior, on=weight)


@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_the_columns_that_a_weight_reads_are_found(name):
    (model, priors), x = first_layer_under_a_prior(name), torch.randn(30, WIDTH)
    reads = Reads(Candidates(terms_of(priors), 0.05))
    with reads:
        output = model(x)
    (read,) = reads.found().values()
    assert read.dim == FIRST_LAYERS[name][1] and torch.equal(output, model(x))
    assert torch.equal(read.table.reshape(-1, 30, WIDTH)[0], x)


@pytest.mark.parametrize("name", ["functional", "einsum", "recurrent"])
def test_raw_inputs_are_judged_alike_through_any_first_layer(name):
    def kept(seed):
        torch.manual_seed(seed)
        (model, priors), x = first_layer_under_a_prior(name), 4 * torch.rand(500, WIDTH)
        y = 2 * (x[:, :1] - 2).abs() + x[:, 1:2] + 8 + 0.5 * torch.randn(500, 1)
        run = Run(model, x, y, 15, priors=priors, batch=50, optimizer=partial(ADAM, lr=0.01)).train()
        return [row["index"] for row in run.tuner.history[-1]["kept"]]

    assert sum(kept(seed) == [0, 1] for seed in range(4)) >= 3


@pytest.mark.parametrize("name", sorted(FIRST_LAYERS.keys() - {"recurrent"}))
def test_an_inputs_mean_adds_nothing_to_its_noise(name):
    (model, priors), x, y = first_layer_under_a_prior(name), torch.randn(200, WIDTH), torch.randn(200, 1)
    model.w.detach().zero_()  # so that the rest of the network does not see the shift
    model.b.detach().fill_(1)

    def trace(x):
        objective = Objective(model, F.mse_loss, [(x, y)], None, None)
        with objective.inspecting(0):
            return pulls.measure(objective, Candidates(terms_of(priors), 0.05), 200, with_excess=False).trace

    torch.testing.assert_close(trace(x + 10), trace(x), rtol=0.02, atol=0)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_read_that_cannot_be_followed_is_warned_of(is_hidden):
    model, x = Own(torch.vmap(F.linear, (0, None, None)) if is_hidden else F.linear), torch.randn(200, WIDTH)
    run = Run(model, x, x[:, :1] + 0.3 * torch.randn(200, 1), 10, batch=50, priors=attach(model, INPUTS, on="w"))
    assert (doubts.UNSEEN in run.train().tuner.history[-1]["doubts"]) == is_hidden


@pytest.mark.parametrize("name", ["functional", "transposed", "inputs first", "einsum", "a vector for each input"])
def test_an_input_that_is_taken_out_is_left_at_its_mean(name):
    (model, priors), x = first_layer_under_a_prior(name), 100 + torch.randn(256, WIDTH)
    model.b.detach().fill_(1000)  # With all units on, each row counts alike.
    objective = Objective(model, F.mse_loss, [(x, torch.randn(256, 1))], None, None)
    candidates, is_out = Candidates(terms_of(priors), 0.05), torch.arange(WIDTH) == 1
    with objective.inspecting(0):
        means = pulls.measure(objective, candidates, 256, with_excess=False).means
    expected = model(x.where(~is_out, x.mean(0)))
    with removal.at_zero(candidates, is_out, means):
        torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-3)


def normalised(outputs=1):
    hidden = [nn.Linear(WIDTH, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 24), nn.BatchNorm1d(24), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(24, outputs))


UNITS = {
    "far from zero": (lambda f: 8 + f + 0.3 * torch.randn_like(f), F.mse_loss),
    "small": (lambda f: 0.1 * f + 0.03 * torch.randn_like(f), F.mse_loss),
    "large counts": (lambda f: torch.poisson((4 + 0.4 * f).exp()), F.poisson_nll_loss),
}


@pytest.mark.parametrize("units", UNITS)
def test_a_normalised_network_keeps_no_useless_input_whatever_the_targets_units(units):
    def kept(seed):
        torch.manual_seed(seed)
        x, (draw, loss_fn) = torch.randn(600, WIDTH), UNITS[units]
        y = draw(x[:, :1].abs() + x[:, 1:2].tanh() - 0.8)
        return Run(normalised(), x, y, 25, loss_fn, batch=60, optimizer=partial(ADAM, lr=0.003)).train().kept

    assert sum(kept(seed) == [0, 1] for seed in range(4)) >= 3


def build_tuner(model, x, y, loss_fn=F.mse_loss, **options):
    batches = list(zip(x.split(50), y.split(50), strict=True))
    SelectionTuner(attach(model, INPUTS, on="0.weight"), loss_fn, batches, epochs=9, **options)


@pytest.mark.parametrize("factor", [1, -20])
def test_the_output_starts_at_the_mean_of_each_target(factor):
    model, x, y = normalised(2), torch.randn(3001, WIDTH), torch.randn(3001, 2) + torch.tensor([1990.0, -40.0])
    y = y[y[:, 0].argsort()]
    build_tuner(model, x, y, forward=lambda model, batch: (factor * model(batch[0]), batch[1]))
    torch.testing.assert_close(factor * model(x).mean(0), y.mean(0), rtol=0, atol=0.75)
    assert (factor * model(x)).std(0).max() < 0.6


def test_a_trained_network_is_left_alone():
    model, x = normalised(), torch.randn(300, WIDTH)
    y = (model(x) + 0.01 * torch.randn(300, 1)).detach()
    before = [param.clone() for param in model.parameters()]
    build_tuner(model, x, y)
    assert all(map(torch.equal, before, model.parameters()))
