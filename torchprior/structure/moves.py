"""Rules for the ops that only move numbers: views, transposes, slices and concatenation."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from torchprior.structure.flow import SINGLE, Dim, Flow, tiled
from torchprior.structure.sizes import head_counts
from torchprior.structure.tracing import Step


def _reshape(flow: Flow, step: Step) -> None:
    source, output = step.inputs[0], step.outputs[0]
    dims, result = flow[source], list[Dim]([SINGLE] * len(output.shape))
    if 0 in source.shape or math.prod(source.shape) != math.prod(output.shape):  # A view as another dtype.
        result = [flow.pin(dims, step)] * len(result)
    else:
        for merged, split in _runs(source.shape, output.shape):
            ids = _merge(flow, step, [dims[each] for each in merged], [source.shape[each] for each in merged])
            for index, dim in zip(split, _split(flow, step, ids, split), strict=True):
                result[index] = dim
    if step.name == "squeeze":  # It would also drop a dimension that had shrunk to one channel.
        named = np.atleast_1d(step.args.get("dim", range(len(dims))))
        flow.spares += [ids[:1] for each in named if dims and not isinstance(ids := dims[each], str)]
    flow[output] = result


def _runs(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Pair the shortest runs of dimensions that hold equally many elements. Those of size 1 are in no run."""
    old, new = ([index for index, size in enumerate(shape) if size > 1] for shape in (before, after))
    while old:
        merged, split = [old.pop(0)], [new.pop(0)]
        while excess := math.prod(before[each] for each in merged) - math.prod(after[each] for each in split):
            if excess > 0:
                split.append(new.pop(0))
            else:
                merged.append(old.pop(0))
        yield merged, split


def _merge(flow: Flow, step: Step, dims: list[Dim], sizes: list[int]) -> Dim:
    """Flatten dimensions into one. Only one of them can go on shrinking, and a layer's is preferred."""
    free = {index: dim for index, dim in enumerate(dims) if not isinstance(dim, str)}
    chosen = [index for index, ids in free.items() if ids[0] < flow.stored_count] or list(free)
    if len(chosen) != 1:
        return flow.pin(dims, step) if free else dims[0]
    (index,) = chosen
    ids = free.pop(index)
    flow.pin(free.values(), step)
    return ids if len(dims) == 1 else np.tile(ids.repeat(math.prod(sizes[index + 1 :])), math.prod(sizes[:index]))


def _split(flow: Flow, step: Step, ids: Dim, split: list[int]) -> list[Dim]:
    """Unflatten a dimension into the output's dimensions ``split``, of which one can go on shrinking."""
    if isinstance(ids, str) or len(split) == 1:
        return [ids] * len(split)
    grid = ids.reshape([step.outputs[0].shape[each] for each in split])
    varying = [index for index in range(grid.ndim) if np.diff(grid, axis=index).any()]
    chosen = varying[0] if len(varying) == 1 else _blocks(step, split)
    if chosen is None:
        return [flow.pin([ids], step)] * len(split)
    blocks = flow.blocks(np.moveaxis(grid, chosen, 0).ravel(), grid.shape[chosen])
    if len(varying) > 1 and "Attention" in type(step.module).__name__:
        flow.heads.append(ids)
    return [blocks if index == chosen else str(step) for index in range(len(split))]


def _blocks(step: Step, split: list[int]) -> int | None:
    """Find the dimension whose size can follow the layer's: a count of heads that we can set, or one given as -1."""
    shape = step.outputs[0].shape
    if step.name == "unflatten":
        asked = [0] * (step.args["dim"] % len(step.inputs[0].shape)) + step.args["sizes"]
    else:
        asked = step.args.get("size") or step.args.get("shape") or []
    outer = list(enumerate(split[:-1]))
    inferred = [index for index, dim in outer if asked[dim : dim + 1] == [-1]]
    heads = [index for index, dim in outer if shape[dim] in head_counts(step.module)]
    return max(inferred or heads, default=None)


def _permute(flow: Flow, step: Step) -> None:
    dims = flow[step.inputs[0]]
    order = step.args.get("dims", list(range(len(dims))))
    if step.name != "permute" and len(dims) > 1:
        first, second = step.args.get("dim0", 0), step.args.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    flow[step.outputs[0]] = [dims[each] for each in order]


def _expand(flow: Flow, step: Step) -> None:
    source, output = step.inputs[0], step.outputs[0]
    flow[output] = flow.broadcast([(source.shape, flow[source])], output.shape)


def _repeat(flow: Flow, step: Step) -> None:
    source, output = step.inputs[0], step.outputs[0]
    dims = [SINGLE] * (len(output.shape) - len(source.shape)) + flow[source]
    flow[output] = [
        flow.fresh(size) if size == times else tiled(dim, times)
        for dim, times, size in zip(dims, step.args["repeats"], output.shape, strict=True)
    ]


def _slice(flow: Flow, step: Step) -> None:
    dims, dim = flow[step.inputs[0]], step.args["dim"]
    whole, start = dims[dim], 0
    for output in step.outputs:
        if not isinstance(whole, str):
            if step.name == "slice":
                piece = whole[step.args["start"] : step.args["end"] : step.args["step"]]
            else:
                piece, start = whole[start : start + output.shape[dim]], start + output.shape[dim]
            flow.pieces.append((whole, piece, str(step)))
            dims[dim] = piece if len(piece) else str(step)
        flow[output] = dims


def _select(flow: Flow, step: Step) -> None:
    dims = flow[step.inputs[0]]
    flow.pin([dims.pop(step.args["dim"])], step)
    for output in step.outputs:
        flow[output] = dims


def _cat(flow: Flow, step: Step) -> None:
    output = step.outputs[0]
    dim = step.args["dim"] % len(output.shape)
    parts = [each for each in step.args["tensors"] if each.shape != (0,)] or step.args["tensors"]  # as cat skips them
    columns = list(zip(*(flow[each] for each in parts), strict=True))
    if step.name == "stack":
        result = [flow.join(*column) for column in columns]
        result.insert(dim, str(step))
    else:
        along = _chain(flow, columns[dim], [each.shape[dim] for each in parts])
        result = [along if index == dim else flow.join(*column) for index, column in enumerate(columns)]
    flow[output] = result


def _chain(flow: Flow, dims: Sequence[Dim], sizes: list[int]) -> Dim:
    if all(isinstance(dim, str) for dim in dims):
        return dims[0]
    parts = []
    for dim, size in zip(dims, sizes, strict=True):
        parts.append(flow.new_ids(size) if isinstance(dim, str) else dim)
        if isinstance(dim, str):
            flow.pin(parts[-1:], dim)
    return np.concatenate(parts)


def _same(flow: Flow, step: Step) -> None:
    flow[step.outputs[0]] = flow[step.inputs[0]]


# Whether these run at all depends on strides and dtypes.
COPIES = ("alias", "clone", "contiguous", "detach", "lift_fresh", "to", "_to_copy", "type_as")

MOVES: dict[str, Callable[[Flow, Step], None]] = {
    **dict.fromkeys(COPIES, _same),
    **dict.fromkeys(("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("permute", "transpose", "t"), _permute),
    **dict.fromkeys(("slice", "split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk"), _slice),
    **dict.fromkeys(("select", "unbind"), _select),
    **dict.fromkeys(("cat", "stack"), _cat),
    "expand": _expand,
    "repeat": _repeat,
}
