"""What priors accept, and what they say about the rest."""

import math
import pickle

import pytest
import torch
from torch import distributions, nn

from tests.problems import mlp, weights
from torchprior import WEIGHTS, ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior, Prior, attach


@pytest.mark.parametrize("kind", [GaussianPrior, LaplacePrior, GroupLaplacePrior])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "exactly one of scale.*neither"),
        ({"scale": 1, "strength": 1}, ValueError, "exactly one of scale.*both"),
        ({"scale": -0.5}, ValueError, "finite scale above 0, got -0.5"),
        ({"scale": 0}, ValueError, "finite scale above 0, got 0"),
        ({"scale": math.inf}, ValueError, "finite scale"),
        ({"strength": math.nan}, ValueError, "finite strength"),
        ({"strength": torch.tensor([1.0, -2.0])}, ValueError, "tensor that holds -2"),
        ({"strength": {"weight": -1}}, ValueError, "on 'weight' needs"),
        ({"scale": nn.Parameter(torch.ones(()))}, ValueError, "scale.*would never learn.*EvidenceTuner"),
        ({"strength": {"w": nn.Parameter(torch.ones(2)).exp()}}, ValueError, "would never learn.*detach"),
        ({"scale": "0.1"}, TypeError, "got str"),
        ({"strength": True}, TypeError, "got bool"),
    ],
)
def test_bad_arguments(kind, arguments, error, message):
    with pytest.raises(error, match=message):
        kind(**arguments)


class Wide(Prior):
    def log_prob(self, w):
        return -(w.unsqueeze(-1) - torch.zeros(2)).square()


class Detached(Prior):
    def log_prob(self, w):
        return -w.detach().square()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: GaussianPrior(1, loc=math.nan), ValueError, "finite loc"),
        (lambda: GroupLaplacePrior(1, dim=(0, 1)), TypeError, "whole number"),
        (lambda: GroupLaplacePrior(1, dim=1), ValueError, "'0.bias'.*on=WEIGHTS"),
        (lambda: ElasticNetPrior(GaussianPrior(1), LaplacePrior(1)), TypeError, "and then a GaussianPrior"),
        (lambda: ElasticNetPrior(LaplacePrior(1, loc=1), GaussianPrior(1)), ValueError, "one loc"),
        (lambda: GaussianPrior, TypeError, "an instance"),
        (lambda: GaussianPrior(1e-200), ValueError, "overflows"),
        (lambda: GaussianPrior(torch.full((1,), 1e-200, dtype=torch.float64)), ValueError, "overflows"),
        (lambda: GaussianPrior(torch.ones(2, 5, 6)), ValueError, "does not broadcast to '0.weight'"),
        (lambda: GaussianPrior(1, loc={"0.weigth": 0}), ValueError, "no loc for '0.weight'.*'0.weigth'"),
        (lambda: distributions.Normal(torch.zeros(2, 1, 1), 1), ValueError, "more than once"),
        (lambda: distributions.MultivariateNormal(torch.zeros(5), torch.eye(5)), ValueError, "does not fit"),
        (lambda: distributions.Normal(0, nn.Parameter(torch.ones(())).exp()), ValueError, "never learn.*EvidenceTuner"),
        (lambda: distributions.StudentT(nn.Parameter(torch.ones(()))), ValueError, "never learn"),
        (Wide, ValueError, "more than once"),
        (Detached, TypeError, "no gradient"),
        (lambda: type("Mine", (GaussianPrior,), {"log_prob": None}), TypeError, "Subclass torchprior.Prior"),
    ],
)
def test_priors_that_cannot_be_right_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        attach(mlp(), make(), dataset_size=10)


@pytest.mark.parametrize("prior", [GaussianPrior(1), LaplacePrior(1), distributions.Cauchy(0, 1), Wide()])
def test_a_density_needs_the_dataset_size(prior):
    with pytest.raises(ValueError, match="needs dataset_size"):
        attach(mlp(), prior)


@pytest.mark.parametrize(
    "options", [{"dataset_size": 0}, {"dataset_size": 2.5}, {"dataset_size": [1]}, {"mse_noise": 0}, {"mse_noise": "1"}]
)
def test_bad_scaling(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        attach(mlp(), GaussianPrior(strength=1), **options)


def test_log_prob_of_a_strength_needs_the_dataset_size():
    model, prior = mlp(), GaussianPrior(strength=0.04)
    with pytest.raises(ValueError, match="needs a scale"):
        prior.log_prob(torch.zeros(1))
    with pytest.raises(ValueError, match="dataset_size"):
        attach(model, prior).log_prob()
    with pytest.raises(ValueError, match="flat prior"):
        attach(model, GaussianPrior(strength=0), dataset_size=100).log_prob()
    expected = sum(distributions.Normal(0, 0.5).log_prob(p).sum() for p in model.parameters())
    torch.testing.assert_close(attach(model, prior, dataset_size=100).log_prob(), expected)


def test_group_strengths_are_one_per_group():
    model = nn.Linear(3, 3, bias=False)
    strength = torch.tensor([1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match=r"varies within groups. Reshape it to \(3, 1\)"):
        attach(model, GroupLaplacePrior(strength=strength))
    for given in (strength[:, None], strength[:, None].repeat(1, 3)):
        penalty = attach(model, GroupLaplacePrior(strength=given)).penalty()
        torch.testing.assert_close(penalty, strength @ model.weight.norm(dim=1))


def test_loc_is_copied_from_a_state_dict_and_spare_names_are_ignored():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("mask", torch.tensor([-math.inf]))
    prior = pickle.loads(pickle.dumps(GaussianPrior(strength={"0.weight": 2, "other": 5}, loc=model.state_dict())))
    live = GaussianPrior(strength=2, loc=model.state_dict())
    model[0].weight.data += 3
    for each in (prior, live):
        assert attach(model, each, on=WEIGHTS).penalty().item() == pytest.approx(4 * 9)


def test_a_loc_that_requires_grad_is_a_copy():
    model, anchor = weights(1, 2), weights(3, 3)
    attach(model, GaussianPrior(strength=1, loc=anchor.weight)).penalty().backward()
    assert model.weight.grad.tolist() == [[-2, -1]] and anchor.weight.grad is None


class Learned(Prior):
    def __init__(self):
        self.scale = nn.Parameter(torch.tensor(2.0))

    def log_prob(self, w):
        return distributions.Normal(0, self.scale).log_prob(w)


def test_a_trainable_tensor_in_a_subclass_learns_in_the_loss_and_is_refused_when_bound():
    model, prior = weights(3, 4), Learned()
    priors = attach(model, prior, dataset_size=1)
    priors.penalty().backward()
    assert prior.scale.grad.item() == pytest.approx(2 / 2 - 25 / 2**3)
    with pytest.raises(ValueError, match=r"requires grad.*penalty\(\).*EvidenceTuner"):
        priors.bind(torch.optim.SGD([model.weight, prior.scale]))
    with pytest.raises(ValueError, match="multiplier requires grad"):
        priors.multiplier = prior.scale


def test_a_distribution_is_copied():
    model, scale = mlp(), torch.tensor(1.0)
    priors = attach(model, distributions.Normal(0.0, scale), dataset_size=1)
    before = priors.penalty()
    scale.fill_(5)
    assert priors.penalty() == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loc", [0.1, torch.full((2,), 0.1, dtype=torch.float64)])
def test_loc_is_rounded_to_the_weights(dtype, loc):
    priors = attach(nn.ParameterList([torch.full((2,), 0.1, dtype=dtype)]), LaplacePrior(strength=1, loc=loc))
    assert priors.penalty() == 0 and priors.sparsity() == 1
