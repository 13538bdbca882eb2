"""What a release has stored goes on in this one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.nn.functional import mse_loss

from tests.problems import assert_same_weights
from tests.released.runs import DATA, FOLDERS, RUNS, STEPS, build, go_on, read_posterior
from torchprior import load_posterior
from torchprior.experiments.cli import main

FIRST, *LATER = sorted(Path(__file__).parent.glob("*.*.*[0-9]"))


@pytest.fixture(params=[FIRST, *LATER], ids=lambda folder: folder.name)
def release(request):
    return request.param


def resumed(release, name, phase, backwards=False):
    """Load a checkpoint into objects that were built with other weights and strengths."""
    kept, parts = torch.load(release / f"{name}.pt", weights_only=True), build(name, seed=1, factor=3)
    for key in reversed(parts) if backwards else parts:
        parts[key].load_state_dict(kept[phase][key])
    return parts, RUNS[name][1][phase], kept


@pytest.mark.parametrize("phase", RUNS["priors"][1])
def test_priors_go_on_to_the_weights_that_the_release_reached(release, phase):
    parts, step, kept = resumed(release, "priors", phase)
    assert parts["priors"].penalty().item() == pytest.approx(kept[phase]["penalty"])
    assert_same_weights(go_on(parts, step, STEPS), kept["end"], 1e-6)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("phase", RUNS["sparsity"][1])
@pytest.mark.parametrize(("name", "units", "kept_units"), [("sparsity", 45, 9), ("group-sparsity", 11, 4)])
def test_a_sparsity_tuner_goes_on_to_its_target(release, name, units, kept_units, phase, backwards):
    parts, step, kept = resumed(release, name, phase, backwards)
    model, priors = parts["model"], parts["priors"]
    assert parts["tuner"].history == list(kept[phase]["tuner"]["history"])
    before = priors.masks()
    go_on(parts, step, STEPS)
    masks = torch.cat([(mask.any(0) if "group" in name else mask).flatten() for mask in priors.masks().values()])
    assert (len(masks), masks.sum()) == (units, kept_units) and priors.multiplier == 2
    if phase == "holding":
        assert all(torch.equal(mask, before[key]) for key, mask in priors.masks().items())
    x, y = map(torch.cat, zip(*DATA, strict=True))
    loss = mse_loss(model(x), y)
    torch.nn.utils.vector_to_parameters(kept["end"], model.parameters())
    assert loss < 1.25 * mse_loss(model(x), y)  # what the release itself reached


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("phase", RUNS["evidence"][1])
def test_an_evidence_tuner_goes_on_to_the_noise(release, phase, backwards):
    parts, step, kept = resumed(release, "evidence", phase, backwards)
    history = list(kept[phase]["tuner"]["history"])
    assert parts["priors"].penalty().item() == pytest.approx(kept[phase]["penalty"])
    end = go_on(parts, step, STEPS)
    assert parts["tuner"].history[: len(history)] == history
    assert parts["tuner"].history[-1]["mse_noise"] == pytest.approx(0.3, rel=0.15)
    if phase == "settling":
        assert_same_weights(end, kept["end"], 1e-6)


@pytest.mark.filterwarnings("ignore:SelectionTuner")
@pytest.mark.parametrize("release", LATER, ids=lambda folder: folder.name)
@pytest.mark.parametrize(("name", "phase"), [(n, p) for n in ("pattern", "channels", "selection") for p in RUNS[n][1]])
def test_the_later_tuners_go_on_to_as_many_zeros(release, name, phase):
    parts, step, kept = resumed(release, name, phase)
    assert parts["priors"].penalty().item() == pytest.approx(kept[phase]["penalty"])
    assert parts["tuner"].history == list(kept[phase]["tuner"]["history"])
    end = go_on(parts, step, STEPS)
    assert (end == 0).sum() == (kept["end"] == 0).sum() > 0
    if phase == "holding":
        assert_same_weights(end, kept["end"], 1e-6)


@pytest.mark.parametrize("release", LATER, ids=lambda folder: folder.name)
def test_a_posterior_means_what_it_did(release):
    for state, readings in torch.load(release / "posteriors.pt", weights_only=True).values():
        torch.testing.assert_close(read_posterior(load_posterior(state)), readings)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_once_it_is_one_file(tmp_path):
    """The changelog gives this step."""
    parts, step, kept = resumed(FIRST, "priors", "bound")
    dcp.save(kept["bound"]["priors"], checkpoint_id=tmp_path / "folder")
    parts["priors"].load_state_dict(kept["fresh"]["priors"])
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "file.pt")
    parts["priors"].load_state_dict(torch.load(tmp_path / "file.pt", weights_only=True))
    assert_same_weights(go_on(parts, step, STEPS), kept["end"], 1e-6)


@pytest.mark.parametrize("name", FOLDERS)
def test_an_interrupted_run_finishes(release, tmp_path, name):
    folder = shutil.copytree(release / name, tmp_path / name)
    earlier = torch.load(folder / "checkpoint.pt", weights_only=True)["history"]
    assert main(["train", "--resume", str(folder)]) == 0
    epochs = json.loads((folder / "metrics.json").read_text())["epochs"]
    assert len(epochs) == 40 and epochs[:20] == earlier and epochs[-1]["test_accuracy"] > 0.9
    if name == "mlp-sparsity":
        assert epochs[-1]["sparsity"] == pytest.approx(0.7, abs=0.001)
