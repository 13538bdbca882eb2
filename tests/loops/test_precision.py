from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils._python_dispatch import TorchDispatchMode

from tests.loops.plain import ADAM, SGD, STEPS, plain, set_up
from tests.problems import Idle, assert_same_weights, batches, flat, mlp, train, weights
from torchprior import GaussianPrior, LaplacePrior, attach
from torchprior.kernels import many


@pytest.mark.parametrize("make", [ADAM, SGD])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_with_skipped_steps(back_end, prior, way, make, fused, unscale):
    make = partial(make, fused=fused)
    model, optimizer, priors = set_up(prior, way, make, mlp(torch.float32))
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    for index, (x, y) in enumerate(batches(STEPS, dtype=torch.float32)):
        for overflow in [True, False] if index % 5 == 1 else [False]:
            optimizer.zero_grad()
            scaler.scale(mse_loss(model(x), y) + priors.penalty()).backward()
            if overflow:
                model[2].bias.grad[0] = torch.inf
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert_same_weights(flat(model), plain(prior, way, make, torch.float32), 1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_one_overflowed_step_and_one_good_one(back_end, way, fused):
    make = partial(torch.optim.SGD, lr=0.1, fused=fused)
    model, optimizer, priors = set_up(LaplacePrior(strength=0.5), way, make, weights(1, dtype=torch.float32))
    scaler = torch.amp.GradScaler("cpu")
    for gradient in (torch.inf, 0):
        optimizer.zero_grad()
        scaler.scale(gradient * model.weight.sum() + priors.penalty()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert model.weight.item() == pytest.approx(0.95)


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not any(name in func.__name__ for name in ("_local_scalar_dense", "nonzero", "equal")), func
        return func(*args, **kwargs or {})


def test_the_path_that_gpus_take_never_reads_a_value(monkeypatch, prior):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", "eager")
    monkeypatch.setattr(many, "on_cpu", lambda _: False)
    model, optimizer, priors = set_up(prior, "penalty", partial(Idle, defaults={}))
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(8.0), torch.tensor(0.0)
    with NoReads():
        priors.multiplier = 0.5
        priors.penalty().backward()
        expected = 9 * model[0].weight.grad
        priors.bind(optimizer)
        optimizer.step()
        priors.multiplier = 0.7
    torch.testing.assert_close(model[0].weight.grad, expected)


def test_autocast_leaves_the_penalty_alone(back_end, prior):
    model, _, priors = set_up(prior, "penalty", model=mlp(torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        inside = priors.penalty()
    assert inside.dtype == torch.float32 and inside == priors.penalty()
    assert torch.equal(*(torch.autograd.grad(value, model[0].weight)[0] for value in (inside, priors.penalty())))


def test_a_float16_penalty_does_not_overflow():
    model = nn.ParameterList([torch.ones(100_000, dtype=torch.float16)])
    assert attach(model, GaussianPrior(strength=1)).penalty() == 50_000


@pytest.mark.parametrize("strength", [1e-4, 1e-2])
def test_bfloat16_keeps_as_much_of_the_prior_as_weight_decay(strength):
    model = nn.ParameterList([torch.randn(4096).bfloat16()])
    start, grad = model[0].detach().clone(), (torch.randn(4096) * 0.01).bfloat16()
    exact = grad.double() + strength * start.double()
    errors = []
    for decay in (strength, 0):
        model[0].data, model[0].grad = start.clone(), grad.clone()
        optimizer = SGD(model.parameters(), weight_decay=decay)
        if not decay:
            attach(model, GaussianPrior(strength=strength)).bind(optimizer)
        optimizer.step()
        errors.append((optimizer.state[model[0]]["momentum_buffer"] - exact).abs().mean())
    assert errors[1] <= errors[0]


@pytest.mark.parametrize("back_end", ["", "triton"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("prior", [GaussianPrior(1), LaplacePrior(1), torch.distributions.Normal(0, 1)], ids=repr)
def test_under_a_fused_optimizer_a_weak_prior_is_kept_on_average(monkeypatch, back_end, dtype, prior):
    if back_end:
        pytest.importorskip("triton")
    monkeypatch.setenv("TORCHPRIOR_BACKEND", back_end)
    model, size = nn.ParameterList([torch.ones(2000, dtype=dtype)]), round(30 / torch.finfo(dtype).eps)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, fused=True)
    attach(model, prior, dataset_size=size).bind(optimizer)
    added = []
    for _ in range(144):
        data = torch.randn(2000).to(dtype)
        data[0] = torch.nan
        model[0].data.fill_(1)
        model[0].grad = data.clone()
        optimizer.step()
        assert model[0].grad[0].isnan()
        added.append((model[0].grad.double() - data)[1:].mean())
    assert size * sum(added) / 144 == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("make", [ADAM, SGD])
def test_bfloat16_weights_reach_zero(make):
    model = nn.Linear(6, 3, bias=False, dtype=torch.bfloat16)
    model, optimizer, _ = set_up(LaplacePrior(strength=0.2), "bind", partial(make, lr=0.02), model)
    train(model, optimizer, batches(300, 32, torch.bfloat16))
    assert (model.weight != 0).tolist() == [[i in row for i in range(6)] for row in ([0], [1], [0, 1])]
