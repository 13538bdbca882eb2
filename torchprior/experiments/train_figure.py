"""One run's figure: learning curves, coefficients or the weights under each prior's density, and what a tuner did."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import torchprior
from torchprior.experiments import building, coefficients
from torchprior.experiments.training import AnyTuner, Run

MOST_PRIORS = 3  # panels
BLUE, ORANGE = "#0072B2", "#E69F00"


def draw(run: Run) -> Figure:
    priors: dict[tuple, list[str]] = {}
    for name, saved in building.strengths_of(run.priors).items():
        kind, _, dim = saved["kind"].removesuffix(")").partition("(dim=")
        if isinstance(saved["strength"], torch.Tensor):  # With a strength for each group, no one density fits.
            saved["strength"], dim = 0.0, "1" if "groups" in kind else dim
        strengths = (None, saved["strength"]) if kind == "GaussianPrior" else (saved["strength"], saved["l2"])
        priors.setdefault((saved["loc"], *strengths, int(dim) if dim else None), []).append(name)
    shown = list(priors.items())[:MOST_PRIORS] or [((0.0, None, None, None), list(run.model.state_dict()))]
    if found := coefficients.of(run):
        shown = shown[:1]
    panels = 1 + len(shown) + (run.tuner is not None)
    figure = Figure((4.6 * panels, 3.8), dpi=120, layout="constrained")
    axes = figure.subplots(1, panels)
    _curves(axes[0], run)
    for ax, (strengths, names) in zip(axes[1:], shown, strict=False):
        if found:
            _coefficients(ax, run, coefficients.largest(found[:-1]))
        else:
            _weights(ax, run, names, *strengths)
    if run.tuner is not None:
        _tuned(axes[-1], run.tuner, run.config.tuner.counting or "zeros")
    return figure


def _curves(ax: Axes, run: Run) -> None:
    epochs = [row["epoch"] for row in run.history]
    for key, label in (("train_loss", "training"), ("test_loss", "held out")):
        ax.plot(epochs, [row[key] for row in run.history], label=label, marker="." if len(epochs) < 30 else "")
    loss = "mean squared error" if run.split.regression else "cross-entropy"
    ax.set(xlabel="epoch", ylabel=loss, yscale="log", title=f"{run.config.model.kind} on {run.config.data.name}")
    ax.legend()


def _coefficients(ax: Axes, run: Run, shown: list[coefficients.Coefficient]) -> None:
    """Draw the model's own weights, since those in the data's units cannot be compared."""
    names, weights = [each.name for each in shown], [each.standardised for each in shown]
    bars = ax.barh(names, weights, color=BLUE, label="fitted")
    ax.bar_label(bars, ["" if weight else "exactly 0" for weight in weights], padding=8, color="0.4", fontsize=8)
    if shown[0].true is not None:
        statistics: dict = run.split.statistics
        factors = dict(zip(run.split.names, np.divide(statistics["input_std"], statistics["target_std"]), strict=True))
        ax.plot([each.true * factors[each.name] for each in shown], names, "D", color=ORANGE, label="true")
        ax.legend(loc="lower right")
    ax.axvline(0, color="0.6", linewidth=0.8)
    ax.invert_yaxis()
    ax.tick_params("y", labelsize=min(10, 200 / len(shown)))
    ax.set(xlabel="standardised weight", title="Coefficients")


def _weights(ax: Axes, run: Run, names: list[str], loc: float, l1: Any, l2: Any, dim: int | None) -> None:
    tensors = [run.model.get_parameter(name).detach().cpu().double() for name in names]
    groups = [] if dim is None else [t.movedim(dim, 0).reshape(t.shape[dim], -1) for t in tensors]
    values = torch.cat([group.norm(dim=1) for group in groups] or [tensor.flatten() for tensor in tensors])
    reach = 1.2 * (values - loc).abs().max().item() or 1.0
    low, high, many = 0 if groups else loc - reach, loc + reach, len(values) > 100
    heights = ax.hist(values, 41 if many else 15, range=(low, high), density=True, color="0.7", label="trained")[0]
    if run.priors is not None and (l1 or l2):
        noise = run.priors.state_dict()["mse_noise"]
        unit = (1 if noise is None else 2 * noise**2) / len(run.split.y)
        grid, label = torch.linspace(low, high, 401, dtype=torch.float64), "the prior's density"
        if groups:  # The norm of a group of n weights is gamma-distributed, with shape n.
            laws = [torch.distributions.Gamma(group.shape[1], l1 / unit) for group in groups]
            parts = [len(group) * law.log_prob(grid).exp() for group, law in zip(groups, laws, strict=True)]
            density, label = torch.stack(parts).sum(0) / len(values), f"{label} (mean {laws[0].mean:.3g})"
        else:
            density = _prior(loc, l1, l2, unit).log_prob(grid).exp()
        ax.plot(grid, density, color=BLUE, label=label)
    if many:
        shown = np.asarray(heights)[np.asarray(heights) > 0]
        ax.set(yscale="log", ylim=(shown.min() / 3, shown.max() * 10))
    else:
        ax.margins(y=0.3)
    title = ", ".join(names[:2]) + (", ..." if len(names) > 2 else "")
    title += f": {(values.float() == loc).double().mean():.1%} zeros" if l1 is not None else ""
    ax.set(xlabel="norm of a group" if groups else "weight", ylabel="density", title=title)
    ax.legend()


def _prior(loc: float, l1: float | None, l2: float | None, unit: float) -> torchprior.Prior:
    laplace = torchprior.LaplacePrior(unit / l1, loc=loc) if l1 else None
    gaussian = torchprior.GaussianPrior((unit / l2) ** 0.5, loc=loc) if l2 else None
    prior = torchprior.ElasticNetPrior(laplace, gaussian) if laplace and gaussian else laplace or gaussian
    assert prior is not None
    return prior


def _tuned(ax: Axes, tuner: AnyTuner, counting: str) -> None:
    history: list[dict[str, Any]] = tuner.history
    if isinstance(tuner, torchprior.EvidenceTuner):
        epochs = [row["epoch"] for row in history]
        for name in history[0]["scale"] if history else ():
            ax.plot(epochs, [row["scale"][name] for row in history], "o-", label=f"scale ({name}, ...)")
        if history and history[0]["mse_noise"]:
            ax.plot(epochs, [row["mse_noise"] for row in history], "s-", label="mse_noise")
        ax.margins(y=1)
        ax.set(xlabel="epoch", ylim=(0, None), title="What the evidence chose")
    elif isinstance(tuner, torchprior.SelectionTuner):
        kept = history[-1].get("kept", ()) if history else ()
        ax.bar(range(len(kept)), [row["score"] for row in kept], color=BLUE, label="score")
        ax.plot([row["threshold"] for row in kept], "_", markersize=20, color=ORANGE, label="threshold")
        ax.set(xticks=[], xlabel="weights or groups kept", ylabel="standard deviations", title="Above the noise")
    else:
        steps = [row["step"] for row in history]
        ax.plot(steps, [row["goal"] for row in history], "--", color="0.5", label="goal")
        ax.plot(steps, [row["sparsity"] for row in history], label="reached")
        ax.set(
            xlabel="step",
            ylabel="share of zeros" if counting == "zeros" else f"share of the {counting} removed",
            title="The way to the target",
        )
        twin = ax.twinx()
        twin.semilogy(steps, [row["multiplier"] for row in history], color="C1")
        twin.set_ylabel("multiplier", color="C1")
    ax.legend(loc="lower right")
