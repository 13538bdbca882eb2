"""The ``Priors`` object outside any optimizer."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributions import Cauchy
from torch.multiprocessing.reductions import StorageWeakRef

from tests.problems import batches, flat, mlp, train, weights
from torchprior import WEIGHTS, GaussianPrior, GroupLaplacePrior, LaplacePrior, attach

UNIT = GaussianPrior(strength=1)


def test_the_model_is_untouched():
    model = mlp()
    before = pickle.dumps([(type(m), sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()])
    attach(model, UNIT).penalty().backward()
    assert pickle.dumps([(type(m), sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()]) == before
    assert list(model.state_dict()) == list(mlp().state_dict()) and not any(map(vars, model.parameters()))


def test_add_sums_priors_and_a_refusal_changes_nothing():
    model = mlp()
    priors = attach(model, UNIT, on="2.weight")
    assert priors.add(LaplacePrior(strength=2), on="2.bias") is priors
    with pytest.raises(ValueError, match="'2.weight' already has the prior GaussianPrior"):
        priors.add(UNIT)
    with pytest.raises(ValueError, match="no strength for '0.bias'"):
        priors.add(GaussianPrior(strength={"0.weight": 1}), on="0.*")
    torch.testing.assert_close(priors.penalty(), model[2].weight.square().sum() / 2 + 2 * model[2].bias.abs().sum())


def test_the_penalty_is_one_node():
    model = mlp()
    priors = attach(model, UNIT, on="0.*").add(LaplacePrior(strength=1), on="2.bias")
    penalty = priors.add(GroupLaplacePrior(strength=1), on="2.weight").penalty()
    assert {id(below.variable) for below, _ in penalty.grad_fn.next_functions} == set(map(id, model.parameters()))


def test_each_backward_pass_gets_its_own_scale():
    model = mlp()
    priors, w = attach(model, UNIT), model[0].weight
    first, second = priors.penalty(), priors.penalty()
    for factor, penalty in [(1, first), (1, first), (0.5, second), (0.5, priors.penalty()), (3, priors.penalty())]:
        assert torch.equal(torch.autograd.grad(factor * penalty, w, retain_graph=True)[0], factor * w)


def test_changing_weights_before_backward_is_noticed():
    model = mlp()
    penalty = attach(model, UNIT).penalty()
    nn.init.zeros_(model[0].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_the_penalty_works_under_function_transforms():
    model = mlp()
    priors = attach(model, UNIT)
    values = torch.func.vmap(lambda x: x * priors.penalty())(torch.tensor([1.0, 2.0]))
    torch.testing.assert_close(values[1].double(), flat(model).square().sum(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "2", None])
def test_bad_multipliers(value):
    priors = attach(mlp(), UNIT)
    with pytest.raises(ValueError, match="multiplier must be"):
        priors.multiplier = value
    assert priors.multiplier == 1


def test_a_misspelt_attribute_raises():
    with pytest.raises(AttributeError):
        attach(mlp(), UNIT).multipler = 0


def test_sparsity_and_masks_cover_sparse_priors_only():
    model = nn.ModuleList([weights(0, 1, 2, 2), weights(0, 0)])
    priors = attach(model, UNIT, on=model[1])
    assert priors.sparsity() == 0 and priors.masks() == {}
    priors.add(LaplacePrior(strength=1, loc=2), on=model[0])
    assert priors.sparsity() == 0.5
    assert {name: mask.tolist() for name, mask in priors.masks().items()} == {"0.weight": [[True, True, False, False]]}


def test_summary():
    model = nn.ModuleDict({"a": weights(3, 4, 0, 0), "b": weights(0, 0), "c": weights(2).requires_grad_(False)})
    priors = attach(model, GaussianPrior(0.5), on="a.*", dataset_size=1000, mse_noise=2)
    priors.add(LaplacePrior(strength=torch.tensor([0.1, 0.2])), on="b.*")
    assert [" ".join(line.split()) for line in str(priors).splitlines()] == [
        "parameter shape prior scale strength spread zeros",
        "a.weight 1x4 Gaussian 0.5 0.032 2.5 50.0%",
        "b.weight 1x2 Laplace 0.04..0.08 0.1..0.2 0 100.0% DEAD: every weight is 0",
        "c.weight 1x1 none - - 2 0.0% frozen",
        "Assumes mse_loss over 1,000 target values, with noise of standard deviation 2.",
        "A Gaussian strength is the weight_decay of SGD or Adam that it equals.",
        "Runs on Numba.",
    ]
    assert "negative log-likelihood of 9 " in attach(model, torch.distributions.Cauchy(0, 1), dataset_size=9).summary()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_follows_the_copied_model_and_is_not_bound(clone):
    model = mlp()
    priors = attach(model, LaplacePrior(strength=1), on=WEIGHTS)
    priors.penalty()
    priors.bind(torch.optim.SGD(model.parameters()))
    twin, twin_priors = clone((model, priors))
    twin_priors.penalty().backward()
    assert torch.equal(twin[0].weight.grad, model[0].weight.sign()) and model[0].weight.grad is None


@pytest.mark.parametrize("back_end", ["", "eager"])
@pytest.mark.parametrize(
    "prior", [UNIT, LaplacePrior(strength=1), GroupLaplacePrior(strength=1), Cauchy(0, 1)], ids=repr
)
def test_the_old_weights_are_freed_when_the_model_moves(monkeypatch, back_end, prior):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", back_end)
    model = mlp()
    optimizer, priors = torch.optim.SGD(model.parameters()), attach(model, prior, dataset_size=9)
    train(model, optimizer, batches(1), priors.penalty)
    priors.bind(optimizer)
    train(model, optimizer, batches(1), priors.penalty)
    old = [StorageWeakRef(tensor.untyped_storage()) for p in model.parameters() for tensor in (p, p.grad)]
    model.float()
    assert all(storage.expired() for storage in old)


def test_importing_loads_only_torch():
    code = (
        "import sys, torch; before = set(sys.modules); import torchprior; "
        "print({name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'torchprior'}"


def test_work_grows_linearly_with_the_number_of_tensors():
    def calls(count):
        model = nn.ModuleList(nn.Linear(2, 2) for _ in range(count))
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            prior = LaplacePrior(strength=1, loc=model.state_dict())
            priors = attach(model, prior, on=[name for name, _ in model.named_parameters()])
            priors.summary(), priors.sparsity(), priors.load_state_dict(priors.state_dict())
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(400) < 10.5 * calls(40)


@pytest.mark.parametrize(
    "selectors",
    [
        lambda index, layer: {"on": layer},
        lambda index, layer: {"on": layer.weight},
        lambda index, layer: {"on": f"{index}.weight"},
        lambda index, layer: {"on": f"{index}.*", "exclude": "*.bias"},
    ],
)
def test_one_add_per_layer_is_linear(selectors):
    def calls(count):
        model = nn.ModuleList(nn.Linear(2, 2) for _ in range(count))
        arguments, events = [selectors(*each) for each in enumerate(model)], []
        sys.setprofile(lambda *_: events.append(None))
        try:
            priors = attach(model, UNIT, **arguments[0])
            for each in arguments[1:]:
                priors.add(UNIT, **each)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(400) < 10.5 * calls(40)


@pytest.mark.parametrize("on", [lambda m: m[2], lambda m: "2.*", lambda m: "2.weight", lambda m: m[2].parameters()])
@pytest.mark.parametrize("change", ["replace", "extend", "tie"])
def test_add_sees_how_the_model_has_changed(on, change):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    priors = attach(model, GaussianPrior(strength=0), on="0.*")
    if change == "replace":
        model[2] = nn.Linear(2, 2)
    else:
        model[2].extra = nn.Parameter(torch.ones(3)) if change == "extend" else model[1].weight
    assert priors.add(UNIT, on=on(model)).penalty().item() == pytest.approx(
        attach(model, UNIT, on=on(model)).penalty().item()
    )


@pytest.mark.parametrize("back_end", ["", "eager"])
def test_a_first_use_in_inference_mode_does_not_spoil_training(monkeypatch, back_end):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", back_end)
    results = []
    for validate_first in (False, True):
        model = mlp(torch.float32)
        priors = attach(model, LaplacePrior(torch.full((6,), 0.5)), on="0.weight", dataset_size=50)
        priors.add(torch.distributions.Cauchy(0.0, 1.0), on="2.*")
        model.double()
        with torch.inference_mode(validate_first):
            priors.penalty(), priors.load_state_dict(priors.state_dict()), priors.penalty()
        priors.log_prob().backward()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        train(model, optimizer, batches(2), priors.penalty)
        priors.bind(optimizer)
        results.append(train(model, optimizer, batches(5)))
    assert torch.equal(*results)
