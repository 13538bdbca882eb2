"""``torchprior train``: one run, its checkpoints and its results."""

import time
from functools import partial
from itertools import compress
from pathlib import Path

import torch
from tqdm import tqdm

import torchprior
from torchprior.experiments import UserError, building, coefficients, config_file, data, folders, train_figure
from torchprior.experiments.config import Config
from torchprior.experiments.training import Run

CHECKPOINT_SECONDS = 2.0  # An epoch ends with a checkpoint if the last one is this old.


def start(config: Config, name: str, out: Path | None, device: torch.device) -> None:
    run = _build(config, device)
    folder = folders.create(out, name)
    folders.write_text(folder / "config.toml", config_file.as_toml(config))
    _finish(run, folder)


def resume(folder: Path, config: Config | None, device: torch.device) -> None:
    """Go on from the last checkpoint. ``config``, if the user gave one again, must be the run's own."""
    if not (folder / "config.toml").is_file():
        raise UserError(f"{folder} is not a run's folder: it has no config.toml. Give --resume the folder.")
    if (folder / "metrics.json").exists():
        raise UserError(f"The run in {folder} has finished. To train again, leave out --resume.")
    saved = config_file.read(folder / "config.toml")
    if config not in (None, saved):
        raise UserError(f"The run in {folder} has another config. Resume it with no CONFIG and no --set.")
    run, path = _build(saved, device), folder / "checkpoint.pt"
    if path.exists():
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            written = state["format"], state["config"]
        except Exception as error:  # A damaged file can fail in any way.
            raise UserError(f"Cannot read {path} ({type(error).__name__}). Delete it to start the run again.") from None
        if written[0] != folders.FORMAT:
            raise UserError(f"{path} has format {written[0]}, and this release reads {folders.FORMAT}. Upgrade it.")
        if config_file.parse(written[1], path) != saved:
            raise UserError(f"{folder / 'config.toml'} has changed since the checkpoint. Undo that, or start anew.")
        run.load_state_dict(state)
    _finish(run, folder)


def _build(config: Config, device: torch.device) -> Run:
    return Run(config, data.load(config.data, config.seed, torch.float32, device))


def _finish(run: Run, folder: Path) -> None:
    try:
        with run.suitable_threads():
            _train(run, folder)
        _save(run, folder)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Go on with: torchprior train --resume {folder}") from None
    except folders.WriteError as error:
        raise UserError(f"{error} Put that right, and go on with: torchprior train --resume {folder}") from None
    if run.priors is not None:
        print(run.priors, end="\n\n")
    if table := coefficients.table(run):
        print(table, end="\n\n")
    if run.config.tuner.kind == "selection" and run.selects_inputs():
        read = run.model.get_parameter("0.weight").any(0).tolist()
        print(f"Selected inputs: {', '.join(compress(run.split.names, read)) or 'none'}", end="\n\n")
    print(", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in run.history[-1].items()))
    print(f"Saved in {folder}")


def _save(run: Run, folder: Path) -> None:
    models = {"weights.pt": run.model}
    if building.shrinks(run.config):
        models["shrunk.pt"] = torchprior.shrink(run.model, run.split.x[:1])
        print(*(_size(model) for model in models.values()), sep=" shrinks to ", end=".\n\n")
    for name, model in models.items():
        folders.write(folder / name, partial(torch.save, {key: w.cpu() for key, w in model.state_dict().items()}))
    folders.write(folder / "figure.png", train_figure.draw(run).savefig)
    results = {"final": run.history[-1], "standardisation": run.split.statistics, "epochs": run.history}
    results["coefficients"] = {each.name: each.fitted for each in coefficients.of(run)}
    # This file comes last, and marks the run as finished.
    folders.write_json(folder / "metrics.json", results | {"tuner": run.tuner.history if run.tuner else []})


def _size(model: torch.nn.Sequential) -> str:
    widths = [layer.out_features for layer in model if isinstance(layer, torch.nn.Linear)][:-1]
    return f"hidden = {widths} ({sum(param.numel() for param in model.parameters()):,} parameters)"


def _train(run: Run, folder: Path) -> None:
    epochs, saved_at = run.config.training.epochs, -float("inf")
    # disable=None keeps the bar off when the output is not a terminal.
    with tqdm(total=epochs, initial=len(run.history), unit="epoch", disable=None, leave=False) as bar:
        while len(run.history) < epochs:
            metrics = run.epoch()
            bar.set_postfix(train=metrics["train_loss"], test=metrics["test_loss"], refresh=False)
            bar.update()
            if len(run.history) == epochs or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                header = {"format": folders.FORMAT, "config": config_file.as_toml(run.config)}
                folders.write(folder / "checkpoint.pt", partial(torch.save, header | run.state_dict()))
                saved_at = time.monotonic()
