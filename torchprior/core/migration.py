"""Brings the priors' saved states from earlier formats to the present one."""

from collections.abc import Mapping
from typing import Any


def from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    # While a SparsityTuner steered, the multiplier acted on L1 alone and smooth_multiplier on all else.
    steering = state["smooth_multiplier"] is not None
    multiplier = state["smooth_multiplier"] if steering else state["multiplier"]
    gain = state["multiplier"] / multiplier if steering else 1.0
    parameters = {name: _term(saved, gain, steering) for name, saved in state["parameters"].items()}
    return {**state, "multiplier": multiplier, "names": tuple(parameters), "parameters": parameters}


def _term(saved: Mapping[str, Any], gain: float, steering: bool) -> dict[str, Any]:
    # A finished tuner left a factor on L1 that was huge for its zeros, and 0 for all other weights.
    holds = saved["factor"] is not None and not steering
    if saved["l1"] is not None:
        strength = saved["l1"] * (0.0 if holds else gain if saved["factor"] is None else gain * saved["factor"])
    else:
        strength = saved["weight"] if saved["l2"] is None else saved["l2"]
    return {
        **saved,
        "prior": (saved["prior"] + ("" if saved["dim"] is None else f"(dim={saved['dim']})"),),
        "settings": [{"strength": strength, "loc": saved["loc"], "l2": saved["l2"]}],
        "holds": holds,
        "held": saved["factor"] > 0 if holds else None,
    }
