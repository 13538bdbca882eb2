"""The bound optimizer is not the one that steps."""

import warnings

import pytest
import torch
from torch import optim

from tests.problems import assert_same_weights, batches, flat, mlp, train
from torchprior import GaussianPrior, attach
from torchprior.optim import strays

GAUSSIAN = GaussianPrior(strength=0.5)


@pytest.mark.parametrize("steps_first", [0, 5])
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_new_optimizer_raises_until_it_is_bound(steps_first, in_a_cycle):
    model = mlp()
    optimizer, priors = optim.SGD(model.parameters()), attach(model, GAUSSIAN)
    optimizer.itself = [optimizer] * in_a_cycle
    priors.bind(optimizer)
    train(model, optimizer, batches(steps_first))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    before = train(model, optimizer, batches(1))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="This SGD keeps stepping.*is gone.*Bind the optimizer"):
            train(model, optimizer, batches(1))
    assert torch.equal(flat(model), before)

    twin = mlp()
    twin.load_state_dict(model.state_dict())
    with priors.bind(optimizer):
        expected = train(twin, optim.SGD(twin.parameters(), lr=0.1, weight_decay=0.5), batches(40))
        assert_same_weights(train(model, optimizer, batches(40)), expected)
    assert priors.penalty().requires_grad


@pytest.mark.parametrize("compiled", [False, True])
def test_a_bound_optimizer_that_never_steps(compiled):
    model = mlp()
    unused, used = optim.SGD(model.parameters()), optim.SGD(model.parameters())
    attach(model, GAUSSIAN).bind(unused)
    used.step = torch.compile(used.step, backend="eager") if compiled else used.step
    with pytest.raises(RuntimeError, match="has never stepped"):
        train(model, used, batches(20))


def test_new_parameters_in_the_old_places_are_recognised():
    model = mlp()
    priors = attach(model, GAUSSIAN)
    priors.bind(optim.SGD(model.parameters()))
    model.load_state_dict(mlp().state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="is gone"):
        train(model, optim.SGD(model.parameters()), batches(2))


def train_on_copies(model, optimizer):
    """Train as DeepSpeed does: the optimizer holds one flat copy of all the weights."""
    [master] = optimizer.param_groups[0]["params"]
    for _ in range(20):
        master.grad = torch.ones_like(master)
        optimizer.step()
        torch.nn.utils.vector_to_parameters(master.clone(), model.parameters())


def test_an_optimizer_over_copies_of_the_weights():
    model = mlp()
    replaced, copies = optim.SGD(model.parameters()), optim.SGD([flat(model)])
    priors = attach(model, GAUSSIAN)
    with pytest.raises(ValueError, match=r"copies of the weights.*DeepSpeed ZeRO-1 and ZeRO-2.*penalty\(\)"):
        priors.bind(copies)
    with priors.bind(replaced):
        with pytest.raises(RuntimeError, match=r"never stepped.*DeepSpeed.*penalty\(\)"):
            train_on_copies(model, copies)
        replaced.param_groups[0]["params"] = [flat(model)]
        with pytest.raises(ValueError, match="DeepSpeed ZeRO-1 and ZeRO-2"):
            train_on_copies(model, replaced)


@pytest.mark.parametrize("turn", [1, 5, 15])
def test_optimizers_may_take_turns(turn):
    results = []
    for decay in (0.5, 0):
        model = mlp()
        bound, other = optim.SGD(model.parameters(), lr=0.1, weight_decay=decay), optim.Adam(model.parameters())
        priors = attach(model, GAUSSIAN)
        if not decay:
            priors.bind(bound)
        with warnings.catch_warnings(action="error"):
            for _ in range(10):
                train(model, other, batches(turn))
                train(model, bound, batches(1))
        results.append(flat(model))
    assert_same_weights(*results)


def test_a_long_pause_gives_one_warning():
    model = mlp()
    first, second = optim.SGD(model.parameters()), optim.SGD(model.parameters())
    attach(model, GAUSSIAN).bind(first)
    with pytest.warns(UserWarning, match="has paused for 128 steps") as caught:
        for _ in range(2):
            train(model, first, batches(1))
            train(model, second, batches(300))
    assert len(caught) == 1


@pytest.mark.parametrize("case", ["other model", "other tensors", "own priors", "removed", "switched off", "let go"])
def test_ordinary_training_beside_a_binding_is_left_alone(case):
    model, twin = mlp(), mlp()
    optimizer, priors = optim.SGD(model.parameters(), lr=0.0), attach(model, GAUSSIAN)
    handle = priors.bind(optimizer)
    if case == "let go":
        train(model, optimizer, batches(1))
        del priors, handle
    trained = mlp() if case.startswith("other") else model
    loose = [param.detach() for param in trained.parameters()]
    optimizer = optim.SGD(loose if case == "other tensors" else trained.parameters(), lr=0.1)
    if case == "own priors":
        attach(model, GaussianPrior(strength=0)).bind(optimizer)
    if case == "removed":
        handle.remove()
    if case == "switched off":
        priors.multiplier = 0
    expected = train(twin, optim.SGD(twin.parameters(), lr=0.1 * (case != "other tensors")), batches(40))
    assert_same_weights(train(trained, optimizer, batches(40)), expected)


def test_an_optimizer_of_other_parameters_is_seldom_looked_at_but_still_found_out(monkeypatch):
    model, other = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    priors = attach(model, GAUSSIAN)
    priors.bind(bound := optim.SGD(model.parameters()))
    stray, heard, notice = optim.SGD(other.parameters()), [], strays.Watch.notice

    def counting(watch, optimizer):
        heard.append(watch.optimizer() is bound)
        notice(watch, optimizer)

    monkeypatch.setattr(strays.Watch, "notice", counting)
    for _ in range(300):
        stray.step()
    assert sum(heard) < 30
    stray.add_param_group({"params": model.parameters()})
    with pytest.raises(RuntimeError, match="has never stepped"):
        for _ in range(1000):
            stray.step()
