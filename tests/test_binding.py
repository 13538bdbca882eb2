"""A bound prior is neither counted twice nor lost."""

import gc
import weakref

import pytest
import torch
from torch import optim

from tests.problems import assert_same_weights, batches, flat, mlp, train, weights
from torchprior import GaussianPrior, LaplacePrior, attach

GAUSSIAN = GaussianPrior(strength=0.5)


def step(model, optimizer):
    """Take a step with no data gradient, and return the first weight."""
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    return pytest.approx(flat(model)[0].item())


def test_the_handle_removes_and_may_be_dropped():
    model = weights(1)
    optimizer, priors = optim.SGD(model.parameters(), lr=0.2), attach(model, GAUSSIAN)
    with priors.bind(optimizer) as handle:
        assert step(model, optimizer) == 0.9
        assert not priors.penalty().requires_grad and priors.penalty().item() == pytest.approx(0.2025)
        with pytest.raises(RuntimeError, match="while bound"):
            priors.add(GAUSSIAN)
    handle.remove()
    assert step(model, optimizer) == 0.9 and priors.penalty().requires_grad
    priors.bind(optimizer)
    del priors, handle
    gc.collect()
    assert step(model, optimizer) == 0.81


def test_a_dropped_optimizer_is_freed():
    model = mlp()
    optimizer, priors = optim.Adam(model.parameters()), attach(model, GAUSSIAN)
    priors.bind(optimizer)
    train(model, optimizer, batches(1))
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert reference() is None


def test_the_penalty_in_the_loss_as_well_does_not_double():
    model, twin = mlp(), mlp()
    optimizer, priors = optim.SGD(model.parameters(), lr=0.1), attach(model, GAUSSIAN)
    priors.bind(optimizer)
    expected = train(twin, optim.SGD(twin.parameters(), lr=0.1, weight_decay=0.5), batches(20))
    assert_same_weights(train(model, optimizer, batches(20), priors.penalty), expected)


def test_stepping_twice_on_the_same_gradients_is_refused():
    model = weights(1)
    optimizer = optim.SGD(model.parameters(), lr=0.2)
    attach(model, GAUSSIAN).bind(optimizer)
    step(model, optimizer)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="count twice"):
            optimizer.step()
    assert step(model, optimizer) == 0.81


@pytest.mark.parametrize("back_end", ["", "eager"])
def test_equal_gradients_are_new_ones_even_where_no_prior_changes_them(monkeypatch, back_end):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", back_end)
    model = weights(1)
    attach(model, GaussianPrior(strength=0)).bind(optimizer := optim.SGD(model.parameters(), lr=0.1))
    for _ in range(20):
        optimizer.zero_grad()
        model.weight.sum().backward()
        optimizer.step()
    assert model.weight.item() == pytest.approx(-1)


def assign(param, grad):
    param.grad.data = grad


def copy(param, grad):
    param.grad.data.copy_(grad)


@pytest.mark.parametrize("write", [assign, copy])
@pytest.mark.parametrize("constant", [False, True])
def test_gradients_written_through_data_are_new_gradients(write, constant):
    results = []
    for decay in (0.5, 0):
        model = mlp()
        optimizer = optim.SGD(model.parameters(), lr=0.1, weight_decay=decay)
        if not decay:
            attach(model, GAUSSIAN).bind(optimizer)
        train(model, optimizer, batches(20))
        for _ in range(10):
            for param in model.parameters():
                write(param, torch.zeros_like(param) if constant else torch.randn_like(param))
            optimizer.step()
        results.append(flat(model))
    assert_same_weights(*results)
    with pytest.raises(RuntimeError, match="count twice"):
        optimizer.step()


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_alternating_heads_with_gradients_zeroed_through_data(start):
    results = []
    for decay in (0.5, 0):
        heads = torch.nn.ModuleList(weights(start, start) for _ in range(3))
        optimizer = optim.SGD(heads.parameters(), lr=0.1, weight_decay=decay)
        if not decay:
            attach(heads, GAUSSIAN).bind(optimizer)
        (0 * sum(head.weight.sum() for head in heads)).backward()
        for index in range(10):
            for head in heads:
                head.weight.grad.data.zero_()
            heads[index % 2].weight.exp().sum().backward()
            optimizer.step()
        results.append(flat(heads))
    assert_same_weights(*results)


def test_a_closure_that_is_called_again_only_for_its_loss():
    class Peeking(optim.SGD):
        def step(self, closure):
            closure()
            return super().step(closure)

    model = weights(1)
    optimizer = Peeking(model.parameters(), lr=0.2)
    attach(model, GAUSSIAN).bind(optimizer)
    model.weight.grad = torch.zeros_like(model.weight)
    optimizer.step(lambda: 0.0)
    assert model.weight.item() == pytest.approx(0.9)


def test_a_second_prior_on_a_parameter_is_refused():
    model = mlp()
    optimizer, priors = optim.SGD(model.parameters()), attach(model, GAUSSIAN, on="0.*")
    priors.bind(optimizer)
    for again in (priors, attach(model, LaplacePrior(strength=1), on="*.bias")):
        with pytest.raises(ValueError, match="already has a prior bound to this SGD.*remove"):
            again.bind(optimizer)
    attach(model, GAUSSIAN, on="2.*").bind(optimizer)
    before = flat(model)
    step(model, optimizer)
    assert_same_weights(flat(model), before * (1 - 0.5e-3))


@pytest.mark.parametrize("prior", [GAUSSIAN, LaplacePrior(strength=1, loc=0.1), torch.distributions.Cauchy(0, 1)])
@pytest.mark.parametrize("make", [optim.AdamW, lambda params: optim.SGD(params, weight_decay=0.1)])
def test_decay_beside_a_prior_is_refused(prior, make):
    model = mlp()
    priors = attach(model, prior, dataset_size=10)
    with pytest.raises(ValueError, match="also decays it.*weight_decay=0 "):
        priors.bind(make(model.parameters()))
    assert priors.penalty().requires_grad


def test_decay_that_arrives_with_a_checkpoint_is_refused():
    model = weights(1)
    optimizer = optim.SGD(model.parameters())
    attach(model, GAUSSIAN).bind(optimizer)
    optimizer.load_state_dict(optim.SGD(model.parameters(), weight_decay=0.1).state_dict())
    for _ in range(2):
        with pytest.raises(ValueError, match="also decays it"):
            step(model, optimizer)
    assert flat(model) == 1


def test_every_trainable_parameter_needs_exactly_one_optimizer():
    model = mlp()
    first, priors = optim.SGD(model[0].parameters()), attach(model, GAUSSIAN)
    with pytest.raises(ValueError, match="'2.weight' is trainable.*none of the bound optimizers"):
        priors.bind(first)
    with pytest.raises(ValueError, match="'0.weight' is in the optimizers twice"):
        priors.bind(first, optim.SGD(model.parameters()))
    model[2].requires_grad_(False)
    priors.bind(first)
    model[2].requires_grad_(True)
    with pytest.raises(ValueError, match="'2.weight' is trainable"):
        step(model, first)


class Hookless(optim.Optimizer):
    def __init__(self, params):
        self.param_groups, self.defaults = [{"params": list(params)}], {}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: [], TypeError, "at least one optimizer"),
        (lambda p: [[optim.SGD(p)]], TypeError, "got list"),
        (lambda p: [optim.SparseAdam(p)], ValueError, "SparseAdam takes only sparse"),
        (lambda p: [optim.SGD(p, differentiable=True)], ValueError, "is differentiable"),
        (lambda p: [Hookless(p)], ValueError, "does not run step hooks"),
    ],
)
def test_optimizers_that_would_lose_the_prior_are_refused(make, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        attach(model, GAUSSIAN).bind(*make(model.parameters()))


def test_a_loaded_loc_that_decay_would_disturb_is_refused():
    model = weights(1)
    optimizer, priors = optim.AdamW(model.parameters()), attach(model, LaplacePrior(strength=1))
    priors.bind(optimizer)
    priors.load_state_dict(attach(model, LaplacePrior(strength=1, loc=2)).state_dict())
    with pytest.raises(ValueError, match="also decays it"):
        step(model, optimizer)
