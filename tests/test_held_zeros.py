"""The zeros that a tuner holds are a mask, and no strength."""

import copy

import pytest
import torch

from tests.problems import batches, mlp, train
from tests.test_state import through_dcp
from torchprior import WEIGHTS, GroupLaplacePrior, LaplacePrior, SparsityTuner, attach


@pytest.fixture(params=[LaplacePrior(0.5), LaplacePrior(0.5, loc=0.25), GroupLaplacePrior(0.5, dim=1)], ids=repr)
def prior(request):
    return request.param


def finished(prior):
    model = mlp(torch.float32)
    optimizer, priors = (
        torch.optim.Adam(model.parameters(), lr=0.02),
        attach(model, prior, on=WEIGHTS, dataset_size=200),
    )
    handle, tuner = priors.bind(optimizer), SparsityTuner(priors, 0.6, steps=60)
    for batch in batches(60, dtype=torch.float32):
        train(model, optimizer, [batch])
        tuner.step()
    assert priors.sparsity() > 0.5
    return model, optimizer, priors, handle


def same_masks(priors, masks):
    return all(torch.equal(mask, masks[name]) for name, mask in priors.masks().items())


def test_training_goes_on_with_the_penalty(prior):
    model, _, priors, handle = finished(prior)
    handle.remove()
    twin, data = copy.deepcopy(model), batches(20, dtype=torch.float32)
    expected = train(twin, torch.optim.SGD(twin.parameters(), lr=0.1), data)
    assert torch.equal(train(model, torch.optim.SGD(model.parameters(), lr=0.1), data, priors.penalty), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_dense_checkpoint_has_no_penalty_and_the_next_step_cuts_it(prior, dtype):
    model, _, priors, _ = finished(prior)
    masks = priors.masks()
    model.to(dtype).load_state_dict(mlp().state_dict())
    assert priors.penalty() == 0 and priors.sparsity() == 0
    assert priors.log_prob() == attach(model, prior, on=WEIGHTS, dataset_size=200).log_prob()
    priors.bind(optimizer := torch.optim.SGD(model.parameters(), lr=0.01))
    train(model, optimizer, batches(1, dtype=dtype))
    assert same_masks(priors, masks)


@pytest.mark.parametrize("back_end", ["", "eager"])
@pytest.mark.parametrize("multiplier", [0, 1, 100])
def test_the_other_weights_train_as_under_a_mask_by_hand(monkeypatch, prior, back_end, multiplier):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", back_end)
    model, _, priors, handle = finished(prior)
    handle.remove()
    twin, masks, data = copy.deepcopy(model), priors.masks(), batches(20, dtype=torch.float32)
    for name, mask in masks.items():
        twin.get_parameter(name).register_hook(mask.mul)
    priors.multiplier = multiplier
    priors.bind(optimizer := torch.optim.Adam(model.parameters(), lr=0.1))
    assert torch.equal(train(model, optimizer, data), train(twin, torch.optim.Adam(twin.parameters(), lr=0.1), data))
    assert same_masks(priors, masks)


def test_they_reach_fresh_priors_that_have_no_tuner(prior, tmp_path):
    _, _, priors, _ = finished(prior)
    model = mlp(torch.float32, seed=1)
    fresh = attach(model, prior, on=WEIGHTS, dataset_size=200)
    through_dcp([priors], [fresh], tmp_path)
    fresh.bind(optimizer := torch.optim.SGD(model.parameters()))
    train(model, optimizer, batches(1, dtype=torch.float32))
    assert same_masks(fresh, priors.masks())
