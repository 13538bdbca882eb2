"""Odd parameters and gradients."""

from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

from tests.loops.plain import ADAM, SGD, STEPS, plain, set_up
from tests.problems import assert_same_weights, batches, flat, mlp, train
from torchprior import WEIGHTS, GaussianPrior, GroupLaplacePrior, LaplacePrior, attach

PLAIN_SGD = partial(optim.SGD, lr=0.1)


def slope(prior, w):
    """Return the penalty's gradient, written by hand."""
    w = w.detach()
    if isinstance(prior, GroupLaplacePrior) and w.ndim > 1:
        return prior.strength * w / w.square().sum(list(range(1, w.ndim)), keepdim=True).sqrt()
    return prior.strength * (w if isinstance(prior, GaussianPrior) else w.sign())


def check_one_step(prior, model, optimizer, priors, loss):
    """Compare a small step of plain SGD with one worked out by hand."""
    optimizer.param_groups[0]["lr"] = 1e-4
    params = [param for param in model.parameters() if param.requires_grad]
    data = torch.autograd.grad(loss(), params)
    expected = [(w - 1e-4 * (grad + slope(prior, w))).detach() for w, grad in zip(params, data, strict=True)]
    optimizer.zero_grad()
    (loss() + priors.penalty()).backward()
    optimizer.step()
    for param, wanted in zip(params, expected, strict=True):
        torch.testing.assert_close(param, wanted, rtol=0, atol=4 * torch.finfo(param.dtype).eps)


def test_a_parameter_frozen_later_stays_bit_identical(back_end, prior, way):
    model, optimizer, priors = set_up(prior, way)
    train(model, optimizer, batches(3), priors.penalty)
    frozen = flat(model[0].requires_grad_(False))
    train(model, optimizer, batches(STEPS), priors.penalty)
    assert torch.equal(flat(model[0]), frozen)
    assert priors.penalty().item() == pytest.approx(attach(model[2], prior).penalty().item())
    model.requires_grad_(False)
    assert priors.penalty() == 0


def test_a_parameter_with_no_gradient_is_left_alone(back_end, prior):
    model, optimizer, _ = set_up(prior, "bind")
    for batch in batches(STEPS):
        train(model, optimizer, [batch])
        optimizer.zero_grad()
        optimizer.step()
    assert_same_weights(flat(model), plain(prior, "bind"))
    last = flat(model[2])
    model[0](batch[0]).sum().backward()
    optimizer.step()
    assert torch.equal(flat(model[2]), last)


def test_a_masked_gradient_still_gets_the_prior_as_with_weight_decay():
    results = []
    for way, decay in (("bind", 0), ("none", 0.05)):
        model, optimizer, _ = set_up(GaussianPrior(strength=0.05), way, partial(SGD, weight_decay=decay))
        model[0].weight.register_hook(torch.tril)
        results.append(train(model, optimizer, batches(STEPS)))
    assert_same_weights(*results)


@pytest.mark.parametrize("on", ["*", "0", "1"])
@pytest.mark.parametrize("sharing", ["whole", "part", "expanded"])
def test_gradients_that_share_memory(back_end, prior, on, sharing):
    model = nn.ParameterList([1 + torch.rand(3, 4).double() for _ in range(2)])
    optimizer = PLAIN_SGD(model.parameters())
    attach(model, prior, on=on).bind(optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        buffer = torch.rand(4, 4).double()
        if sharing == "whole":
            (buffer @ (model[0].T + model[1].T)).sum().backward()
            assert model[0].grad.data_ptr() == model[1].grad.data_ptr()
        else:
            model[0].grad, model[1].grad = (buffer[:3], buffer[1:] if sharing == "part" else buffer[3].expand(3, 4))
        expected = [w - 0.1 * (w.grad + (on in ("*", n)) * slope(prior, w)) for n, w in model.named_parameters()]
        optimizer.step()
        assert_same_weights(flat(model), torch.cat(expected).flatten())


def test_lazy_parameters(prior, way):
    model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d()).double()
    optimizer, priors = PLAIN_SGD(model.parameters()), attach(model, prior)
    weights_only = attach(model, LaplacePrior(strength=1), on=WEIGHTS)
    if way == "bind":
        priors.bind(optimizer)
        optimizer.step()
    assert "lazy" in priors.summary()
    with pytest.raises(RuntimeError, match="'0.weight' is lazy.*forward"):
        priors.penalty()
    [(x, _)] = batches(1)
    model(x)
    nn.init.constant_(model[1].bias, 0.5)
    check_one_step(prior, model, optimizer, priors, lambda: model(x).square().mean())
    assert list(weights_only.masks()) == ["0.weight"]


def test_mixed_layouts_dtypes_and_empty_parameters(back_end, prior, way):
    tensors = [(1 + torch.rand(3, 4, 2, 2)).to(memory_format=torch.channels_last), torch.zeros(0, 3)]
    tensors += [1 + torch.rand(4, 3).to(dtype) for dtype in (torch.float64, torch.bfloat16, torch.float16)]
    model, optimizer, priors = set_up(prior, way, PLAIN_SGD, nn.ParameterList(tensors))
    check_one_step(prior, model, optimizer, priors, lambda: sum(w.double().sin().sum() for w in model))
    assert len(priors.summary().splitlines()) > 5


def test_a_scalar_parameter(back_end, way):
    prior = LaplacePrior(strength=0.5)
    model, optimizer, priors = set_up(prior, way, PLAIN_SGD, nn.ParameterList([torch.tensor(2.0)]))
    check_one_step(prior, model, optimizer, priors, model[0].square)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_mixed_devices(prior, way):
    model = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
    model, optimizer, priors = set_up(prior, way, PLAIN_SGD, model)
    for _ in range(2):
        check_one_step(prior, model, optimizer, priors, lambda: sum(w.sin().sum().cpu() for w in model.parameters()))
        model[1].cuda()


@pytest.mark.parametrize("swap", [False, True])
def test_moves_and_casts_keep_the_prior_and_its_state(back_end, prior, way, swap):
    make = partial(optim.SGD, lr=0.3)
    model, optimizer, priors = set_up(prior, way, make)
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        for index, batch in enumerate(batches(STEPS)):
            optimizer.zero_grad()
            if index == 5:
                model.load_state_dict(model.state_dict())
                model.share_memory()
            if index == 10:
                model[0].weight.data = model[0].weight.data.T.contiguous().T
            if index == 20:
                model.float()
            train(model, optimizer, [[part.to(model[0].bias.dtype) for part in batch]], priors.penalty)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same_weights(flat(model).double(), plain(prior, way, make), 1e-6)


MOVES = {
    "shared": lambda w: w.share_memory_(),
    "transposed": lambda w: setattr(w, "data", w.data.T),
    "replaced": lambda w: setattr(w, "data", w.data + 1),
}


@pytest.mark.parametrize("move", MOVES)
def test_weights_that_move_between_the_penalty_and_its_backward(back_end, prior, move):
    [w] = model = nn.ParameterList([1 + torch.rand(300, 300).double()])
    penalty = attach(model, prior).penalty()
    MOVES[move](w)
    litter = [torch.full_like(w, -1) for _ in range(5)]  # It takes over any memory that has been freed.
    penalty.backward()
    torch.testing.assert_close(w.grad, slope(prior, w))
    assert all((tensor == -1).all() for tensor in litter)


@pytest.mark.parametrize("move", MOVES)
def test_weights_that_move_while_their_gradient_stays(back_end, prior, way, move):
    model, optimizer, priors = set_up(prior, way, PLAIN_SGD, nn.ParameterList([1 + torch.rand(4, 4).double()]))
    optimizer.zero_grad = partial(optimizer.zero_grad, set_to_none=False)
    for _ in range(3):
        check_one_step(prior, model, optimizer, priors, lambda: model[0].sin().sum())
        MOVES[move](model[0])


def test_priors_that_are_sent_to_another_process(back_end, way):
    results = []
    for sent in (False, True):
        prior = LaplacePrior(strength=0.05, loc=mlp(seed=1).state_dict())
        model, optimizer, priors = set_up(prior, way, model=mlp().share_memory())
        train(model, optimizer, batches(5), priors.penalty)
        if sent:
            ForkingPickler.dumps(priors)  # This moves each of their tensors to shared memory.
        results.append(train(model, optimizer, batches(STEPS), priors.penalty))
        results.append(priors.state_dict()["parameters"]["0.weight"]["pull"])
    assert torch.equal(results[0], results[2]) and torch.equal(results[1], results[3])


def test_weights_cut_down_in_place(back_end, prior, way):
    model, optimizer, priors = set_up(prior, way, PLAIN_SGD, nn.ParameterList([1 + torch.rand(8, 4).double()]))
    for rows in (8, 3):
        optimizer.zero_grad()
        model[0].data = model[0].data[:rows]
        check_one_step(prior, model, optimizer, priors, lambda: model[0].sin().sum())


def test_pruned_after_attaching(prior, way):
    model, optimizer, priors = set_up(prior, way, PLAIN_SGD)
    prune.random_unstructured(model[0], "weight", 0.5)
    [(x, _)] = batches(1)
    check_one_step(prior, model, optimizer, priors, lambda: model(x).square().mean())


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
        lambda model: parametrizations.weight_norm(model[0]),
        lambda model: model.to("meta").to_empty(device="cpu"),
        lambda model: model.__setitem__(0, nn.Linear(6, 5).double()),
    ],
)
def test_replaced_parameters_are_refused(prior, way, replace):
    model, optimizer, priors = set_up(prior, way)
    train(model, optimizer, batches(1), priors.penalty)
    replace(model)
    for use in (priors.penalty, priors.summary, priors.state_dict, partial(priors.bind, ADAM(model.parameters()))):
        with pytest.raises(RuntimeError, match="'0.weight' has been replaced.*Attach after"):
            use()
    if way == "bind":
        with pytest.raises(RuntimeError, match="has been replaced"):
            train(model, optimizer, batches(1))


def test_sparse_gradients_work_in_the_loss_and_are_refused_when_bound(prior):
    model, optimizer, priors = set_up(prior, "penalty", PLAIN_SGD, nn.Embedding(4, 3, sparse=True).double())
    expected = model.weight - 0.1 * (slope(prior, model.weight) + torch.eye(4)[:, [1]])
    (model(torch.tensor(1)).sum() + priors.penalty()).backward()
    optimizer.step()
    assert_same_weights(model.weight, expected)
    priors.bind(optimizer)
    optimizer.zero_grad()
    model(torch.tensor(1)).sum().backward()
    with pytest.raises(RuntimeError, match="'weight' has a sparse gradient.*sparse=False"):
        optimizer.step()


def test_complex_parameters_and_placeholders_are_refused(prior):
    with pytest.raises(TypeError, match="'weight' is torch.complex64"):
        attach(nn.Linear(2, 2, dtype=torch.complex64), prior)
    model = nn.ParameterList([torch.empty(0)])
    model[0].ds_id = 0  # how DeepSpeed ZeRO-3 marks what it leaves in a model
    with pytest.raises(ValueError, match="empty placeholder"):
        attach(model, prior)


def test_frozen_integer_parameters_are_no_obstacle(prior, way):
    model = mlp()
    model.codes = nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
    model, optimizer, priors = set_up(prior, way, model=model)
    assert_same_weights(train(model, optimizer, batches(STEPS), priors.penalty)[3:], plain(prior, way))
    priors.load_state_dict(priors.state_dict())
    assert "frozen" in priors.summary()
