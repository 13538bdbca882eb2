"""The model uses a function of the stored tensor."""

import copy
from functools import partial

import pytest
import torch
from torch import distributions, nn, optim
from torch.nn.utils import parametrizations, parametrize, prune

from tests.problems import assert_same_weights, batches, flat, mlp, train
from torchprior import WEIGHTS, GaussianPrior, GroupLaplacePrior, LaplacePrior, attach

pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
L1, DECAY = LaplacePrior(strength=0.05), GaussianPrior(strength=0.05)
STORED = "0.parametrizations.weight.original"


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(5, 1).double()), nn.Parameter(torch.randn(1, 6).double())

    def forward(self, w):
        return w + self.a @ self.b / 4


def softplus(layer, name="weight"):
    return parametrize.register_parametrization(layer, name, nn.Softplus())


FUNCTIONS = {
    "softplus": softplus,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "weight_norm's hook": nn.utils.weight_norm,
    "spectral_norm's hook": nn.utils.spectral_norm,
    "low rank": lambda layer: parametrize.register_parametrization(layer.requires_grad_(False), "weight", LowRank()),
}


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


def model_with(function):
    model = mlp()
    function(model[0])
    return model


def rate_model():
    model = nn.Module()
    model.rate = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
    return softplus(model, "rate")


@pytest.mark.parametrize("way", ["penalty", "bind"])
@pytest.mark.parametrize(("prior", "mode"), [(distributions.Gamma(3, 6), 0.3), (distributions.Exponential(6.0), 0.1)])
def test_a_poisson_rate_ends_at_the_mode_of_its_posterior(way, prior, mode):
    model = rate_model()
    optimizer, priors = optim.SGD(model.parameters(), lr=1.0), attach(model, prior, on="rate", dataset_size=4)
    if way == "bind":
        priors.bind(optimizer)
    for _ in range(200):
        optimizer.zero_grad()
        (model.rate - 0.25 * model.rate.log() + priors.penalty()).backward()
        optimizer.step()
    assert model.rate.item() == pytest.approx(mode)
    assert priors.log_prob().item() == pytest.approx(prior.log_prob(torch.tensor(mode)).item(), rel=1e-5)


@pytest.mark.parametrize("function", [*FUNCTIONS.values(), pruned], ids=[*FUNCTIONS, "pruned"])
@pytest.mark.parametrize(
    ("prior", "by_hand", "way"),
    [
        (L1, lambda w: 0.05 * w.abs().sum(), "penalty"),
        (
            GaussianPrior(strength=0.2, loc=torch.arange(6) / 8),
            lambda w: 0.1 * (w - torch.arange(6) / 8).square().sum(),
            "bind",
        ),
    ],
)
def test_the_used_name_means_the_used_value(function, prior, by_hand, way):
    twin = model_with(function).eval()  # In training mode, reading a spectral norm changes it.
    expected = train(twin, optim.Adam(twin.parameters(), lr=0.02), batches(30), lambda: by_hand(twin[0].weight))
    model = model_with(function).eval()
    optimizer, priors = optim.Adam(model.parameters(), lr=0.02), attach(model, prior, on="0.weight")
    if way == "bind":
        priors.bind(optimizer)
    assert_same_weights(train(model, optimizer, batches(30), priors.penalty), expected, 1e-8)

    model(batches(1)[0][0])  # A hook brings the attribute up to date only now.
    expected, state = by_hand(model[0].weight).item(), copy.deepcopy(model.train().state_dict())
    priors.load_state_dict(priors.state_dict())
    assert priors.penalty().item() == pytest.approx(expected) and "5x6" in priors.summary()
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert all(module.training for module in model.modules())


def test_zeros_are_counted_in_the_used_value():
    model = model_with(softplus)
    nn.init.zeros_(model.get_parameter(STORED))
    assert attach(model, L1, on="0.weight").sparsity() == 0 and attach(model, L1, on=STORED).sparsity() == 1
    assert attach(model_with(pruned), L1, on="0.weight").sparsity() == 0.5


@pytest.mark.parametrize("on", [lambda m: STORED, lambda m: "*.original", lambda m: m.get_parameter(STORED)])
def test_the_stored_name_means_the_stored_tensor(on):
    model = model_with(softplus)
    expected = 0.05 * (model.get_parameter(STORED).abs().sum() + model[2].weight.abs().sum())
    torch.testing.assert_close(attach(model, L1, on=[WEIGHTS, on(model)]).penalty(), expected)


BROAD = [
    lambda m: None,
    lambda m: WEIGHTS,
    lambda m: m[0],
    lambda m: nn.Linear,
    lambda m: lambda *_: True,
    lambda m: "0.*",
]


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize("on", BROAD)
def test_a_broad_selector_is_ambiguous(function, on):
    model = model_with(function)
    for prior in (L1, GaussianPrior(strength=1, loc=0.5), distributions.Cauchy(0, 1)):
        with pytest.raises(ValueError, match=r"uses '0.weight', which it computes from the stored '0.*weight.+'.*on="):
            attach(model, prior, on=on(model), dataset_size=9)


@pytest.mark.parametrize("function", [*FUNCTIONS.values(), pruned], ids=[*FUNCTIONS, "pruned"])
def test_a_broad_gaussian_prior_is_still_weight_decay(function):
    results = []
    for decay in (0.05, 0):
        model = model_with(function)
        optimizer = optim.Adam(model.parameters(), lr=0.02, weight_decay=decay)
        if not decay:
            attach(model, DECAY).bind(optimizer)
        results.append(train(model, optimizer, batches(20)))
    assert_same_weights(*results)


def masked_by_torch_ao(layer):
    from torch.ao.pruning import FakeSparsity

    parametrize.register_parametrization(layer, "weight", FakeSparsity(pruned(mlp()[0]).weight_mask))


@pytest.mark.parametrize("function", [pruned, masked_by_torch_ao])
@pytest.mark.parametrize("on", [WEIGHTS, "*.weight"])
def test_a_sparse_prior_gives_zeros_under_a_pruning_mask(function, on):
    model, twin = model_with(function), mlp()
    mask = pruned(mlp()[0]).weight_mask
    twin[0].weight.data *= mask
    twin[0].weight.register_hook(mask.mul)
    for each in (model, twin):
        attach(each, L1, on=on).bind(optimizer := optim.Adam(each.parameters(), lr=0.02))
        train(each, optimizer, batches(100))
        each(batches(1)[0][0])
    assert_same_weights(model[0].weight, twin[0].weight)
    assert (twin[0].weight == 0).sum() > 20


@pytest.mark.parametrize("prior", [L1, GroupLaplacePrior(strength=1)], ids=repr)
def test_a_computed_value_cannot_be_given_exact_zeros(prior):
    model = model_with(parametrizations.weight_norm)
    with pytest.raises(ValueError, match=r"'0.weight' is computed.*penalty\(\)"):
        attach(model, prior, on="*.weight").bind(optim.SGD(model.parameters()))


def test_the_value_and_its_stored_tensor_do_not_each_get_a_prior():
    model = model_with(parametrizations.weight_norm)
    with pytest.raises(ValueError, match="already has the prior"):
        attach(model, DECAY, on="*.original1").add(L1, on="0.weight")
    with pytest.raises(ValueError, match="'0.weight' is trainable.*none of the bound"):
        attach(model, DECAY, on="0.weight").bind(optim.SGD([model.get_parameter(STORED + "0")]))


@pytest.mark.parametrize("way", ["penalty", "bind"])
@pytest.mark.parametrize(("prior", "on"), [(L1, None), (DECAY, "0.weight")])
def test_parametrizing_after_attaching_is_ambiguous_too(way, prior, on):
    model = mlp()
    optimizer, priors = optim.SGD(model.parameters()), attach(model, prior, on=on)
    if way == "bind":
        priors.bind(optimizer)
    train(model, optimizer, batches(1))
    softplus(model[0])
    with pytest.raises(ValueError, match="could be meant for either. Attach after"):
        train(model, optimizer, batches(40), *[priors.penalty] * (way == "penalty"))


def test_a_compiled_penalty_follows_the_used_value():
    model = model_with(softplus)
    priors = attach(model, L1, on="*.weight")
    torch.testing.assert_close(torch.compile(priors.penalty, fullgraph=True, backend="aot_eager")(), priors.penalty())


EXPONENTIAL = partial(distributions.Exponential, 1.0, validate_args=False)


@pytest.mark.parametrize(
    "prior",
    [
        EXPONENTIAL(),
        distributions.Gamma(3, 6),
        distributions.Uniform(-5, 5),
        distributions.HalfNormal(1.0),
        distributions.Independent(distributions.LogNormal(torch.zeros(6), 1), 1),
        distributions.TransformedDistribution(EXPONENTIAL(), distributions.AffineTransform(-5, 1)),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_a_bounded_support_needs_a_parametrization(prior):
    model = mlp()
    nn.init.ones_(model[0].weight)
    with pytest.raises(ValueError, match="bounded support.*'0.weight'.*Softplus"):
        attach(model, prior, on="0.weight", dataset_size=9)


def test_a_parametrization_that_leaves_the_support_is_caught():
    with pytest.raises(ValueError, match="outside the support of Exponential"):
        attach(model_with(parametrizations.weight_norm), EXPONENTIAL(), on="0.weight", dataset_size=9)


def test_the_whole_line_is_no_bound():
    model = mlp()
    assert attach(model, distributions.Gumbel(0.0, 1.0), dataset_size=1).penalty().item() == pytest.approx(
        (flat(model) + (-flat(model)).exp()).sum().item()
    )
