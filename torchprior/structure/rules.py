"""The table of ops that channels can pass, with the rules for those that work on each channel apart."""

from collections.abc import Callable

import numpy as np
import torch

from torchprior.structure.flow import Flow, tiled
from torchprior.structure.layers import LAYERS
from torchprior.structure.moves import MOVES
from torchprior.structure.tracing import Step, Trace

# Torch tags most elementwise ops as pointwise. These lack the tag in some release or form.
_ELEMENTWISE = """
    celu copy elu fill floor_divide gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid masked_fill
    mish _prelu_kernel relu rsub silu softplus softshrink threshold where zero empty_like full_like ones_like zeros_like
""".split()
DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "rrelu")
_NOISE = (*DROPOUTS, "bernoulli", "normal", "uniform", "rand_like", "randn_like")
_FACTORIES = "empty full ones zeros new_empty new_full new_ones new_zeros".split()

# Ops that mix the dimensions in their argument `dim` or `dims`, or else all.
_ALONG = """
    all amax amin any argmax argmin cumprod cumsum flip linalg_vector_norm log_softmax logsumexp max mean median min
    prod roll softmax _softmax sort std std_mean sum topk var var_mean
""".split()

# Ops that mix their last so many dimensions.
POOLS = {
    f"{kind}{count}d": count
    for kind in ("avg_pool", "max_pool", "adaptive_avg_pool", "adaptive_max_pool", "upsample_nearest")
    for count in (1, 2, 3)
}
POOLS |= {f"max_pool{count}d_with_indices": count for count in (1, 2, 3)}
POOLS |= {f"_upsample_nearest_exact{count}d": count for count in (1, 2, 3)}
POOLS |= {"upsample_linear1d": 1, "upsample_bilinear2d": 2, "upsample_bicubic2d": 2, "upsample_trilinear3d": 3}


def follow(flow: Flow, trace: Trace) -> None:
    """Apply to each step its op's rule. An op without one pins all that it touches."""
    for step in trace.steps:
        # In eval mode the outputs must stay the same, and a smaller tensor would draw other random numbers.
        if "out" in step.args or (step.name in _NOISE and not trace.training and _draws(step)):
            _unknown(flow, step)
        else:
            RULES.get(step.name, _elementwise if is_elementwise(step) else _unknown)(flow, step)
        if step.name in MOVES and step.name not in ("cat", "stack"):
            flow.pass_weight(step.inputs[0], step)
    flow.pin([dim for output in trace.outputs for dim in flow[output]], "the model's output")


def is_elementwise(step: Step) -> bool:
    return step.name in _ELEMENTWISE or torch.Tag.pointwise in getattr(step.func, "tags", ())


def _draws(step: Step) -> bool:
    return step.args.get("train", step.args.get("training", True)) and step.args.get("p") != 0


def _unknown(flow: Flow, step: Step) -> None:
    reason = flow.pin([dim for each in step.inputs for dim in flow[each]], step)
    for output in step.outputs:
        flow[output] = [reason] * len(output.shape)


def _elementwise(flow: Flow, step: Step) -> None:
    for output in step.outputs:
        flow[output] = flow.broadcast([(each.shape, flow[each]) for each in step.inputs], output.shape)
    if step.name in ("mul", "div") and not step.outputs[0].is_activation:  # a weight with a mask or a gain
        for factor in reversed(step.inputs[: 1 if step.name == "div" else 2]):
            if factor.shape == step.outputs[0].shape:
                flow.pass_weight(factor, step)


def _factory(flow: Flow, step: Step) -> None:
    flow[step.outputs[0]] = [flow.fresh(size) for size in step.outputs[0].shape]


def _mix(flow: Flow, step: Step, mixed: list[int]) -> None:
    """Pin the dimensions ``mixed`` of the first input and all of any other. The output may lack the former."""
    dims = flow[step.inputs[0]]
    mixed = [each % len(dims) for each in mixed] if dims else []
    reason = flow.pin([dims[each] for each in mixed] + [dim for each in step.inputs[1:] for dim in flow[each]], step)
    for output in step.outputs:
        if len(output.shape) == len(dims):
            flow[output] = [reason if index in mixed else dim for index, dim in enumerate(dims)]
        else:
            flow[output] = [dim for index, dim in enumerate(dims) if index not in mixed]


def _along(flow: Flow, step: Step) -> None:
    dim = step.args.get("dim", step.args.get("dims"))
    if "other" in step.args:  # the elementwise max and min
        _elementwise(flow, step)
    elif dim is None or dim == []:
        _unknown(flow, step)
    else:
        _mix(flow, step, np.atleast_1d(dim).tolist())


def _pool(flow: Flow, step: Step) -> None:
    _mix(flow, step, list(range(-POOLS[step.name], 0)))


def _pad(flow: Flow, step: Step) -> None:
    pad = step.args["pad"]
    _mix(flow, step, [-1 - index // 2 for index in range(len(pad)) if pad[index]])


def _layer_norm(flow: Flow, step: Step) -> None:
    _mix(flow, step, list(range(-len(step.args["normalized_shape"]), 0)))


def _group_norm(flow: Flow, step: Step) -> None:
    _mix(flow, step, list(range(1, len(step.inputs[0].shape))))


def _batch_norm(flow: Flow, step: Step) -> None:
    source, *vectors = step.inputs
    batch, channels, *space = flow[source]
    reason = flow.pin([batch, *space], step)
    channels = flow.join(channels, *(flow[each][0] for each in vectors))
    flow[step.outputs[0]] = [reason, channels, *[reason] * len(space)]


def _glu(flow: Flow, step: Step) -> None:
    dims, dim = flow[step.inputs[0]], step.args["dim"]
    if not isinstance(whole := dims[dim], str):
        dims[dim] = whole[: len(whole) // 2]
        flow.join(whole, tiled(dims[dim], 2))
    flow[step.outputs[0]] = dims


def _index(flow: Flow, step: Step) -> None:
    """Indices into neighbouring dimensions pin those, and leave the others as they are."""
    source, *indices = step.inputs
    dims, output = flow[source], step.outputs[0]
    if step.name == "index_select":
        places = [step.args["dim"] % len(dims)] if dims else []
    else:
        places = [place for place, index in enumerate(step.args["indices"]) if index is not None]
    if not places or places[-1] - places[0] >= len(places):
        return _unknown(flow, step)
    end = places[0] + sum(len(each.shape) if each.dtype in (torch.bool, torch.uint8) else 1 for each in indices)
    reason = flow.pin(dims[places[0] : end] + [dim for each in indices for dim in flow[each]], step)
    dims[places[0] : end] = [reason] * (len(output.shape) - len(dims) + end - places[0])
    flow[output] = dims


RULES: dict[str, Callable[[Flow, Step], None]] = {
    **MOVES,
    **LAYERS,
    **dict.fromkeys([*_ELEMENTWISE, *_NOISE], _elementwise),
    **dict.fromkeys(_FACTORIES, _factory),
    **dict.fromkeys(_ALONG, _along),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
    **dict.fromkeys(("layer_norm", "rms_norm"), _layer_norm),
    **dict.fromkeys(("batch_norm", "instance_norm"), _batch_norm),
    **dict.fromkeys(("index", "index_select"), _index),
    "glu": _glu,
    "group_norm": _group_norm,
}
