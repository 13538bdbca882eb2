"""The tuner beside other priors, on any model, through saved states, and on bad input."""

import math
import pickle
import random
from itertools import permutations

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.data import DataLoader

from tests.curvature.models import MODELS, gauss_newton, in_batches, size_of
from tests.problems import flat, train
from tests.test_state import through_a_file, through_dcp
from tests.tuning.evidence_runs import fit, small
from torchprior import WEIGHTS, ElasticNetPrior, EvidenceTuner, GaussianPrior, GroupLaplacePrior, LaplacePrior, attach
from torchprior.tuning import survey

OTHERS = "ignore:EvidenceTuner tunes only"


def by_keys(model, batch):
    return model(batch["x"]), batch["y"]


def two_priors(model, y):
    names = [name for name, _ in model.named_parameters()]
    priors = attach(model, GaussianPrior(1), exclude=names[-2:], dataset_size=size_of(y))
    return priors.add(GaussianPrior(1), on=names[-2:])


@pytest.mark.parametrize("make", MODELS)
def test_any_module_with_dict_batches_and_no_trace_left(make):
    model, x, y, loss_fn = make()
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader([{"x": a, "y": b} for a, b in zip(x, y, strict=True)], 16, True, generator=generator)
    priors = two_priors(model, y)
    tuner = EvidenceTuner(priors, loss_fn, loader, epochs=12, forward=by_keys)
    fit(model, priors, tuner, loss_fn, loader, 12, forward=by_keys)
    next(model.children()).eval()

    def snapshot():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters() if p.grad is not None)]
        tensors += [torch.get_rng_state(), generator.get_state()]
        return [t.tolist() for t in tensors], [m.training for m in model.modules()], random.getstate()

    before = snapshot()
    with torch.inference_mode():
        tuner = EvidenceTuner(priors, loss_fn, loader, epochs=1, forward=by_keys)
        tuner.step()
    assert snapshot() == before and torch.backends.mkldnn.enabled
    assert all(0.01 < value < 10 for value in tuner.history[0]["scale"].values())


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("exact", [0, 1000])
def test_no_tensor_is_made_on_the_default_device(monkeypatch, make, exact):
    """The meta device stands in for an accelerator that is the default: its tensors mix with no others."""
    monkeypatch.setattr(survey, "MOST_EXACT", exact)
    monkeypatch.setattr(survey, "FEWEST_EXACT", exact)
    histories = []
    for device in ("cpu", "meta"):
        torch.manual_seed(0)
        model, x, y, loss_fn = make()
        priors, loader = two_priors(model, y), in_batches(x, y, 16) * (1 if exact else 5)
        priors = priors if exact else attach(model, GaussianPrior(1), dataset_size=5 * size_of(y))
        with torch.device(device):
            tuner = EvidenceTuner(priors, loss_fn, loader, epochs=1)
            tuner.step()
        histories.append(tuner.history)
    assert histories[0] == histories[1] != []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_finds_the_same_scale(dtype):
    model, _, data = small()
    train(model, torch.optim.Adam(model.parameters(), 0.05), [data.tensors] * 100)
    scales = []
    for each in (torch.float32, dtype):
        priors = attach(model.to(each), GaussianPrior(1), dataset_size=600)
        tuner = EvidenceTuner(priors, F.mse_loss, [[part.to(each) for part in data.tensors]], epochs=1)
        tuner.step()
        scales.append(tuner.history[0]["scale"]["0.weight"])
    assert scales[1] == pytest.approx(scales[0], rel=0.1)


@pytest.mark.parametrize("value", [0.0, math.nan, 1e30])
@pytest.mark.parametrize("exact", [0, 100])
@pytest.mark.filterwarnings("ignore:The model's outputs are not finite")
def test_a_broken_model_never_breaks_the_scale(monkeypatch, value, exact):
    monkeypatch.setattr(survey, "MOST_EXACT", exact)
    model, priors, data = small()
    tuner = EvidenceTuner(priors, F.mse_loss, DataLoader(data, 50), epochs=10)
    weights, before = flat(model), priors.penalty()
    torch.nn.utils.vector_to_parameters(torch.full_like(weights, value), model.parameters())
    for _ in range(10):
        tuner.step()
    torch.nn.utils.vector_to_parameters(weights, model.parameters())
    assert priors.penalty() == before


@pytest.mark.parametrize(
    "prior",
    [
        LaplacePrior(0.5),
        GroupLaplacePrior(0.5),
        GaussianPrior(torch.linspace(1, 2, 6)),
        ElasticNetPrior(LaplacePrior(0.5), GaussianPrior(2)),
        torch.distributions.Cauchy(0, 1),
    ],
    ids=lambda prior: type(prior).__name__,
)
@pytest.mark.parametrize("noise", [None, 1])
def test_a_stated_scale_stays_that_scale_and_the_user_is_told(prior, noise):
    model, priors, data = small(prior, on="0.weight", mse_noise=noise)
    priors.add(GaussianPrior(1), on="2.weight")
    loader = DataLoader(data, 50)
    with pytest.warns(UserWarning, match="'0.weight', and any others, keep the scale"):
        tuner = EvidenceTuner(priors, F.mse_loss, loader, epochs=100)
    last = fit(model, priors, tuner, F.mse_loss, loader, 100)
    assert last["mse_noise"] == pytest.approx(1 / 3, rel=0.15)
    expected = attach(model, prior, on="0.weight", dataset_size=600, mse_noise=last["mse_noise"])
    expected.add(GaussianPrior(last["scale"]["2.weight"]), on="2.weight")
    torch.testing.assert_close(priors.penalty(), expected.penalty().detach())
    torch.testing.assert_close(priors.log_prob(), expected.log_prob())


@pytest.mark.filterwarnings(OTHERS)
def test_a_stated_strength_stays_that_strength():
    def others(noise):
        half = ElasticNetPrior(LaplacePrior(strength=0.01), GaussianPrior(2))
        priors = attach(model, half, on="0.weight", dataset_size=600, mse_noise=noise)
        return priors.add(LaplacePrior(strength=0.02), on="*.bias")

    model, _, data = small()
    priors = others(1).add(GaussianPrior(1), on="2.weight")
    tuner = EvidenceTuner(priors, F.mse_loss, [data.tensors], epochs=1)
    tuner.step()
    model[2].requires_grad_(False)
    torch.testing.assert_close(priors.penalty(), others(tuner.history[0]["mse_noise"]).penalty())


@pytest.mark.filterwarnings(OTHERS)
def test_weights_at_zero_under_a_stacked_sparse_prior_are_not_counted():
    model, x, y = nn.Linear(20, 1, bias=False), torch.randn(100, 20), torch.randn(100, 1)
    model.weight.data[:, 5:] = 0
    priors = attach(model, [LaplacePrior(strength=0.1), GaussianPrior(1)], dataset_size=100)
    tuner = EvidenceTuner(priors, F.mse_loss, [(x, y)], epochs=1)
    tuner.step()
    assert tuner.history[0]["effective_parameters"] == pytest.approx(5, abs=0.05)


def test_a_prior_on_a_computed_weight_is_not_tuned_and_the_user_is_told():
    model, _, data = small()
    weight_norm(model[0])
    priors = attach(model, GaussianPrior(1), on="0.weight", dataset_size=600).add(GaussianPrior(1), on="2.*")
    with pytest.warns(UserWarning, match="on stored weights.*'0.weight'"):
        tuner = EvidenceTuner(priors, F.mse_loss, [data.tensors], epochs=1)
    tuner.step()
    assert list(tuner.history[0]["scale"]) == ["2.weight"]


def test_parameters_without_a_prior_count_in_full():
    model, priors, data = small(on=WEIGHTS)
    tuner = EvidenceTuner(priors, F.mse_loss, [data.tensors], epochs=1)
    strength = 2 * priors.penalty().item() / sum(model[i].weight.square().sum().item() for i in (0, 2))
    ridge = torch.cat([torch.full((p.numel(),), strength * (p.ndim > 1)) for p in model.parameters()])
    tuner.step()
    h = gauss_newton(model, *data.tensors, F.mse_loss)
    expected = torch.linalg.solve(h + ridge.diag(), h).trace().item()
    assert tuner.history[0]["effective_parameters"] == pytest.approx(expected, rel=1e-3)


class Run:
    """A model, its optimizer, its priors and their tuner. ``start`` changes all that loading must undo."""

    def __init__(self, start):
        self.model, self.priors, data = small(GaussianPrior(start), on="0.weight")
        self.model[0].weight.data *= start
        self.priors.add(LaplacePrior(start), on="2.weight").add(GaussianPrior(start), on="*.bias")
        self.optimizer, self.loader = torch.optim.Adam(self.model.parameters(), lr=0.02), list(DataLoader(data, 50))
        self.priors.bind(self.optimizer)

    def build_tuner(self):
        self.tuner = EvidenceTuner(self.priors, F.mse_loss, self.loader, epochs=20)
        return self

    def go_on(self, epochs):
        for _ in range(epochs):
            train(self.model, self.optimizer, self.loader)
            self.tuner.step()
        return flat(self.model).tolist(), self.tuner.history


@pytest.mark.filterwarnings(OTHERS)
@pytest.mark.parametrize("epoch", [0, 1, 7, 18])
def test_resuming_is_bit_for_bit_in_any_order(epoch, tmp_path):
    first = Run(1).build_tuner()
    first.go_on(epoch)
    saved = {
        name: through_a_file(getattr(first, name).state_dict()) for name in ("model", "optimizer", "priors", "tuner")
    }
    resumed = []
    for order in permutations(["priors", "build", "tuner"]):
        if order.index("build") < order.index("tuner"):
            resumed.append(run := Run(3))
            for name in ("model", "optimizer", *order):
                run.build_tuner() if name == "build" else getattr(run, name).load_state_dict(saved[name])
    resumed.append(run := Run(3).build_tuner())
    through_dcp([first.model, first.priors, first.tuner], [run.model, run.priors, run.tuner], tmp_path)
    run.optimizer.load_state_dict(through_a_file(first.optimizer.state_dict()))
    for run in resumed[:-1]:  # Optimizers keep the tensors that they load.
        run.optimizer.load_state_dict(through_a_file(saved["optimizer"]))
    end = first.go_on(20 - epoch)
    assert all(run.go_on(20 - epoch) == end for run in resumed)


def test_the_history_has_the_training_loss():
    model = nn.Linear(6, 3)
    x, y = torch.randn(200, 6), torch.randint(3, (200,))
    tuner = EvidenceTuner(attach(model, GaussianPrior(1), dataset_size=200), F.cross_entropy, [(x, y)], epochs=1)
    tuner.step()
    assert tuner.history[0]["loss"] == pytest.approx(F.cross_entropy(model(x), y).item(), rel=1e-5)


def test_a_pickled_tuner_goes_on():
    _, priors, data = small()
    tuner = EvidenceTuner(priors, F.mse_loss, [data.tensors], epochs=1)
    twin = pickle.loads(pickle.dumps(tuner))
    tuner.step(), twin.step()
    assert twin.history == tuner.history != []


def test_the_tuner_s_state_alone_brings_back_its_last_update():
    model, priors, data = small()
    tuner = EvidenceTuner(priors, F.mse_loss, [data.tensors], epochs=1)
    tuner.step()
    fresh = attach(model, GaussianPrior(1), dataset_size=600)
    EvidenceTuner(fresh, F.mse_loss, [data.tensors], epochs=1).load_state_dict(tuner.state_dict())
    assert fresh.summary() == priors.summary()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": (("2.weight",), ())}, "Nothing was loaded"),
        ({"kind": "Priors"}, "not the state of"),
        ({"format": 4}, "Upgrade"),
        ({"format": 1}, "incomplete"),
    ],
)
def test_a_foreign_state_changes_nothing(change, message):
    _, priors, data = small()
    tuner = EvidenceTuner(priors, F.mse_loss, [data.tensors], epochs=1)
    before = tuner.state_dict()
    with pytest.raises(ValueError, match=message):
        tuner.load_state_dict(before | {"epoch": 5} | change)
    assert tuner.state_dict() == before


@pytest.mark.parametrize(
    ("attaching", "tuning", "error", "message"),
    [
        ({}, {"loss_fn": nn.L1Loss()}, ValueError, "Hessian of zero"),
        ({}, {"loss_fn": nn.MSELoss(reduction="sum")}, ValueError, "reduction='sum'"),
        ({}, {"loss_fn": nn.MSELoss}, TypeError, "loss_fn must be a function"),
        ({"mse_noise": 1}, {"loss_fn": nn.PoissonNLLLoss()}, ValueError, "Leave mse_noise out"),
        ({"dataset_size": 200}, {}, ValueError, "dataset_size is 200, but the loader gives 600 targets"),
        ({"dataset_size": 601}, {}, ValueError, "dataset_size is 601"),
        ({"dataset_size": None, "prior": GaussianPrior(strength=1)}, {}, ValueError, "Pass dataset_size"),
        ({"prior": LaplacePrior(1), "on": WEIGHTS}, {}, ValueError, "no prior to tune"),
        ({"prior": GaussianPrior(torch.ones(1))}, {}, ValueError, "no prior to tune"),
        ({}, {"epochs": 0}, ValueError, "epochs must be"),
        ({}, {"loader": iter([])}, TypeError, "read many times"),
        ({}, {"loader": []}, ValueError, "gives 0 targets"),
        ({}, {"loader": [{"x": 0}]}, TypeError, "Pass forward"),
        ({}, {"forward": lambda m, b: (m(b[0]), b[1][:, :1])}, ValueError, "would broadcast"),
    ],
)
def test_early_errors_change_nothing(attaching, tuning, error, message):
    _, priors, data = small(**attaching)
    before = priors.summary()
    with pytest.raises(error, match=message):
        EvidenceTuner(priors, **{"loss_fn": F.mse_loss, "loader": DataLoader(data, 64), "epochs": 5} | tuning)
    assert priors.summary() == before
