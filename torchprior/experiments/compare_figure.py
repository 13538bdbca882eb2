"""The comparison's figure: a column of two panels for each problem."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchprior.experiments.comparison import Comparison

_COLOURS = {"no prior": "C3", "penalty()": "C0", "L1 in the loss": "C0", "bind": "limegreen", "weight_decay": "C1"}
_FLOOR = 1e-17  # stands for 0 on the logarithmic axis


def draw(results: list[Comparison]) -> Figure:
    figure = Figure((5 * len(results), 7.6), dpi=110, layout="constrained")
    for column, result in zip(figure.subfigures(1, len(results), squeeze=False)[0], results, strict=True):
        column.suptitle(result.title, fontweight="bold")
        top, bottom = column.subplots(2)
        if result.paths:
            _path(top, result.paths["gaussian"], "A Gaussian prior shrinks the weights")
            _path(bottom, result.paths["laplace"], "A bound Laplace prior selects them")
            continue
        if result.kind == "gaussian":
            _differences(top, result)
        else:
            top.bar_label(top.bar([way.name for way in result.ways], [way.zeros for way in result.ways]))
            top.set(title="Weights that are exactly zero")
        _overfitting(bottom, result)
    return figure


def _differences(ax: Axes, result: Comparison) -> None:
    for way in result.ways:
        if gaps := way.curves.get("difference"):
            label = "AdamW" if way.optimizer == "AdamW" else f"{way.name}, {way.optimizer}"
            # Ways that agree lie on top of each other, so those drawn first are wider.
            look = {"linewidth": 3.5 if way.name in ("penalty()", "no prior") else 1.5, "color": _COLOURS[way.name]}
            style = ":" if way.optimizer == "SGD" else "-"
            ax.semilogy(range(1, len(gaps) + 1), np.maximum(gaps, _FLOOR), style, label=label, **look)
    ax.set(xlabel="epoch", ylabel="largest difference from weight_decay", ylim=(_FLOOR / 3, 30))
    ax.set_title("The prior against weight_decay")
    ax.legend(loc="center", bbox_to_anchor=(0.5, 0.58), ncols=2, fontsize=9)


def _overfitting(ax: Axes, result: Comparison) -> None:
    bound = [way for way in result.ways if way.name == "bind"][-1]
    for way in result.ways:
        if way.optimizer == bound.optimizer and way.name in ("no prior", "bind"):
            name = "with the prior" if way is bound else way.name
            for key, style, part in (("test_loss", "-", "held out"), ("train_loss", "--", "training")):
                losses = way.curves[key]
                ax.plot(range(1, len(losses) + 1), losses, style, color=_COLOURS[way.name], label=f"{name}, {part}")
    top = 1.7 * max(way.held_out_loss for way in result.ways)
    ax.set(xlabel="epoch", ylabel="mean squared error" if result.regression else "cross-entropy", ylim=(-top / 50, top))
    ax.set_title(f"Overfitting, under {bound.optimizer}")
    ax.legend(loc="upper center", ncols=2, fontsize=9)


def _path(ax: Axes, path: dict[str, list], title: str) -> None:
    strengths, weights = np.array(path["strength"]), np.array(path["weights"])
    ax.axhline(0, color="0.6", linewidth=0.8)
    ax.semilogx(strengths, weights)
    ax.set(xlabel="strength", ylabel="weight", title=title)
    counts = ax.secondary_xaxis("top")
    counts.set_xticks(strengths[::4], (weights[::4] == 0).sum(1))
    counts.minorticks_off()
    counts.set_xlabel("exact zeros")
