"""Copies of models and examples, so that nothing that we run or resize belongs to the user."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

from torchprior.model import sharding
from torchprior.model.computed import computed_by

T = TypeVar("T")


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def twin(model: nn.Module) -> nn.Module:
    """Copy a model, less the wrappers of DDP and ``torch.compile``. Its tensors are new objects on the same memory."""
    refuse_unsupported(model)
    memo: dict[int, Any] = {id(each): each.detach() for each in model.buffers()}
    memo |= {id(each): nn.Parameter(each.detach(), each.requires_grad) for each in model.parameters()}
    for module in model.modules():
        for each in tree_leaves(vars(module)):
            if isinstance(each, Tensor) and not each.is_leaf:  # deepcopy refuses these, and prune leaves one.
                memo[id(each)] = each.detach().clone()
    try:
        for module in reversed(list(model.modules())):
            if (inner := unwrapped(module)) is not module:
                memo[id(module)] = copy.deepcopy(inner, memo)
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise ValueError(
            f"{type(model).__name__} cannot be traced, because copy.deepcopy fails on it: {error}. "
            "Remove what cannot be copied, or leave it out in __getstate__."
        ) from error


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def refuse_unsupported(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, got {type(model).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError("A TorchScript module cannot be traced or resized. Pass the model from before torch.jit.")
    for name, tensor in named_tensors(model).items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} is lazy and has no shape yet. Run the model once first.")
        if sharding.is_sharded(tensor):
            raise ValueError(f"{name!r} is sharded. Pass an unsharded model that holds the full state dict.")


def apply_masks(model: nn.Module) -> None:
    """Replace each pruning mask and its stored weight by a plain parameter, writing to neither."""
    from torch.nn.utils import prune  # Importing torch does not load it.

    for module in list(model.modules()):
        for computed in [each for each in computed_by(module) if each.masked]:
            name, value = computed.name, computed.value().detach()
            if parametrize.is_parametrized(module, name):
                # A copy shares its generated class with the original, and the removal edits that class.
                module.__class__ = type(type(module).__name__, type(module).__bases__, dict(vars(type(module))))
                parametrize.remove_parametrizations(module, name, leave_parametrized=False)
            else:
                prune.remove(module, name)
            getattr(module, name).data = value


def cloned(example: T) -> T:
    return copy.deepcopy(example, {id(each): each.detach().clone() for each in tensors_in(example)})


def tensors_in(value: Any, around: tuple[int, ...] = ()) -> Iterator[Tensor]:
    """Yield the tensors in containers, dataclasses and other objects."""
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in around and not callable(value) and not _is_cache(value):
        if isinstance(value, Mapping):
            members = list(value.values())
        elif isinstance(value, list | tuple):
            members = list(value)
        elif dataclasses.is_dataclass(value):
            members = [getattr(value, field.name) for field in dataclasses.fields(value)]
        else:
            members = list(getattr(value, "__dict__", {}).values())
        for member in members:
            yield from tensors_in(member, (*around, id(value)))


def _is_cache(value: Any) -> bool:
    """Know transformers' cache of keys and values. Only the model reads it, so it may lose the heads that that does."""
    return any(kind.__name__ == "Cache" and kind.__module__.startswith("transformers.") for kind in type(value).__mro__)
