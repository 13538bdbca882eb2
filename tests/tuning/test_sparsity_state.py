import copy
import pickle

import pytest
import torch

from tests.problems import batches, flat, mlp
from tests.released.runs import STEPS, go_on
from tests.released.runs import build as build_as_released
from tests.released.test_released import FIRST
from tests.test_state import through_a_file, through_dcp
from tests.tuning.test_sparsity import LAPLACE, build, run
from torchprior import GroupLaplacePrior, LaplacePrior, SparsityTuner, attach

DATA = batches(80)
PRIORS = {
    "elements": lambda strength: LaplacePrior(strength=strength),
    "groups": lambda strength: GroupLaplacePrior(strength=strength, dim=1),
}


@pytest.mark.parametrize("way", ["file", "file, tuner first", "dcp"])
@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
@pytest.mark.parametrize("stop", [0, 1, 35, 60, 70])
def test_resuming_is_bit_for_bit(stop, prior, way, tmp_path):
    first, second = build(prior(0.01), 0.6, 80), build(prior(3), 0.6, 80, seed=1)
    run(first, DATA[:stop])
    pairs = list(zip(second, through_a_file([part.state_dict() for part in first]), strict=True))
    for part, state in {"file": pairs, "file, tuner first": pairs[::-1], "dcp": pairs[:2]}[way]:
        part.load_state_dict(state)
    if way == "dcp":
        through_dcp(first[2:], second[2:], tmp_path)
    assert torch.equal(run(first, DATA[stop:]), run(second, DATA[stop:])) and first[3].history == second[3].history


def test_a_saved_state_does_not_change_as_training_goes_on():
    first, second = build(steps=80), build(steps=80)
    run(first, DATA[:20])
    states = [*copy.deepcopy([part.state_dict() for part in first[:3]]), first[3].state_dict()]
    expected = run(first, DATA[20:])
    for part, state in zip(second, states, strict=True):
        part.load_state_dict(state)
    assert torch.equal(run(second, DATA[20:]), expected)


def test_a_pickled_run_goes_on():
    run(first := build(steps=80), DATA[:20])
    second = pickle.loads(pickle.dumps(first))
    second[2].bind(second[1])
    assert torch.equal(run(first, DATA[20:]), run(second, DATA[20:]))


@pytest.mark.parametrize("stop", [20, 35])
@pytest.mark.parametrize(("target", "steps"), [(0.4, 40), (0.8, 40), (0.8, 80), (0.6, 80), (0.6, 36)])
def test_a_state_goes_on_to_another_target_or_length(stop, target, steps):
    first, second = build(target=0.6), build(target=target, steps=steps)
    run(first, DATA[:stop])
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(old.state_dict())
    run(second, DATA[stop:steps])
    assert second[2].sparsity() == pytest.approx(target)


@pytest.mark.parametrize("target", [0.6, 38 / 45])
@pytest.mark.parametrize(("phase", "step"), [("steering", 30), ("cutting", 140), ("holding", 180)])
def test_a_format_1_state_takes_the_constructors_target(phase, step, target):
    parts, saved = build_as_released("sparsity"), torch.load(FIRST / "sparsity.pt", weights_only=True)[phase]
    parts["tuner"] = SparsityTuner(parts["priors"], target, steps=STEPS)
    for key, part in parts.items():
        part.load_state_dict(saved[key])
    go_on(parts, step, STEPS)
    assert parts["priors"].sparsity() == pytest.approx(target)


def test_zeros_are_held_though_the_priors_state_was_not_loaded():
    first, second = build(), build()
    run(first, DATA[:35])
    for index in (0, 1, 3):
        second[index].load_state_dict(first[index].state_dict())
    run(second, DATA[35:40])
    assert torch.equal(flat(first[0]) == 0, flat(second[0]) == 0)


def test_states_that_are_refused():
    run(parts := build(), DATA[:20])
    state = parts[3].state_dict()
    for tuner, given, message in [
        (build(steps=20)[3], state, "leaves none of steps=20"),
        (SparsityTuner(attach(mlp(), LAPLACE), 0.5, steps=40), state, "other sparse priors"),
        (build()[3], parts[2].state_dict(), "not the state of a SparsityTuner"),
        (build()[3], {key: value for key, value in state.items() if key != "share"}, "incomplete"),
    ]:
        with pytest.raises(ValueError, match=message):
            tuner.load_state_dict(given)
        assert tuner.history == [] and tuner.state_dict()["step"] == 0
