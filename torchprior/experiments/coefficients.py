"""A linear regression's coefficients by name, in the data's own units."""

from typing import NamedTuple

from torchprior.experiments.training import Run

MOST_SHOWN = 40  # inputs, in a table or a figure


class Coefficient(NamedTuple):
    name: str
    fitted: float  # the change in the target for one unit of the input
    true: float | None
    standardised: float  # the model's own weight


def of(run: Run) -> list[Coefficient]:
    """Return one for each input and then the intercept, or none unless the model is a linear regression."""
    if run.config.model.kind != "linear" or not run.split.regression:
        return []
    *weights, bias = run.weights().tolist()
    statistics: dict = run.split.statistics
    [mean], [spread], data = statistics["target_mean"], statistics["target_std"], run.config.data
    slopes = [w * spread / std for w, std in zip(weights, statistics["input_std"], strict=True)]
    intercept = mean + spread * bias - sum(a * b for a, b in zip(slopes, statistics["input_mean"], strict=True))
    truth = [*data.beta, 0.0] if data.name == "line" else [None] * (len(slopes) + 1)
    return list(map(Coefficient, [*run.split.names, "intercept"], [*slopes, intercept], truth, [*weights, bias]))


def largest(inputs: list[Coefficient]) -> list[Coefficient]:
    """Return, in their order, as many as can be shown: the true ones first, and then by size."""
    chosen = set(sorted(inputs, key=lambda each: (not each.true, -abs(each.standardised)))[:MOST_SHOWN])
    return [each for each in inputs if each in chosen]


def table(run: Run) -> str:
    """Return the lines that show the coefficients and the noise, or nothing."""
    if not (found := of(run)):
        return ""
    *inputs, intercept = found
    selects, knows = run.selects_inputs(), intercept.true is not None
    rows = [(c.name, c.fitted, c.true, "selected" if selects and c.fitted else "") for c in largest(inputs)]
    rows.append((intercept.name, intercept.fitted, intercept.true, ""))
    if run.priors is not None and (noise := run.priors.state_dict()["mse_noise"]):
        statistics: dict = run.split.statistics
        [spread], source = statistics["target_std"], "learned" if run.config.tuner.kind == "evidence" else "assumed"
        note = f"{source}: mse_noise {noise:.3g} times the target's spread, {spread:.3g}"
        rows.append(("noise", noise * spread, run.config.data.noise, note))
    lines = [f"  {'in own units':<14}{'fitted':>10}{'true' * knows:>8}"]
    lines += [f"  {name:<14}{fit:>10.4g}{f'{true:.4g}' if knows else '':>8}  {note}" for name, fit, true, note in rows]
    lines += [f"  and {len(inputs) - MOST_SHOWN} smaller coefficients"] * (len(inputs) > MOST_SHOWN)
    return "\n".join(line.rstrip() for line in lines)
