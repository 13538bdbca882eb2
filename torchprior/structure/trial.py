"""Finds the sizes that a model's code fixes, by running smaller copies and comparing their traces with the model's.

A trace shows ``view(-1, 400)`` and ``view(len(x), -1)`` alike, and cannot tell where the 8 in ``x / 8`` came from.
"""

from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from torchprior.structure.families import Families
from torchprior.structure.moves import COPIES, MOVES
from torchprior.structure.tracing import Origin, Step, Trace, Value

# These arguments may follow the channels. The shapes of the results show whether they did.
_SIZES = {"size", "sizes", "shape", "repeats", "split_size", "split_sizes", "start", "end", "groups"}


def pin_fixed_sizes(families: Families, traces: list[Trace], run: Callable[[np.ndarray], Iterator[Trace]]) -> None:
    """Pin families until smaller copies do what the rules foresee. ``run`` traces a copy with some ids kept."""
    # With one channel left, code may rightly skip a move, such as the repeating of a single head.
    for choose, skipped in ((_all_but_some, COPIES), (_only_one, MOVES)):
        while members := families.members():
            gone = np.concatenate([choose(channels, index) for index, channels in enumerate(members)])
            kept = ~np.isin(families.channel, gone)
            for trace, trial in zip(traces, run(kept), strict=True):
                if fault := _first_fault(families, kept, trace, trial, skipped):
                    _blame(families, trace, fault)
                    break
            else:
                break


def _all_but_some(channels: np.ndarray, index: int) -> np.ndarray:
    """Return the channels to drop. Their numbers differ, so that one family's size cannot pass for another's."""
    return channels[: 1 + index % (len(channels) - 1)]


def _only_one(channels: np.ndarray, index: int) -> np.ndarray:
    return channels[1:]


def _first_fault(
    families: Families, kept: np.ndarray, trace: Trace, trial: Trace, skipped: Container[str]
) -> Step | None:
    def foreseen(value: Value) -> tuple[int, ...]:
        dims = zip(value.shape, families.flow[value], strict=True)
        return tuple(size if isinstance(dim, str) else int(kept[dim].sum()) for size, dim in dims)

    def compared(steps: list[Step]) -> list[Step]:
        weighted = [step for step in steps if any(Origin.WEIGHTS in each.origin for each in step.inputs)]
        return [step for step in weighted if step.name not in skipped]

    others = iter(compared(trial.steps))
    for step in compared(trace.steps):
        other = next(others, None)
        if other is None or _settings(step) != _settings(other):
            return step
        if [foreseen(each) for each in step.outputs] != [each.shape for each in other.outputs]:
            return step
    same_outputs = [each.shape for each in trace.outputs] == [each.shape for each in trial.outputs]
    return None if same_outputs and next(others, None) is None else trace.steps[-1]


def _settings(step: Step) -> str:
    def described(arg: Any) -> Any:
        if isinstance(arg, list):
            return [described(each) for each in arg]
        return arg.number if isinstance(arg, Value) else arg

    # As text, so that NaN equals itself.
    return repr([step.name, *(described(arg) for name, arg in step.args.items() if name not in _SIZES)])


def _blame(families: Families, trace: Trace, fault: Step) -> None:
    """Pin the free families that came last before the fault. If they were not the cause, the next trial goes on."""
    earlier = trace.steps[trace.steps.index(fault) :: -1]
    suspects = [[each for each in step.inputs if each.is_activation] for step in earlier]
    for values in [*suspects, *(step.inputs for step in earlier)]:
        if families.free_in(dims := [dim for each in values for dim in families.flow[each]]):
            return families.pin(dims, f"a size that is fixed at {fault}")
    families.pin(families.axes.values(), f"a size that is fixed at {fault}")
