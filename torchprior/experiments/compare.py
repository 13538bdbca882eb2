"""``torchprior compare``: the built-in problems, the table and the verdict."""

from dataclasses import asdict
from pathlib import Path

import torch
from tqdm import tqdm

from torchprior.experiments import UserError, compare_figure, folders
from torchprior.experiments.comparison import Comparison, compare
from torchprior.experiments.config import Config, Data, Model, PriorConfig, Training

# Few examples, so that maximum likelihood overfits.
_DIABETES = Data("diabetes", train_size=20)
_FULL_BATCH = Training(lr=0.05, epochs=600, batch_size=20, mse_noise=0.7)
BUILT_IN = [
    Config(data=_DIABETES, training=_FULL_BATCH, priors=[PriorConfig("gaussian", scale=0.15)]),
    Config(
        data=Data("digits", train_size=100),
        model=Model("mlp", [64]),
        training=Training(lr=0.05, epochs=200, batch_size=50),
        priors=[PriorConfig("gaussian", scale=1.5)],
    ),
    Config(data=_DIABETES, training=_FULL_BATCH, priors=[PriorConfig("laplace", scale=0.15)]),
]


def run(config: Config | None, out: Path | None, device: torch.device) -> None:
    folders.check_free(out)
    configs = tqdm(BUILT_IN if config is None else [config], unit="model", disable=None, leave=False)
    results = [compare(each, device, converges=config is None) for each in configs]
    folder = folders.create(out, "compare")
    failed = [(result, way) for result in results for way in result.ways if way.fails]
    folders.write_json(folder / "compare.json", {"passed": not failed, "comparisons": list(map(asdict, results))})
    folders.write(folder / "compare.png", compare_figure.draw(results).savefig)
    print(_table(results))
    print(f"\nSaved compare.json and compare.png in {folder}")
    if failed:
        result, way = failed[0]
        raise UserError(
            f"An equivalence failed: {result.title}, {way.name} is off by {way.difference:.1e}. "
            "If the figure shows rounding errors that grow, training is unstable: lower training.lr."
        )


def _table(results: list[Comparison]) -> str:
    lines = []
    for result in results:
        lines.append(f"\n{result.title}: {result.prior}")
        lines += [f"  {result.working}"] if result.working else []
        lines.append(f"\n  {'optimizer':<10}{'way':<16}{'held-out loss':>14}{'zeros':>8}{'difference':>12}")
        for way in result.ways:
            gap = "-" if way.difference is None else f"{way.difference:.0e}"
            zeros = way.zeros if result.kind == "laplace" else ""
            verdict = "FAILED" if way.fails else "same" if way.limit else ""
            verdict = "not this prior" if (way.optimizer, way.name) == ("AdamW", "weight_decay") else verdict
            lines.append(f"  {way.optimizer:<10}{way.name:<16}{way.held_out_loss:>14.4f}{zeros:>8}{gap:>12}  {verdict}")
        if result.coefficients:
            bound = [way for way in result.ways if way.name == "bind"][-1]
            lines += [f"\n  The coefficients of {bound.optimizer}, bind:", result.coefficients]
    lines.append("\nThe difference is the largest in any weight, from the weight_decay run or from scikit-learn.")
    return "\n".join(line.rstrip() for line in lines).lstrip()
