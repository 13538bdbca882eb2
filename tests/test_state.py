import io
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.problems import batches, flat, mlp, train
from torchprior import ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior, attach


def through_a_file(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def through_dcp(parts, fresh, folder):
    """Save ``parts`` with torch.distributed.checkpoint, and load them into ``fresh``."""
    with warnings.catch_warnings(action="ignore"):  # It remarks that there is only one process.
        dcp.save({str(index): part for index, part in enumerate(parts)}, checkpoint_id=folder)
        dcp.load({str(index): part for index, part in enumerate(fresh)}, checkpoint_id=folder)


def build(seed, factor, dtype=torch.float32):
    model = mlp(dtype, seed)
    loc = model.state_dict()
    priors = attach(model, GroupLaplacePrior(strength=0.1 * factor, dim=1), on="0.weight", dataset_size=50 * factor)
    priors.add(ElasticNetPrior(LaplacePrior(0.5, loc=loc), GaussianPrior(torch.rand(5) + 1, loc=loc)), on="2.weight")
    priors.add(torch.distributions.Cauchy(0, 1), on="0.bias").add(GaussianPrior(factor), on="2.bias")
    return model, torch.optim.Adam(model.parameters(), lr=0.03), priors


@pytest.mark.parametrize("back_end", ["", "eager"])
@pytest.mark.parametrize("way", ["penalty", "load, bind", "bind, load"])
@pytest.mark.parametrize("stop", [0, 25])
def test_a_resumed_run_is_the_uninterrupted_one(monkeypatch, back_end, way, stop):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", back_end)
    data = batches(50, dtype=torch.float32)
    model, optimizer, priors = first = build(0, 1)
    priors.multiplier = 0.7
    if way != "penalty":
        priors.bind(optimizer)
    train(model, optimizer, data[:stop], priors.penalty)
    saved = through_a_file([part.state_dict() for part in first])
    expected = train(model, optimizer, data[stop:], priors.penalty)
    table = priors.summary()

    model, optimizer, priors = second = build(1, 4)
    if way == "bind, load":
        priors.bind(optimizer)
        train(model, optimizer, data[:3])
    for part, state in zip(second, saved, strict=True):
        part.load_state_dict(state)
    if way == "load, bind":
        priors.bind(optimizer)
    assert torch.equal(train(model, optimizer, data[stop:], priors.penalty), expected)
    assert priors.summary() == table and (priors.sparsity() > 0) == (way != "penalty")


@pytest.mark.parametrize("stop", [0, 25])
def test_a_distributed_checkpoint_loads_into_fresh_priors(tmp_path, stop):
    data, (model, optimizer, priors), (twin, twin_optimizer, fresh) = (
        batches(50, 8, torch.float32),
        build(0, 1),
        build(1, 4),
    )
    priors.bind(optimizer), fresh.bind(twin_optimizer)
    train(model, optimizer, data[:stop])
    through_dcp([model, priors], [twin, fresh], tmp_path)
    twin_optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert torch.equal(train(twin, twin_optimizer, data[stop:]), train(model, optimizer, data[stop:]))


def test_a_distributed_checkpoint_of_more_priors_is_not_loaded_in_part(tmp_path):
    prior = GaussianPrior(strength=1)
    with pytest.raises(ValueError, match="'2.bias' has a prior only in the state"):
        through_dcp([attach(mlp(), prior)], [attach(mlp(), prior, exclude="2.bias")], tmp_path)


def test_a_setting_that_a_prior_does_not_have_is_not_loaded():
    priors = attach(mlp(), GroupLaplacePrior(strength=0.1))
    state, before = priors.state_dict(), priors.summary()
    state["parameters"]["0.weight"]["settings"][0]["l2"] = 5.0
    priors.load_state_dict(state)
    assert priors.summary() == before


def test_a_state_is_a_copy_and_loads_into_another_dtype():
    model, optimizer, priors = build(0, 1)
    priors.bind(optimizer)
    state = priors.state_dict()
    train(model, optimizer, batches(3, dtype=torch.float32))
    assert not state["parameters"]["0.weight"]["pull"].any()
    wide, wide_optimizer, wide_priors = build(1, 4, torch.float64)
    wide.load_state_dict(model.state_dict())
    wide_priors.load_state_dict(priors.state_dict())
    wide_priors.bind(wide_optimizer)
    assert wide_priors.penalty().item() == pytest.approx(priors.penalty().item())
    assert train(wide, wide_optimizer, batches(3)).isfinite().all()


def without(state, key):
    del state["parameters"]["2.bias"][key]
    return state


def laplace_state(model, **options):
    return attach(model, LaplacePrior(strength=9), **options).state_dict()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: laplace_state(nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4))), "shape of '2.weight'"),
        (lambda: laplace_state(mlp(), exclude="2.bias"), "'2.bias' has a prior here but not"),
        (lambda: laplace_state(mlp().append(nn.PReLU())), "'3.weight' has a prior only in the state"),
        (lambda: attach(mlp(), GaussianPrior(strength=9)).state_dict(), "is GaussianPrior in the state"),
        (lambda: mlp().state_dict(), "not the state of a Priors"),
        (lambda: laplace_state(mlp()) | {"format": 3}, "format 3.*Upgrade"),
        (lambda: without(laplace_state(mlp()), "age"), "no 'age'"),
    ],
)
def test_a_foreign_state_is_refused_whole(make, message):
    model = mlp()
    priors = attach(model, LaplacePrior(strength=1))
    with pytest.raises(ValueError, match=message):
        priors.load_state_dict(make())
    assert priors.penalty().item() == pytest.approx(flat(model).abs().sum().item())


def test_format_1_as_written_by_release_0_1():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data, model.weight.grad = torch.tensor([[1.0, 1.0]]), torch.zeros(1, 2)
    saved = {"prior": "LaplacePrior", "shape": (1, 2), "dim": None, "loc": torch.ones(2), "l1": 0.5, "l2": None}
    saved |= {"weight": None, "factor": None, "pull": torch.tensor([[0.5, 4.0]]), "age": torch.tensor(100.0)}
    settings = {"dataset_size": 10, "mse_noise": None, "multiplier": 2.0, "smooth_multiplier": None, "steps": 400}
    priors, optimizer = attach(model, LaplacePrior(strength=7)), torch.optim.SGD(model.parameters(), lr=0.1)
    priors.load_state_dict({"kind": "Priors", "format": 1, **settings, "parameters": {"weight": saved}})
    priors.bind(optimizer)
    model.weight.grad -= 3
    optimizer.step()
    assert model.weight[0].tolist() == pytest.approx([1, 1.2])
