import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from tests.problems import assert_same_weights, batches, flat, mlp, train
from torchprior import WEIGHTS, ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior, SparsityTuner, attach

ADAM, SGD = partial(torch.optim.Adam, lr=0.01), partial(torch.optim.SGD, lr=0.02, momentum=0.9)
LAPLACE = LaplacePrior(strength=0.01)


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


def build(prior=LAPLACE, target=0.8, steps=40, seed=0, make=ADAM, dtype=torch.float64):
    model = mlp(dtype, seed)
    optimizer, priors = make(model.parameters()), attach(model, prior, on=WEIGHTS)
    priors.bind(optimizer)
    return model, optimizer, priors, SparsityTuner(priors, target, steps=steps)


def run(parts, data):
    go_on(*parts[:2], parts[3], data)
    return flat(parts[0])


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
    with pytest.raises(RuntimeError, match="bind"):
        SparsityTuner(attach(mlp(), LAPLACE), 0.5, steps=1).step()
    model, optimizer, _, tuner = build()
    train(model, optimizer, batches(1))
    model[0].weight.data[0, 0] = torch.nan
    for call in (tuner.step, tuner.finish):
        with pytest.raises(RuntimeError, match="diverged"):
            call()
    assert model[0].weight[0, 0].isnan()


def test_calls_between_optimizer_steps_change_nothing():
    def accumulate(calls):
        model, optimizer, _, tuner = build()
        for x, y in batches(40):
            optimizer.zero_grad()
            for half in (slice(4), slice(4, 8)):
                mse_loss(model(x[half]), y[half]).backward()
                for _ in range(calls):
                    tuner.step()
            optimizer.step()
            tuner.step()
        return flat(model).tolist(), tuner.history

    assert accumulate(2) == accumulate(0)


def test_the_prior_and_the_cuts_speed_up_only_where_there_are_weights_to_spare():
    def halfway(useful):
        torch.manual_seed(0)
        model, x = nn.Linear(200, 1), torch.randn(400, 16, 200) * (torch.arange(200) < useful)
        data = list(zip(x, x.sum(2, keepdim=True) + torch.randn(400, 16, 1), strict=True))
        _, tuner = tune(model, attach(model, LAPLACE, on=WEIGHTS), 0.98, data)
        return 1 / tuner.state_dict()["share"][0], tuner.history[25]["goal"]

    growth, goal = halfway(useful=200)
    assert growth < 1.1 and goal == pytest.approx(0.98 * (1 - 0.5**3))
    assert halfway(useful=4) == pytest.approx((1 / (1 - 0.95 * 0.98), 1 - 0.02**0.75))


def test_once_the_prior_leads_it_rises_no_more_and_the_smallest_weights_go():
    torch.manual_seed(0)
    model, x = nn.Linear(200, 1), torch.randn(400, 16, 200) * (torch.arange(200) < 8)
    data = list(zip(x, x.sum(2, keepdim=True) + torch.randn(400, 16, 1), strict=True))
    priors, optimizer = attach(model, LAPLACE, on=WEIGHTS), ADAM(model.parameters())
    priors.bind(optimizer)
    tuner, cuts = SparsityTuner(priors, 0.98, steps=400), 0
    go_on(model, optimizer, tuner, data[:150])
    for batch in data[150:299]:  # The last cut comes at step 300.
        train(model, optimizer, [batch])
        before = model.weight.detach().clone()
        tuner.step()
        if (gone := model.weight != before).any():
            cuts += 1
            assert not model.weight[gone].any() and before[gone].abs().max() < before[model.weight != 0].abs().min()
    levels = [row["multiplier"] for row in tuner.history[25:]]
    assert cuts and levels == sorted(levels, reverse=True)


@pytest.mark.parametrize("steps", [2, 7, 40])
def test_rare_calls_reach_the_target_or_raise(steps):
    raised = []
    for gap in range(1, steps + 2):
        model, optimizer, priors, tuner = build(steps=steps)
        try:
            for step, batch in enumerate(batches(steps), 1):
                train(model, optimizer, [batch])
                if step % gap == 0:
                    tuner.step()
        except RuntimeError as error:
            assert "step() has not been called" in str(error)
            raised.append(gap)
        else:
            assert priors.sparsity() == 0.8
    assert min(raised) > steps / 4 and max(raised) == steps + 1


def test_building_it_leaves_the_prior_as_it_was():
    model, optimizer, priors, _ = build()
    twin = mlp()
    reference = attach(twin, LAPLACE, on=WEIGHTS)
    reference.bind(plain := ADAM(twin.parameters()))
    assert priors.penalty() == reference.penalty()
    assert torch.equal(train(model, optimizer, batches(5)), train(twin, plain, batches(5)))


def test_a_huge_strength_does_not_wreck_the_first_step():
    model, optimizer, priors, _ = build(LaplacePrior(strength=1e3), make=SGD)
    before = flat(model)
    assert (train(model, optimizer, batches(1)) - before).abs().max() < 0.05 and priors.sparsity() < 0.1


@pytest.mark.parametrize("stop", [0, 5, 35])
def test_finish_cuts_now_and_holds(stop):
    model, _, priors, tuner = parts = build()
    run(parts, batches(stop))
    tuner.finish()
    weights, masks, history = flat(model), priors.masks(), copy.deepcopy(tuner.history)
    assert priors.sparsity() == 0.8 and history[-1]["goal"] == 0.8
    tuner.finish()
    assert torch.equal(flat(model), weights) and tuner.history == history
    run(parts, batches(20))
    assert all(torch.equal(mask, masks[name]) for name, mask in priors.masks().items())
    model.load_state_dict(mlp().state_dict())  # as when the best checkpoint is an early one
    tuner.finish()
    assert priors.sparsity() == 0.8


def test_a_second_tuner_takes_over():
    model, optimizer, priors, first = parts = build(target=0.4)
    run(parts, batches(40))
    go_on(model, optimizer, SparsityTuner(priors, 0.8, steps=40), batches(40))
    assert priors.sparsity() == 0.8
    with pytest.raises(RuntimeError, match="newer tuner"):
        first.step()


def test_two_optimizers_count_as_one():
    model = mlp()
    optimizers, priors = [ADAM(model[i].parameters()) for i in (0, 2)], attach(model, LAPLACE, on=WEIGHTS)
    priors.bind(*optimizers)
    tuner = SparsityTuner(priors, 0.8, steps=40)
    for x, y in batches(40):
        model.zero_grad()
        mse_loss(model(x), y).backward()
        for part in (*optimizers, tuner):
            part.step()
    assert_same_weights(flat(model), run(build(), batches(40)))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_and_its_skipped_steps_change_nothing(fused):
    make, data = partial(ADAM, fused=fused), batches(40, dtype=torch.float32)
    model, optimizer, _, tuner = build(make=make, dtype=torch.float32)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    for index, (x, y) in enumerate(data):
        for factor in [torch.inf, 1] if index % 5 == 0 else [1]:
            optimizer.zero_grad()
            scaler.scale(factor * mse_loss(model(x), y)).backward()
            with torch.autocast("cpu"):
                scaler.step(optimizer)
                scaler.update()
                tuner.step()
    assert_same_weights(flat(model), run(build(make=make, dtype=torch.float32), data), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("multiplier", [0, 1])
@pytest.mark.parametrize(
    "prior",
    [
        ElasticNetPrior(LAPLACE, GaussianPrior(strength=0.01)),
        LaplacePrior(strength=0.01, loc=0.25),
        [GaussianPrior(strength=0.01, loc=0.5), LAPLACE],
    ],
    ids=["elastic net", "loc", "stack"],
)
def test_other_priors_and_dtypes(prior, multiplier, dtype):
    _, _, priors, _ = parts = build(prior, make=SGD, dtype=dtype)
    priors.multiplier = multiplier
    assert run(parts, batches(40, dtype=dtype)).isfinite().all() and priors.sparsity() == 0.8


@pytest.mark.parametrize("loc", [0.0, 3.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_spare_zeros_leave_loc(loc, dtype):
    model, _, priors, tuner = build(LaplacePrior(strength=1, loc=loc), target=0.2, dtype=dtype)
    for layer in model[::2]:
        layer.weight.data.fill_(loc)
    tuner.finish()
    assert priors.sparsity() == 0.2 and (model[0].weight - loc).abs().max() < 0.01


def test_a_head_that_starts_at_zero_does_not_kill_the_layers_below():
    model, data = task()
    nn.init.zeros_(model[4].weight)
    tune(model, attach(model, LaplacePrior(strength=1), on=WEIGHTS), 0.9, data * 40)
    assert mse_loss(model(data[0][0]), data[0][1]) < 0.15 * data[0][1].var()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("make", "batch"), [(ADAM, 200), (partial(SGD, lr=0.003), 40)], ids=["Adam", "SGD"])
def test_it_finds_10_true_inputs_among_1000_correlated_ones(make, batch, seed):
    torch.manual_seed(seed)
    x, true = torch.randn(200, 1000), torch.randperm(1000)[:10].sort().values
    for column in range(1, 1000):
        x[:, column] = 0.6 * x[:, column - 1] + 0.8 * x[:, column]
    y = x[:, true] @ ((1 + torch.rand(10, 1)) * torch.randn(10, 1).sign()) + 0.5 * torch.randn(200, 1)
    model, data = nn.Linear(1000, 1), list(zip(x.split(batch), y.split(batch), strict=True))
    tune(model, attach(model, LAPLACE, on=WEIGHTS), 0.99, data * (1000 // len(data)), make)
    assert model.weight[0].nonzero().flatten().tolist() == true.tolist()


def digits(model):
    """Train ``model`` on 8 x 8 digits. Return the batches, and a function that gives the held-out loss."""
    from sklearn.datasets import load_digits

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x))
    x, y = (x / 16).float()[order], nn.functional.one_hot(y).float()[order]
    data = list(zip(x[:1280].split(64), y[:1280].split(64), strict=True))
    train(model, ADAM(model.parameters()), data * 20)
    return data, lambda model: mse_loss(model.eval()(x[1280:]), y[1280:]).item()


def by_magnitude(model, names, target, data, make):
    weights, optimizer = [model.get_parameter(name).data for name in names], make(model.parameters())
    masks = [torch.ones_like(w) for w in weights]
    for step, batch in enumerate(data, 1):
        train(model, optimizer, [batch])
        torch._foreach_mul_(weights, masks)
        if (left := 1 - step / (0.75 * len(data))) >= 0:
            bar = torch.cat([w.abs().flatten() for w in weights]).quantile(target * (1 - left**3))
            masks = [(w.abs() > bar).float() for w in weights]
    return model


def test_a_trained_network_at_a_low_rate_loses_under_half_as_much_as_by_magnitude():
    torch.manual_seed(0)
    model, slow = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), partial(ADAM, lr=2e-4)
    data, loss = digits(model)
    dense, rival = loss(model), loss(by_magnitude(copy.deepcopy(model), ["0.weight", "2.weight"], 0.9, data * 15, slow))
    tune(model, attach(model, LAPLACE, on=WEIGHTS), 0.9, data * 15, slow)
    assert loss(model) - dense < 0.5 * (rival - dense)


def test_l1_on_the_gains_of_a_trained_network_beats_cutting_them_by_magnitude():
    torch.manual_seed(0)
    blocks = [layer for size in (1, 16) for layer in (nn.Conv2d(size, 16, 3), nn.BatchNorm2d(16), nn.ReLU())]
    model = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *blocks, nn.Flatten(), nn.Linear(256, 10))
    (data, loss), gains, slow = digits(model), ["2.weight", "5.weight"], partial(ADAM, lr=1e-3)
    rival = loss(by_magnitude(copy.deepcopy(model), gains, 0.625, data * 15, slow))
    tune(model, priors := attach(model, LAPLACE, on=gains), 0.625, data * 15, slow)
    assert priors.sparsity() == 0.625 and loss(model) < rival
