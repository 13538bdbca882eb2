"""Rules for the ops that multiply and add: linear layers, convolutions, attention and recurrent layers."""

import math
from collections.abc import Callable

from torchprior.structure.flow import Dim, Flow, repeated, tiled
from torchprior.structure.tracing import Step, Value


def _product(flow: Flow, step: Step) -> None:
    """A linear layer or a product of matrices, with a bias or without."""
    output = step.outputs[0]
    if step.name == "linear":
        left, right, *bias = step.inputs
        inner, outer = -1, -2
    else:
        *bias, left, right = step.inputs
        inner, outer = (-2, -1) if len(right.shape) > 1 else (-1, -2)
    if flow.weight_name(left) and not flow.weight_name(right):
        flow.read(flow[right][inner], left, -1, step)
    else:
        flow.read(flow[left][-1], right, inner, step)
    matrix = [flow.make(each, dim) for each, dim in ((left, -2), (right, outer)) if len(each.shape) > 1]
    batch = output.shape[: len(output.shape) - len(matrix)]
    dims = flow.broadcast([(each.shape[:-2], flow[each][:-2]) for each in (left, right)], batch) + matrix
    flow[output] = flow.broadcast([(output.shape, dims), *((each.shape, flow[each]) for each in bias)], output.shape)
    if len(right.shape) > 1:  # FlopCounterMode leaves out products with a vector.
        flow.spend(step, 2 * math.prod(output.shape) * left.shape[-1], [*dims, flow[left][-1]])


def _convolution(flow: Flow, step: Step) -> None:
    source, weight, *bias = step.inputs
    output, groups, transposed = step.outputs[0], step.args["groups"], step.args["transposed"]
    batch, inputs, *space = flow[source]
    rows, columns, *kernel = flow[weight]
    reason = flow.pin(space + kernel, step)
    if groups == 1:
        flow.read(inputs, weight, int(not transposed), step)
        outputs = flow.make(weight, int(transposed))
    else:
        # A group's inputs and outputs go together, and only the layers after it count as their readers.
        flow.pin([columns], step)
        if transposed:
            flow.join(inputs, rows)
        blocks = flow.join(flow.blocks(inputs, groups), flow.blocks(rows, groups))
        outputs = repeated(blocks, output.shape[1] // groups)
    flow[output] = [batch, flow.join(outputs, *(flow[each][0] for each in bias)), *[reason] * len(space)]
    places = math.prod((source if transposed else output).shape[2:])
    flow.spend(step, 2 * source.shape[0] * places * math.prod(weight.shape), [batch, rows, columns])


def _attention(flow: Flow, step: Step) -> None:
    query, key, value, *mask = step.inputs
    output = step.outputs[0]
    operands = [(each.shape[:-2], flow[each][:-2]) for each in step.inputs]
    if step.args["enable_gqa"]:
        for index in (1, 2):
            shape, dims = operands[index]
            if shape[-1] > 1:  # A single head of keys broadcasts.
                times = query.shape[-3] // shape[-1]
                operands[index] = (*shape[:-1], query.shape[-3]), [*dims[:-1], repeated(dims[-1], times)]
    batch = flow.broadcast(operands, output.shape[:-2])
    reason = flow.pin([flow[value][-2], *(dim for each in (query, key, *mask) for dim in flow[each][-2:])], step)
    flow[output] = [*batch, reason, flow[value][-1]]
    scores = math.prod(output.shape[:-1]) * key.shape[-2]
    flow.spend(step, 2 * scores * query.shape[-1], batch)
    flow.spend(step, 2 * scores * value.shape[-1], [*batch, flow[value][-1]])


def _embedding(flow: Flow, step: Step) -> None:
    weight, indices = step.inputs
    flow.pin(flow[weight][:1], step)
    flow[step.outputs[0]] = [*flow[indices], flow.make(weight, 1)]


def _recurrent(flow: Flow, step: Step) -> None:
    """One size serves all the layers and directions of an RNN, so a unit goes from all of them at once."""
    source, params = step.inputs[0], step.args["params"]
    states = step.args["hx"] if step.name == "lstm" else [step.args["hx"]]
    directions, each = 1 + step.args["bidirectional"], 2 + 2 * step.args["has_biases"]
    *places, inputs = flow[source]
    reason = flow.pin(places + [dim for state in states for dim in flow[state][:-1]], step)
    units = flow.join(flow[params[1]][1], *(flow[state][-1] for state in states))
    if len(params) != each * directions * step.args["num_layers"]:  # An LSTM with projections.
        units = inputs = flow.pin([dim for value in step.inputs for dim in flow[value]], step)
    else:
        for start in range(0, len(params), each):
            below = inputs if start < each * directions else tiled(units, directions)
            _cell(flow, step, below, units, params[start : start + each])
    for weight in params:
        if len(weight.shape) == 2:
            flow.spend(step, 2 * math.prod(source.shape[:-1]) * math.prod(weight.shape), flow[weight])
    for output in step.outputs:
        last = tiled(units, directions) if output is step.outputs[0] else units
        flow[output] = [*[reason] * (len(output.shape) - 1), last]


def _cell(flow: Flow, step: Step, inputs: Dim, units: Dim, params: list[Value]) -> None:
    from_inputs, from_units = params[:2]
    flow.read(inputs, from_inputs, 1, step)
    flow.read(units, from_units, 1, step)
    flow.make(from_inputs, 0)
    gates = from_units.shape[0] // from_units.shape[1]
    flow.join(tiled(units, gates), *(flow[each][0] for each in params))


def _weight_norm(flow: Flow, step: Step) -> None:
    """Each row is divided by its own norm, which a column of zeros does not change."""
    direction, length = step.inputs
    dims = flow[direction]
    if step.args["dim"] == 0:
        flow.join(dims[0], flow[length][0])
        flow.pass_weight(direction, step)
    else:
        flow.pin(dims + flow[length], step)
    flow[step.outputs[0]] = dims


LAYERS: dict[str, Callable[[Flow, Step], None]] = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "addmm", "baddbmm"), _product),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    "convolution": _convolution,
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    "_weight_norm": _weight_norm,
}
