"""From a model and an example to its families of channels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import nn

from torchprior.structure.copying import named_tensors
from torchprior.structure.families import Families
from torchprior.structure.flow import Flow
from torchprior.structure.rules import RULES, follow
from torchprior.structure.sizes import rebuilt
from torchprior.structure.tracing import Example, Trace, trace
from torchprior.structure.trial import pin_fixed_sizes


class Analysis(NamedTuple):
    families: Families
    traces: list[Trace]  # in eval mode, and in training mode if the example serves for that


def analyse(model: nn.Module, example: Example) -> Analysis:
    tensors = named_tensors(model)
    traces = list(_traces(rebuilt(model, {}), example))
    if error := traces[0].error:
        raise ValueError(
            f"{type(model).__name__} cannot be traced on this example: {error}. Give the arguments of one call, and "
            "if a part of the model is at fault, pass the other parts on their own."
        ) from error
    if not traces[0].outputs:
        raise ValueError(f"{type(model).__name__} cannot be traced, because it returns no tensor.")
    traces = [each for each in traces if each.error is None]  # Training may need more arguments, such as targets.
    flow = Flow(tensors)
    for each in traces:
        follow(flow, each)
    _pin_rigid(flow, model)
    _pin_near_unreached(flow, model, traces)
    families = Families(flow, dict(model.named_parameters()))

    def run(kept: np.ndarray) -> Iterator[Trace]:
        return _traces(rebuilt(model, families.cut(tensors, kept)), example, len(traces))

    pin_fixed_sizes(families, traces, run)
    return Analysis(families, traces)


def _traces(model: nn.Module, example: Example, modes: int = 2) -> Iterator[Trace]:
    return (trace(model, example, training, RULES) for training in (False, True)[:modes])


def _pin_rigid(flow: Flow, model: nn.Module) -> None:
    """Pin the tensors that could not be used, or not reloaded, in another shape."""
    saved = set(model.state_dict(keep_vars=True).values())
    for name, tensor in named_tensors(model).items():
        if tensor not in saved:
            flow.pin(flow.stored[name], f"{name}, which is not in the state dict")
    for prefix, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):  # One embed_dim is the size of its inputs, heads and outputs.
            for name, _ in module.named_parameters(prefix):
                flow.pin(flow.stored.get(name, []), f"MultiheadAttention in {prefix or 'the model'}")


def _pin_near_unreached(flow: Flow, model: nn.Module, traces: list[Trace]) -> None:
    """Other arguments may reach a layer that the example does not. Pin what fits it where it would be called."""
    reached = {value.name for each in traces for step in each.steps for value in step.inputs}
    for name, param in model.named_parameters():
        if name not in reached:
            caller = name.rpartition(".")[0]
            while caller and not any(caller in each.seen for each in traces):
                caller = caller.rpartition(".")[0]
            dims = [dim for each in traces for value in each.seen.get(caller, []) for dim in flow[value]]
            fitting = [dim for dim in dims if not isinstance(dim, str) and len(dim) in param.shape[:2]]
            flow.pin(fitting, f"{name}, which the example does not reach")
