"""Finds the channels that no input can change, and the layers that could add them to a bias instead of reading them.

That a channel is constant on the example proves nothing. So the trace is replayed on *levels*: tensors that hold NaN
wherever the number may depend on the input. A tensor of which nothing is known has no level.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nan

from torchprior.structure.moves import COPIES, MOVES
from torchprior.structure.rules import DROPOUTS, POOLS, is_elementwise
from torchprior.structure.tracing import Step, Trace, Value

# Averaging a constant can change its last few bits, and differently from place to place.
_ROUNDING_STEPS = 8


class Fold(NamedTuple):
    """How a layer can do without reading its constant inputs."""

    levels: Tensor  # of its inputs, with NaN for those that it must read
    dim: int  # of its weight, along which they lie
    bias: str | None  # what takes their sum; None if they are all zero
    sign: int  # -1 if that is the running mean of the BatchNorm after it


class _Layer(NamedTuple):
    source: Value
    weight: str
    bias: str | None
    dim: int  # of the weight's inputs
    channel_dim: int  # of the source and the output
    groups: int = 1
    even: bool = True  # Each output sees the whole kernel, so constant inputs add the same everywhere.


def find_folds(traces: list[Trace], tensors: Mapping[str, Tensor]) -> dict[str, Fold]:
    """Return the folds by the name of the weight. Each holds for every use of that weight."""
    users: dict[Value | str, list[Step]] = defaultdict(list)
    inputs: dict[Step, Tensor] = {}
    for trace in traces:
        inputs |= _replay(trace, tensors)
        for step in trace.steps:
            for value in step.inputs:
                users[value.name or value].append(step)
    outputs = {value for trace in traces for value in trace.outputs}
    folds = {}
    for layer in filter(None, map(_layer, inputs)):
        steps = users[layer.weight]
        if layer.groups > 1 or any(step not in inputs for step in steps):
            continue
        levels = torch.stack([inputs[step] for step in steps])
        levels = levels[0].where((levels == levels[0]).all(0), nan)
        bias, sign = _bias(steps, users, outputs)
        if all(each and each.dim == layer.dim for each in map(_layer, steps)):
            folds[layer.weight] = Fold(levels if bias else _only_zeros(levels), layer.dim, bias, sign)
    return folds


def fold(tensors: dict[str, Tensor], name: str, how: Fold, unread: Tensor) -> None:
    """Replace the weight ``name`` and its bias in ``tensors``, so that it reads no constant input marked ``unread``."""
    chosen = (unread & ~how.levels.isnan()).nonzero().flatten()
    if how.bias is not None:
        columns = tensors[name].index_select(how.dim, chosen).transpose(1, how.dim).double()
        shift = torch.einsum("oi...,i->o", columns, how.levels[chosen].double())
        tensors[how.bias] = (tensors[how.bias] + how.sign * shift).to(tensors[how.bias].dtype)
    tensors[name] = tensors[name].index_fill(how.dim, chosen, 0)


def _bias(steps: list[Step], users: Mapping[Any, list[Step]], outputs: set[Value]) -> tuple[str | None, int]:
    """Find a vector that shifts the outputs of all these steps, and nothing else."""
    biases = {layer.bias if (layer := _layer(step)) else None for step in steps}
    if len(biases) == 1 and (bias := biases.pop()) and users[bias] == steps:
        return bias, 1
    norms = [user for step in steps for user in users[step.outputs[0]]]
    direct = all(step.outputs[0] not in outputs and _channels_second(step) for step in steps)
    if direct and norms and all(each.name == "batch_norm" and each.args["running_mean"] for each in norms):
        mean = norms[0].args["running_mean"].name
        if mean and users[mean] == norms:
            return mean, -1
    return None, 1


def _channels_second(step: Step) -> bool:
    return step.name == "convolution" or len(step.outputs[0].shape) == 2


def _layer(step: Step) -> _Layer | None:
    """Describe a step that applies a stored weight, and a stored bias if any."""
    args = step.args
    if step.name == "convolution":
        even = not args["transposed"] and not any(args["padding"])
        source, weight, bias = args["input"], args["weight"], args["bias"]
        form: tuple = (int(not args["transposed"]), 1, args["groups"], even)
    elif step.name == "linear":
        source, weight, bias, form = args["input"], args["weight"], args["bias"], (1, -1)
    elif step.name == "addmm" and args["alpha"] == args["beta"] == 1:
        source, weight, bias, form = args["mat1"], args["mat2"], args["self"], (0, -1)
    else:
        return None
    if not weight.name or len(weight.shape) < 2 or weight.overwritten:
        return None
    if bias and (not bias.name or bias.shape != (step.outputs[0].shape[form[1]],)):
        return None
    return _Layer(source, weight.name, bias and bias.name, *form)


def _replay(trace: Trace, tensors: Mapping[str, Tensor]) -> dict[Step, Tensor]:
    """Return, for each layer that has constant inputs, the level of each of its input channels."""
    levels: dict[Value, Tensor] = {}
    last_use = {value: step for step in trace.steps for value in step.inputs}
    inputs = {}
    for step in trace.steps:
        for value in step.inputs:
            # A gain or a shift is the same at every position, unlike a table of positions.
            if value.name and value.dtype.is_floating_point and sum(size > 1 for size in value.shape) <= 1:
                levels[value] = tensors[value.name]
            if value.overwritten:
                levels.pop(value, None)
        if layer := _layer(step):
            weight = tensors[layer.weight]
            known = weight.new_full([layer.source.shape[layer.channel_dim]], nan)
            if layer.source in levels:
                known = _per_channel(levels[layer.source], layer.channel_dim).to(weight)
                inputs[step] = known = known if layer.even else _only_zeros(known)
            results = [_spread(_through_layer(layer, known, tensors), step.outputs[0], layer.channel_dim)]
        elif step.name in ("batch_norm", "instance_norm"):
            results = [_through_norm(step, levels)]
        else:
            results = _through_op(step, levels) if any(each in levels for each in step.inputs) else []
        for output, level in zip(step.outputs, results, strict=False):
            if level is not None and output.dtype.is_floating_point:
                levels[output] = level
        for value in step.inputs:
            if last_use[value] is step:
                levels.pop(value, None)
    return inputs


def _through_layer(layer: _Layer, inputs: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    weight = tensors[layer.weight]
    weight = weight.reshape(layer.groups, len(weight) // layer.groups, weight.shape[1], -1).transpose(2, 1 + layer.dim)
    inputs = inputs.reshape(layer.groups, 1, -1)  # The weight is now by group, output, input and place in the kernel.
    varies = (weight.any(3) & inputs.isnan()).any(2).flatten()
    if varies.all():
        return weight.new_full(varies.shape, nan)
    sums = (weight.sum(3) * inputs.nan_to_num(0)).sum(2).flatten()
    return (sums + tensors[layer.bias] if layer.bias else sums).masked_fill(varies, nan)


def _through_norm(step: Step, levels: Mapping[Value, Tensor]) -> Tensor | None:
    names = ("input", "weight", "bias", "running_mean", "running_var")
    if any(step.args[name] and step.args[name] not in levels for name in names[1:]):
        return None
    source, gain, bias, mean, variance = (levels.get(step.args[name]) for name in names)
    result = None if gain is None else torch.full_like(gain, nan)
    own_statistics = step.args.get("training") or step.args.get("use_input_stats")
    if source is not None and mean is not None and variance is not None and not own_statistics:
        result = (_per_channel(source, 1) - mean) * (variance + step.args["eps"]).rsqrt()
    if result is None:
        return None
    if gain is not None:
        result = (result * gain).masked_fill(gain == 0, 0)
    return _spread(result if bias is None else result + bias, step.outputs[0], 1)


def _through_op(step: Step, levels: Mapping[Value, Tensor]) -> list[Any]:
    if step.name in COPIES or step.name in DROPOUTS[:-1]:
        return [levels[step.inputs[0]].to(step.outputs[0].dtype)] if step.inputs[0] in levels else []
    # These give a constant channel a value that depends on the position, or on the input's size.
    uneven = step.name == "sum" or (
        step.name in ("pad", "constant_pad_nd") and step.args.get("mode") in (None, "constant")
    )
    uneven |= step.name.startswith("avg_pool") and bool(any(step.args["padding"]) or step.args.get("divisor_override"))
    passes = (
        step.name in MOVES or step.name in POOLS or step.name in ("mean", "amax", "amin", "max", "min", "pad", "glu")
    )
    if not (passes or uneven or is_elementwise(step)) or not all(each.dtype.is_floating_point for each in step.inputs):
        return []
    if step.name.endswith("_like") or "out" in step.args or (step.args.get("value") and uneven):
        return []
    device = next(levels[each].device for each in step.inputs if each in levels)

    def level(arg: Any) -> Any:
        if isinstance(arg, list):
            return [level(each) for each in arg]
        if not isinstance(arg, Value):
            return arg
        if arg not in levels:
            return torch.full(arg.shape, nan if arg.number is None else arg.number, dtype=arg.dtype, device=device)
        return (_only_zeros(levels[arg]) if uneven else levels[arg]).clone(memory_format=torch.contiguous_format)

    args = {name: level(arg) for name, arg in step.args.items()}
    operands = [each for each in args.values() if isinstance(each, Tensor)] if is_elementwise(step) else []
    unknown, zero = [each.isnan() for each in operands], [each == 0 for each in operands if step.name == "mul"]
    result = step.func(**args)
    if not isinstance(result, Tensor):
        return list(result)
    if result.is_floating_point():
        for mask, fill in [*((each, nan) for each in unknown), *((each, 0) for each in zero)]:
            result = result.masked_fill(mask, fill)
    return [None if result.isnan().all() else result]


def _per_channel(level: Tensor, dim: int) -> Tensor:
    """Return each channel's one finite value, or NaN."""
    rows = level.movedim(dim, 0).reshape(level.shape[dim], -1)
    low, high = rows.amin(1), rows.amax(1)
    return high.where(high - low <= _ROUNDING_STEPS * torch.finfo(level.dtype).eps * low.abs(), nan)


def _spread(vector: Tensor, value: Value, dim: int) -> Tensor | None:
    shape = [-1 if index == dim % len(value.shape) else 1 for index in range(len(value.shape))]
    return None if vector.isnan().all() else vector.to(value.dtype).reshape(shape).expand(value.shape)


def _only_zeros(level: Tensor) -> Tensor:
    return level.where(level == 0, nan)
