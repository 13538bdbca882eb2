"""Parameters that are spread over ranks as DTensors (FSDP2). A plain tensor passes through everything here."""

import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    # The module is slow to import, and no DTensor exists before it is imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def local_gradient(param: Any) -> Any:
    """Return this rank's part of the gradient, after placing the gradient as ``param`` is placed.

    Tensor parallelism leaves each rank a summand of a replicated parameter's gradient. A prior added to each
    summand would count once per rank.
    """
    if is_sharded(param.grad) and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    return local(param.grad)


def split_dims(param: Any) -> dict[int, int]:
    """Map each dimension of the mesh that splits ``param`` to the dimension of ``param`` that it splits."""
    if not is_sharded(param):
        return {}
    places = enumerate(param.placements)
    return {axis: p.dim for axis, p in places if hasattr(p, "dim") and param.device_mesh.size(axis) > 1}


def ranks_key(param: Any) -> Hashable:
    """Say over which ranks a sum over ``param`` must be added up: ``None`` if this rank holds it all."""
    axes = tuple(split_dims(param))
    return (param.device_mesh, axes) if axes else None


def summed(key: Any, value: Tensor) -> Tensor:
    """Add ``value`` up over the ranks of ``key``. Each rank keeps the gradient of its own part."""
    if key is None:
        return value
    mesh, axes = key
    total = value.detach().to(mesh.device_type, copy=True)
    for axis in axes:
        torch.distributed.all_reduce(total, group=mesh.get_group(axis))
    return total.to(value.device) + (value - value.detach()) if value.requires_grad else total.to(value.device)


def totals(parts: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Given (parameter, this rank's sums over it), return the whole sums, with one all-reduce per mesh."""
    results: list[Tensor] = []
    shared: dict[Hashable, list[int]] = {}
    for param, value in parts:
        if (key := ranks_key(param)) is not None:
            shared.setdefault(key, []).append(len(results))
        results.append(value)
    for key, rows in shared.items():
        for row, total in zip(rows, summed(key, torch.stack([results[row] for row in rows])), strict=True):
            results[row] = total
    return results


def own_part(value: Tensor, param: Any, shape: Sequence[int]) -> Tensor:
    """Return what this rank needs of ``value``, which broadcasts to ``shape`` and is split as ``param`` is."""
    if is_sharded(value):
        return local(value)
    if not split_dims(param):
        return value
    from torch.distributed.tensor import distribute_tensor

    whole = value.expand(shape).contiguous()
    return distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None).to_local()


def as_whole(part: Tensor, param: Any, shape: Sequence[int]) -> Tensor:
    """Undo :func:`own_part` without communication, by wrapping ``part`` as a DTensor."""
    if not is_sharded(param):
        return part
    stride = torch.empty(shape, device="meta").stride()
    mesh, places = param.device_mesh, param.placements
    return type(param).from_local(part.contiguous(), mesh, places, shape=torch.Size(shape), stride=stride)


def gathered(part: Tensor, param: Any, shape: Sequence[int]) -> Tensor:
    """Undo :func:`own_part` by fetching the other ranks' parts. All of them must call it."""
    whole: Any = as_whole(part, param, shape) if split_dims(param) else part
    return whole.full_tensor() if is_sharded(whole) else whole


def split_alike(value: Any, param: Any) -> bool:
    """Say whether :func:`own_part` can serve ``param`` from ``value``."""
    if not is_sharded(value):
        return True
    return is_sharded(param) and (value.device_mesh, value.placements) == (param.device_mesh, param.placements)
