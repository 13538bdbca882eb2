"""Gives a model tensors of new shapes, and sets the attributes that state its layers' sizes from those shapes alone."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from torchprior.model.computed import computed_by
from torchprior.structure.copying import named_tensors, twin

# The attention classes of these libraries name their projections and sizes as below.
_LIBRARIES = ("transformers.", "timm.", "torchvision.")
_QUERIES = ("query", "q_proj", "q", "q_lin", "qkv", "qkv_proj", "c_attn", "query_key_value", "Wqkv")
_KEYS = ("key", "k_proj", "k", "k_lin")
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
_HEAD_WIDTHS = ("all_head_size", "split_size", "inner_dim", "attn_dim")


def rebuilt(model: nn.Module, values: Mapping[str, Tensor]) -> nn.Module:
    """Return a copy that shares no memory with the model, with ``values`` in place of the tensors of those names."""
    copy = twin(model)
    tensors = named_tensors(copy)
    resize(copy, {name: values[name] if name in values else each.detach().clone() for name, each in tensors.items()})
    return copy


def resize(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Put ``values`` into the parameters and buffers of those names. The objects stay, and so do ties."""
    tensors, changed = named_tensors(model), set()
    for name, value in values.items():
        if value.shape != tensors[name].shape:
            changed.add(tensors[name])
        tensors[name].data, tensors[name].grad = value, None
    modules = [each for each in model.modules() if not changed.isdisjoint([*each.parameters(), *each.buffers()])]
    # An attention module compares its layers' old attributes with their new shapes, so read all before writing any.
    found = {module: _layer_sizes(module) | _block_sizes(module) for module in modules}
    for before, norm in pairwise(model.modules()):  # A bare InstanceNorm has no shapes to go by, and only warns.
        if isinstance(norm, _NormBase) and norm not in found and isinstance(before, _ConvNd) and before in found:
            follows = not norm.state_dict() and norm.num_features == before.out_channels
            found[norm] = {"num_features": found[before]["out_channels"]} if follows else {}
    for module, sizes in found.items():
        for name, size in sizes.items():
            setattr(module, name, size)
        for computed in computed_by(module):
            if not parametrize.is_parametrized(module, computed.name):  # A hook leaves its last result behind.
                setattr(module, computed.name, computed.value())
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def is_consistent(layer: nn.Module) -> bool:
    """Say whether a layer's bias, gain and statistics have one entry for each of its outputs."""
    names = ("out_features", "out_channels", "num_features", "nf")
    if not (outputs := [size for name, size in _layer_sizes(layer).items() if name in names]):
        return True
    own = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    vectors = own if isinstance(layer, _NormBase) else [layer._parameters.get("bias")]
    return all(len(each) == outputs[0] for each in vectors if each is not None and each.ndim == 1)


def head_counts(module: nn.Module) -> list[int]:
    """Return the numbers of heads that ``resize`` can change in this module."""
    known = _is_from_library(module) and _child(module, _QUERIES) is not None
    return list(_integers(module, _HEADS + _KEY_HEADS).values()) if known else []


def _layer_sizes(layer: nn.Module) -> dict[str, int]:
    if isinstance(layer, nn.Linear):
        return dict(zip(("out_features", "in_features"), _shape(layer), strict=True))
    if type(layer).__name__ == "Conv1D" and _is_from_library(layer):
        return dict(zip(("nx", "nf"), _shape(layer), strict=True))
    if isinstance(layer, _ConvNd):
        whole, per_group = ("in_channels", "out_channels") if layer.transposed else ("out_channels", "in_channels")
        rows, columns = _shape(layer)[:2]
        # A grouped convolution loses whole groups. Down to one group, it may since have lost columns as well.
        grouped = layer.groups > 1 and columns * layer.groups == getattr(layer, per_group)
        groups = max(1, layer.groups * rows // getattr(layer, whole)) if grouped else 1
        return {whole: rows, per_group: columns * groups, "groups": groups}
    if isinstance(layer, _NormBase) and (layer.affine or layer.track_running_stats):
        return {"num_features": _shape(layer, "weight" if layer.affine else "running_mean")[0]}
    if isinstance(layer, nn.PReLU):
        return {"num_parameters": _shape(layer)[0]}
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return {"embedding_dim": _shape(layer)[1]}
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        first = "_l0" if isinstance(layer, nn.RNNBase) else ""
        hidden = layer.hidden_size if getattr(layer, "proj_size", 0) else _shape(layer, "weight_hh" + first)[1]
        return {"input_size": _shape(layer, "weight_ih" + first)[1], "hidden_size": hidden}
    return {}


def _block_sizes(block: nn.Module) -> dict[str, int]:
    """Scale the sizes that an attention module or an MLP holds, as its first layer was scaled."""
    if not _is_from_library(block):
        return {}
    queries = _share_left(_child(block, _QUERIES))
    keys = _share_left(_child(block, _KEYS + _QUERIES))
    shares = dict.fromkeys(_HEADS + _HEAD_WIDTHS, queries) | dict.fromkeys(_KEY_HEADS, keys)
    shares["num_key_value_groups"] = queries / keys
    shares["intermediate_size"] = _share_left(_child(block, ("up_proj", "gate_up_proj")))
    sizes = {name: size * shares[name] for name, size in _integers(block, tuple(shares)).items()}
    return {name: int(size) for name, size in sizes.items() if size.denominator == 1}


def _share_left(layer: nn.Module | None) -> Fraction:
    """Return the share of its outputs that a layer has kept."""
    layer = getattr(layer, "base_layer", layer)  # PEFT's wrapper
    sizes = {} if layer is None else _layer_sizes(layer)
    outputs = [name for name in ("out_features", "nf", "out_channels") if name in sizes]
    return Fraction(sizes[outputs[0]], getattr(layer, outputs[0])) if outputs else Fraction(1)


def _shape(layer: Any, name: str = "weight") -> tuple[int, ...]:
    computed = [each for each in computed_by(layer) if each.name == name]
    return tuple((computed[0].value() if computed else getattr(layer, name)).shape)


def _child(module: nn.Module, names: tuple[str, ...]) -> nn.Module | None:
    return next((module._modules[name] for name in names if module._modules.get(name) is not None), None)


def _integers(module: nn.Module, names: tuple[str, ...]) -> dict[str, int]:
    return {name: size for name, size in vars(module).items() if name in names and type(size) is int}


def _is_from_library(module: nn.Module) -> bool:
    return any(kind.__module__.startswith(_LIBRARIES) for kind in type(module).__mro__)
