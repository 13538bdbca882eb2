"""The tuner in a user's hands: saved states, other tuners, mistakes and doubts."""

import copy
import pickle
import runpy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn import functional as F

from tests.curvature.models import MODELS, in_batches
from tests.tuning.evidence_runs import network
from tests.tuning.selection_runs import ADAM, INPUTS, Run, curved, linear, sparse_data
from torchprior import (
    WEIGHTS,
    EvidenceTuner,
    GaussianPrior,
    GroupLaplacePrior,
    LaplacePrior,
    SelectionTuner,
    SparsityTuner,
    attach,
)
from torchprior.curvature import budget
from torchprior.curvature.products import Jacobian

quietly = pytest.mark.filterwarnings("ignore:SelectionTuner")


@quietly
@pytest.mark.parametrize("make", [*MODELS, lambda: (nn.Linear(120, 1), *sparse_data(), F.mse_loss)])
def test_any_model_on_any_default_device(make):
    """The meta device stands in for an accelerator that is the default: its tensors mix with no others."""
    histories = []
    for device in ("cpu", "meta"):
        torch.manual_seed(0)
        model, x, y, loss_fn = make()
        priors, loader = attach(model, LaplacePrior(strength=1.0), on=WEIGHTS), in_batches(x, y, 16)
        priors.bind(optimizer := torch.optim.SGD(model.parameters(), 0.1))
        state = torch.get_rng_state()
        with torch.device(device):
            tuner = SelectionTuner(priors, loss_fn, loader, epochs=2)
            tuner.step()
            tuner.step()
        assert torch.equal(state, torch.get_rng_state()) and model.training and not optimizer.state
        assert all(param.grad is None for param in model.parameters())
        histories.append(tuner.history)
    assert histories[0] == histories[1] and "kept" in histories[0][-1]


@quietly
@pytest.mark.parametrize("stop", [7, 17])
@pytest.mark.parametrize("way", ["in order", "reversed", "checkpoint"])
def test_a_resumed_run_goes_on_bit_for_bit(tmp_path, stop, way):
    whole, first, second = curved(20).train(), curved(20).train(stop), curved(20)
    torch.save({name: part.state_dict() for name, part in first.parts().items()}, tmp_path / "run.pt")
    states = list(torch.load(tmp_path / "run.pt", weights_only=True).items())
    for name, state in {"in order": states, "reversed": states[::-1], "checkpoint": states[:3]}[way]:
        second.parts()[name].load_state_dict(state)
    if way == "checkpoint":
        dcp.save({"priors": first.priors, "tuner": first.tuner}, checkpoint_id=tmp_path / "dcp", no_dist=True)
        dcp.load({"priors": second.priors, "tuner": second.tuner}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    second.train(20 - stop)
    assert torch.equal(second.weight, whole.weight) and second.tuner.history == whole.tuner.history


@quietly
def test_a_state_from_a_longer_run_still_reaches_a_verdict():
    first, second = curved(200).train(100), curved(50)
    for name in ("model", "tuner"):
        second.parts()[name].load_state_dict(first.parts()[name].state_dict())
    assert second.train(1).kept == [0, 1, 2] and "kept" in second.tuner.history[-1]


def test_foreign_states_are_refused():
    x, y = sparse_data()
    state, run = linear(x, y).tuner.state_dict(), linear(x[:, :9], y, significance=0.01)
    before = copy.deepcopy(run.tuner.history)
    with pytest.raises(ValueError, match="other sparse priors"):
        run.tuner.load_state_dict(state)
    with pytest.raises(ValueError, match="already chosen, at a significance of 0.05"):
        run.tuner.load_state_dict(linear(x[:, :9], y).tuner.state_dict())
    with pytest.raises(ValueError, match="not the state of a SelectionTuner"):
        run.tuner.load_state_dict(run.priors.state_dict())
    assert run.tuner.history == before == pickle.loads(pickle.dumps(run.tuner)).history


def test_groups_across_tensors():
    class TwoPaths(nn.Module):
        def __init__(self):
            super().__init__()
            self.skip, self.deep = nn.Linear(15, 1), network(15, 12, 1)

        def forward(self, x):
            return self.skip(x) + self.deep(x)

    (x, y), model = curved().loader[0], TwoPaths()
    labels = torch.tensor([*range(14), -1])
    priors = attach(model, GroupLaplacePrior(strength=1.0, groups=labels), on=["skip.weight", "deep.0.weight"])
    run = Run(model, x, y, 200, priors=priors).train()
    assert run.kept == model.deep[0].weight.any(0).nonzero().flatten().tolist() == [0, 1, 2, 14]


def test_forgetting_step_warns():
    with pytest.warns(UserWarning, match=r"step\(\) has not been called for 11 optimizer steps"):
        run = curved(20).train(after_epoch=lambda: None)
    assert "has not chosen yet" in run.priors.summary()


@quietly
def test_a_step_for_each_batch_warns():
    run = curved(5).train()
    with pytest.warns(UserWarning, match="called over twice epochs=5"):
        run.train(6)


@quietly
def test_finish_chooses_after_early_stopping():
    run = curved().train(30)
    earlier = copy.deepcopy(run.model.state_dict())
    assert "has not chosen yet" in run.train(70).priors.summary()
    run.tuner.finish()
    assert run.kept == [0, 1, 2] and "has not chosen yet" not in run.priors.summary()
    run.model.load_state_dict(earlier)
    assert len(run.kept) > 3
    run.tuner.finish()
    assert run.kept == run.train(5).kept == [0, 1, 2]


def test_the_newer_tuner_takes_over():
    run = curved(20)
    SparsityTuner(run.priors, 0.5, steps=20).finish()
    with pytest.raises(RuntimeError, match="newer tuner has taken over"):
        run.tuner.step()
    older = SparsityTuner(run.priors, 0.9, steps=20)
    older.finish()
    run.tuner = SelectionTuner(run.priors, F.mse_loss, run.loader, epochs=20)
    with pytest.raises(RuntimeError, match="has taken over"):
        older.step()
    assert len(run.train(1).kept) > 3  # The older one's zeros are no longer held.


@pytest.mark.filterwarnings("ignore:EvidenceTuner tunes only")
def test_beside_an_evidence_tuner_and_a_multiplier():
    (x, y), model = curved().loader[0], network(15, 12, 1)
    priors = attach(model, GroupLaplacePrior(scale=1.0, dim=1), on="0.weight", dataset_size=300)
    run = Run(model, x, y, 200, priors=priors.add(GaussianPrior(1.0), on="2.weight"))
    evidence = EvidenceTuner(priors, F.mse_loss, run.loader, epochs=200)
    priors.multiplier = 0.01
    assert run.train(after_epoch=lambda: (evidence.step(), run.tuner.step())).kept == [0, 1, 2]
    assert priors.summary().count("SelectionTuner") == 0 and evidence.history


@pytest.mark.parametrize(
    ("make", "doubt"),
    [
        (lambda: curved(optimizer=partial(ADAM, lr=1e-4)), "the weights hardly moved"),
        (lambda: curved(1, batch=10), "the search had not converged"),
        (lambda: Run(nn.Linear(120, 1), *sparse_data(), 20, optimizer=partial(ADAM, lr=100)), "fit has not converged"),
        (lambda: Run(network(3, 64, 1), *sparse_data(20, 3), 200), "can fit the noise"),
    ],
)
def test_doubts_are_warned_of_and_recorded(make, doubt):
    with pytest.warns(UserWarning, match="SelectionTuner") as caught:
        run = make().train()
    assert any(doubt in str(each.message) for each in caught)
    assert doubt in run.priors.summary() and doubt in " ".join(run.tuner.history[-1]["doubts"])


def test_separable_classes_keep_their_inputs_and_warn():
    x = torch.randn(200, 30)
    with pytest.warns(UserWarning, match="can fit the noise"):
        assert linear(x, (x[:, :1] > x[:, 1:2]).float(), F.binary_cross_entropy_with_logits).kept == [0, 1]


@pytest.mark.parametrize("make", [curved, lambda epochs: Run(nn.Linear(120, 1), *sparse_data(), epochs)])
def test_a_diverged_model_gets_no_verdict(make):
    run = make(2)
    run.weight.data.fill_(torch.nan)
    with pytest.warns(UserWarning, match="not finite"):
        run.train()
    assert not run.tuner.history and "has not chosen yet" in run.priors.summary()


@quietly
def test_memory_does_not_grow_with_draws_times_parameters(monkeypatch):
    held, each_transposed = [], Jacobian.each_transposed

    def spy(self, cotangents):
        found = each_transposed(self, cotangents)
        held.append(sum(each.nbytes for each in found))
        return found

    monkeypatch.setattr(Jacobian, "each_transposed", spy)
    model = network(1000, 500, 1)
    Run(model, torch.randn(64, 1000), torch.randn(64, 1), 1).tuner.finish()
    assert max(held) <= budget.GRAPH_BYTES < sum(held) / 10


class Stream:
    def __iter__(self):
        yield sparse_data()


@pytest.mark.parametrize(
    ("prior", "options", "message"),
    [
        (GaussianPrior(strength=1.0), {}, "needs a sparse prior"),
        (INPUTS, {"significance": 5}, "chance between 0 and 1"),
        (INPUTS, {"epochs": 0}, "epochs must be a whole number"),
        (INPUTS, {"loss_fn": nn.MSELoss(reduction="sum")}, "reduction='mean'"),
        (INPUTS, {"loader": Stream()}, "Pass dataset_size"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(prior, options, message):
    priors = attach(nn.Linear(120, 1), prior, on=WEIGHTS)
    before = priors.summary()
    with pytest.raises(ValueError, match=message):
        SelectionTuner(priors, **{"loss_fn": F.mse_loss, "loader": [sparse_data()], "epochs": 5} | options)
    assert priors.summary() == before


def test_unbound_priors_are_refused():
    tuner = SelectionTuner(attach(nn.Linear(120, 1), INPUTS, on=WEIGHTS), F.mse_loss, [sparse_data()], epochs=5)
    with pytest.raises(RuntimeError, match=r"priors.bind\(optimizer\)"):
        tuner.step()


def test_the_script_names_real_inputs_only(pytestconfig):
    kept = runpy.run_path(str(pytestconfig.rootpath / "scripts/select_inputs.py"))["kept"]
    assert {"bmi", "s5"} <= set(kept) and not any(name.startswith("noise") for name in kept)
