"""The comparison's figure: a column of two panels for each problem."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.isotonic import isotonic_regression

from torchprior.experiments.comparison import Comparison

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers tell the lines apart in grey too.
_LOOKS = {
    "no prior": ("#D55E00", "D"),
    "penalty()": ("#000000", "s"),
    "bind": ("#0072B2", "o"),
    "weight_decay": ("#CC79A7", "^"),
}
_NAMES = 12  # at most, on a path
_MARKS = 5  # on each line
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
    ways = [way for way in result.ways if way.curves.get("difference")]
    for index, way in enumerate(ways):
        gaps, (colour, marker) = way.curves["difference"], _LOOKS[way.name]
        # Ways that agree lie on top of each other, so each has its marks at other epochs.
        marks = ((np.arange(_MARKS) + (index + 0.5) / len(ways)) * len(gaps) / _MARKS).astype(int).tolist()
        ax.semilogy(
            range(1, len(gaps) + 1),
            np.maximum(gaps, _FLOOR),
            linestyle=":" if way.optimizer == "SGD" else "-",
            linewidth=0.8,
            color=colour,
            marker=marker,
            markevery=marks,
            markerfacecolor="white" if way.optimizer == "SGD" else colour,
            label="AdamW" if way.optimizer == "AdamW" else f"{way.name}, {way.optimizer}",
        )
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
                ax.plot(range(1, len(losses) + 1), losses, style, color=_LOOKS[way.name][0], label=f"{name}, {part}")
    top = 1.7 * max(way.held_out_loss for way in result.ways)
    ax.set(xlabel="epoch", ylabel="mean squared error" if result.regression else "cross-entropy", ylim=(-top / 50, top))
    ax.set_title(f"Overfitting, under {bound.optimizer}")
    ax.legend(loc="upper center", ncols=2, fontsize=9)


def _path(ax: Axes, path: dict[str, list], title: str) -> None:
    strengths, weights = np.array(path["strength"]), np.array(path["weights"])
    ax.axhline(0, color="0.6", linewidth=0.8)
    ax.semilogx(strengths, weights, color=_LOOKS["bind"][0], linewidth=1)
    _name_lines(ax, strengths[-1], weights[-1], path["names"])
    ax.set(xlabel="strength", ylabel="standardised weight", title=title, xlim=(strengths[-1] / 2.5, strengths[0] * 1.2))
    counts = ax.secondary_xaxis("top")
    counts.set_xticks(strengths[::4], (weights[::4] == 0).sum(1))
    counts.minorticks_off()
    counts.set_xlabel("exact zeros")


def _name_lines(ax: Axes, strength: float, ends: np.ndarray, names: list[str]) -> None:
    """Name the lines that end furthest from 0, with the names moved apart so that none hides another."""
    named = np.argsort(-np.abs(ends))[:_NAMES]
    named, gap = named[np.argsort(ends[named])], np.ptp([*ends, 0]) / 16
    steps = gap * np.arange(len(named))
    heights = isotonic_regression(ends[named] - steps) + steps
    for index, height in zip(named, heights, strict=True):
        line = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.6, "relpos": (1, 0.5)}
        ax.annotate(
            names[index], (strength, ends[index]), (strength / 1.4, height), ha="right", va="center", arrowprops=line
        )
    ax.update_datalim([(strength, height) for height in heights])
