import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso

from torchprior import load_shrunk
from torchprior.experiments import building, config_file, data, train
from torchprior.experiments.cli import main
from torchprior.experiments.training import Run

SHIPPED = sorted(path.stem for path in (Path(__file__).parents[2] / "configs").glob("*.toml"))


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


@pytest.mark.parametrize("name", [name for name in SHIPPED if "mnist" not in name])
def test_shipped_configs_learn(cli, configs, name):
    assert "strength" in cli("train", configs / f"{name}.toml")
    folder = Path("runs", f"{name}-001")
    assert {p.name for p in folder.iterdir()} - ({"shrunk.pt"} if "shrink" in name else set()) == {
        "config.toml",
        "checkpoint.pt",
        "weights.pt",
        "figure.png",
        "metrics.json",
    }
    final = metrics(folder)["final"]
    assert final["test_accuracy"] > 0.92 if "test_accuracy" in final else final["test_loss"] < 0.8
    assert (final["sparsity"] > 0.1) == any(
        word in name for word in ("laplace", "elastic", "sparsity", "shrink", "selection")
    )
    assert bool(metrics(folder)["tuner"]) == (
        name in ("mlp-sparsity", "mlp-shrink", "mlp-evidence", "line", "line-selection")
    )


def test_the_saved_lasso_is_scikit_learns(cli, configs):
    cli("train", configs / "linear-laplace.toml", "--out", "run")
    config = config_file.read(Path("run/config.toml"))
    split = data.load(config.data, config.seed, torch.float64, torch.device("cpu"))
    expected = Lasso(0.7**2 / (60 * 0.1), tol=1e-10).fit(split.x, split.y).coef_
    found = torch.load("run/weights.pt", weights_only=True)["0.weight"][0].numpy()
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert ((found == 0) == (expected == 0)).all()


def test_the_shrunk_mlp_loads_and_has_a_tenth_of_the_multiplications(cli, configs):
    assert "hidden = [200, 200] (55,210 parameters) shrinks to" in cli(
        "train", configs / "mlp-shrink.toml", "--out", "run"
    )
    config = config_file.read(Path("run/config.toml"))
    split = data.load(config.data, config.seed, torch.float32, torch.device("cpu"))
    whole, small = (
        load_shrunk(building.model_for(config, split), torch.load(f"run/{name}.pt", weights_only=True))
        for name in ("weights", "shrunk")
    )
    torch.testing.assert_close(small(split.test_x), whole(split.test_x), atol=1e-3, rtol=0)
    sizes = [sum(layer.weight.numel() for layer in model[::2]) for model in (whole, small)]
    assert sizes[1] / sizes[0] == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.kind=linear", "an mlp with hidden units"),
        ("priors.kind=laplace", "needs a group-laplace prior"),
        ("priors.on=weights", 'with on = "channels"'),
        ("tuner.counting=flop", "Did you mean 'flops'"),
    ],
)
def test_a_shrinking_config_that_cannot_work_says_why(cli, configs, setting, message):
    cli("train", configs / "mlp-shrink.toml", "--set", setting, fails=message)


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_the_selected_inputs_are_named(cli, configs, model):
    network = [
        "priors.kind=group-laplace",
        "priors.dim=1",
        "priors.on=0.weight",
        "model.hidden=[8]",
        "data.train_size=300",
    ]
    settings = [f"--set={each}" for each in [f"model.kind={model}", *network * (model == "mlp")]]
    assert "Selected inputs: x3, x7, x14\n" in cli("train", configs / "line-selection.toml", *settings)


def test_coefficients_are_named_and_in_the_datas_own_units(cli, configs):
    printed = cli("train", configs / "linear-laplace.toml", "--out", "run")
    raw, found = load_diabetes(scaled=False), metrics("run")["coefficients"]
    assert list(found) == [*raw.feature_names, "intercept"]
    *slopes, intercept = found.values()
    split = data.load(config_file.read(Path("run/config.toml")).data, 0, torch.float64, torch.device("cpu"))
    rows = torch.randperm(len(raw.data), generator=torch.Generator().manual_seed(0))[:60]
    expected = Lasso(0.7**2 / (60 * 0.1), tol=1e-10).fit(split.x, split.y).predict(split.x)
    target = raw.target[rows]
    np.testing.assert_allclose(raw.data[rows] @ slopes + intercept, target.mean() + target.std() * expected, atol=0.05)
    marked = [line.split()[0] for line in printed.splitlines() if line.endswith("selected")]
    assert marked == [name for name in raw.feature_names if found[name]]


def test_a_line_shows_its_truth_beside_the_fit(cli, configs):
    printed = cli("train", configs / "line.toml", "--set", "data.train_size=1000", "--set", "training.epochs=20")
    rows = {words[0]: words[1:3] for words in map(str.split, printed.splitlines()) if words}
    for name, truth in {"x1": 2, "x2": -1, "x3": 0.5, "x8": 0, "intercept": 0, "noise": 1}.items():
        assert float(rows[name][1]) == truth and float(rows[name][0]) == pytest.approx(truth, abs=0.1)


@pytest.mark.parametrize(("command", "hidden", "threads"), [("train", 100, 1), ("compare", 100, 1), ("train", 5000, 2)])
def test_only_a_tiny_model_trains_on_one_thread(cli, configs, monkeypatch, request, command, hidden, threads):
    seen, epoch = set(), Run.epoch
    monkeypatch.setattr(Run, "epoch", lambda run: seen.add(torch.get_num_threads()) or epoch(run))
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    cli(command, configs / "mlp-gaussian.toml", "--set=training.epochs=1", f"--set=model.hidden=[{hidden}]")
    assert seen == {threads} and torch.get_num_threads() == 2


def test_runs_never_overwrite(cli, configs):
    command = "train", configs / "linear-gaussian.toml", "--set", "training.epochs=2", "--set", "priors=[]"
    cli(*command), cli(*command)
    assert metrics("runs/linear-gaussian-001") == metrics("runs/linear-gaussian-002")
    cli(*command, "--out", "runs/linear-gaussian-001", fails="never overwrites")
    cli("train", "--resume", "runs/linear-gaussian-001", fails="has finished")


@pytest.mark.parametrize("name", ["linear-gaussian", "line", "mlp-sparsity"])
def test_a_diverged_run_says_so(cli, configs, name):
    settings = "--set=training.optimizer=sgd", "--set=training.lr=1e6"
    cli("train", configs / f"{name}.toml", *settings, "--out", "run", fails="diverged")
    assert not Path("run/weights.pt").exists()


def interrupt(patch, owner, name, call):
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def wrapper(*arguments):
        result = original(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt
        return result

    patch.setattr(owner, name, wrapper)


@pytest.mark.parametrize("name", ["mlp-sparsity", "mlp-shrink", "mlp-evidence", "mlp-group-laplace", "line-selection"])
@pytest.mark.parametrize("during", [(Run, "evaluate", 1), (Run, "evaluate", 5), (torch, "save", 7)])
def test_resuming_after_ctrl_c_is_bit_for_bit(cli, configs, monkeypatch, name, during):
    command = "train", configs / f"{name}.toml", "--set", "training.epochs=10"
    monkeypatch.setattr(train, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(train.train_figure, "draw", lambda _: train.train_figure.Figure())
    cli(*command, "--out", "whole")
    with monkeypatch.context() as patch:
        interrupt(patch, *during)
        cli(*command, "--out", "cut", fails="torchprior train --resume cut")
    assert not list(Path("cut").glob("*.partial"))
    cli(*command, "--set", "seed=1", "--out", "cut", "--resume", fails="another config")
    cli(*command, "--out", "cut", "--resume")
    assert metrics("cut") == metrics("whole")


@pytest.mark.parametrize("name", ["checkpoint.pt", "weights.pt", "figure.png", "metrics.json"])
def test_a_full_disk_names_the_file_and_the_way_on(cli, configs, monkeypatch, name):
    def fsync(_):
        if Path("cut", f"{name}.partial").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = "train", configs / "linear-gaussian.toml", "--set", "training.epochs=3"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        message = f"cut/{name}: No space left on device. Put that right, and go on with: torchprior train --resume cut"
        cli(*command, "--out", "cut", fails=message)
    cli("train", "--resume", "cut")
    cli(*command, "--out", "whole")
    assert metrics("cut") == metrics("whole")


def test_resuming_after_a_kill(cli, configs):
    command = ["train", str(configs / "mlp-laplace.toml"), "--set", "training.epochs=150"]
    code = (
        "import sys; from torchprior.experiments.cli import main, torch; torch.set_num_threads(1); main(sys.argv[1:])"
    )
    with subprocess.Popen([sys.executable, "-c", code, *command, "--out", "cut"]) as process:
        while not Path("cut/checkpoint.pt").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    good, config = Path("cut/checkpoint.pt").read_bytes(), Path("cut/config.toml").read_text()
    Path("cut/checkpoint.pt").write_bytes(good[:1000])
    cli("train", "--resume", "cut", fails="Cannot read cut/checkpoint.pt")
    Path("cut/checkpoint.pt").write_bytes(good)
    Path("cut/config.toml").write_text(config.replace("[100]", "[50]"))
    cli("train", "--resume", "cut", fails="has changed")
    Path("cut/config.toml").write_text(config)
    cli("train", "--resume", "cut")
    cli(*command, "--out", "whole")
    assert metrics("cut") == metrics("whole")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("trian", "Did you mean 'train'?"),
        ("train", "needs a CONFIG"),
        ("train lin.toml", "There is no file lin.toml. Did you mean 'line.toml'?"),
        ("train .", "directory"),
        ("train line.toml --devise cpu", "Did you mean '--device'?"),
        ("train line.toml seed=1", "--set seed=1"),
        ("train line.toml --device gpu", "Cannot use --device gpu"),
        ("train line.toml --device cuda:99", "Cannot use --device"),
        ("train line.toml --out line.toml/run", "line.toml"),
        ("train --resume", "needs the one folder"),
        ("train --resume .", "not a run's folder"),
        ("compare --resume", "another command"),
        ("compare --set seed=1", "none was given"),
        ("compare line.toml", "no tuner"),
    ],
)
def test_commands_typed_wrongly(cli, configs, command, message):
    Path("line.toml").write_text((configs / "line.toml").read_text())
    cli(*command.split(), fails=message)


@pytest.mark.parametrize(
    ("command", "text"), [("--version", "torchprior 0."), ("--help", "compare"), ("train -h", "--resume")]
)
def test_help_and_version(capsys, command, text):
    with pytest.raises(SystemExit, match="0"):
        main(command.split())
    assert text in capsys.readouterr().out
