"""``shrink`` and ``load_shrunk``."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torchprior.structure.analysis import analyse
from torchprior.structure.constants import Fold, find_folds, fold
from torchprior.structure.copying import (
    apply_masks,
    cloned,
    named_tensors,
    refuse_unsupported,
    tensors_in,
    twin,
    unwrapped,
)
from torchprior.structure.families import Families
from torchprior.structure.sizes import is_consistent, rebuilt, resize
from torchprior.structure.tracing import Example, same_random_numbers

Model = TypeVar("Model", bound=nn.Module)

# Sums in another order round differently. These are the shares of an output's largest value that we put down to that.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def shrink(model: Model, /, *example: Any, **example_kwargs: Any) -> Model:
    """Return a smaller copy of a model with the same outputs, and leave the model as it is.

    It removes each channel that nothing reads, and each constant one that folds exactly into its readers' biases.
    No layer is left empty. The copy has no pruning masks, and no wrapper of DDP or ``torch.compile``.

    Args:
        model: A model with zeros, from a prior on its ``Channels`` or from any other pruning.
        example: The arguments of one call. The outputs on these are compared, in eval mode, before it returns.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> model[2].weight.data[:, 3:] = 0
        >>> shrink(model, torch.randn(1, 4))[0]
        Linear(in_features=4, out_features=3, bias=True)
    """
    call = Example(example, example_kwargs)
    with torch.inference_mode(False), torch.no_grad():
        plain = twin(model)
        apply_masks(plain)
        families, traces = analyse(plain, call)
        stored = named_tensors(plain)
        tensors = dict(stored)
        folds = find_folds(traces, tensors)
        kept = _needed(families, tensors, folds)
        for name, how in folds.items():
            if not isinstance(ids := families.flow.stored[name][how.dim], str) and not kept[ids].all():
                fold(tensors, name, how, torch.from_numpy(~kept[ids]).to(how.levels.device))
        spare = [channels[0] for channels in families.members() if not kept[channels].any()]
        folded = {name: tensor for name, tensor in tensors.items() if tensor is not stored[name]}
        small = rebuilt(plain, folded | families.cut(tensors, kept | np.isin(families.channel, spare)))
        _check(model, small, call)
    return cast(Model, small)


def load_shrunk(model: Model, state_dict: Mapping[str, Any]) -> Model:
    """Resize a freshly built model to the state dict of a shrunk one, load that into it, and return it.

    Build any optimizer afterwards. If the state dict does not fit, the model is left as it was.

    Example:
        >>> saved = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)).state_dict()
        >>> load_shrunk(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), saved)[0]
        Linear(in_features=4, out_features=3, bias=True)
    """
    refuse_unsupported(model)
    inner = unwrapped(model)
    own = inner.state_dict(keep_vars=True)
    if wrong := [f"lacks {key!r}" for key in own if key not in state_dict] + [
        f"has an unexpected {key!r}" for key in state_dict if key not in own
    ]:
        raise ValueError(f"The state dict {wrong[0]}, so it is not from a shrunk {type(inner).__name__} like this one.")
    names, values = {tensor: name for name, tensor in named_tensors(inner).items()}, {}
    for key, tensor in own.items():
        if isinstance(tensor, Tensor) and tensor in names:
            shape = state_dict[key].shape
            if len(shape) != tensor.ndim or any(new > old for new, old in zip(shape, tensor.shape, strict=True)):
                raise ValueError(
                    f"{key!r} has shape {tuple(shape)} in the state dict, which cannot have shrunk from the model's "
                    f"{tuple(tensor.shape)}. Build the model as it was before shrinking."
                )
            if shape != tensor.shape:
                values[names[tensor]] = state_dict[key].detach().to(tensor, copy=True)
    with torch.no_grad():
        resize(trial := twin(inner), values)
        if misfit := next(
            (name or "the model" for name, layer in trial.named_modules() if not is_consistent(layer)), None
        ):
            raise ValueError(
                f"The state dict's tensors for {misfit!r} do not fit each other, so shrink did not make it."
            )
        resize(inner, values)
    inner.load_state_dict(state_dict)
    return model


def _needed(families: Families, tensors: Mapping[str, Tensor], folds: Mapping[str, Fold]) -> np.ndarray:
    """Mark the ids that are pinned, and then those that a needed output reads with a weight other than zero."""
    needed = ~families.is_free()
    readers: list[tuple[np.ndarray, list, np.ndarray]] = []
    for axis in reversed(families.flow.readers):  # from the outputs back, so that few rounds are needed
        if families.free_in([families.axes[axis]]):
            nonzero = (tensors[axis.name] != 0).movedim(axis.dim, 0)
            if axis.name in folds:
                nonzero[~folds[axis.name].levels.isnan()] = False
            others = [dim for index, dim in enumerate(families.flow.stored[axis.name]) if index != axis.dim]
            readers.append((families.axes[axis], others, nonzero.cpu().numpy()))
    while True:
        before = needed.sum()
        for ids, others, reads in readers:
            for index, dim in enumerate(others, start=1):
                if not isinstance(dim, str) and not (rows := needed[families.channel[dim]]).all():
                    reads = reads.compress(rows, index)
            needed[families.channel[ids[reads.any(tuple(range(1, reads.ndim)))]]] = True
        if needed.sum() == before:
            return needed[families.channel]


def _check(model: nn.Module, small: nn.Module, example: Example) -> None:
    """Refuse a copy whose outputs differ by more than rounding explains."""
    expected = _outputs(model, example)
    try:
        found = _outputs(small, example)
        if _agree(expected, found, expected):
            return
        # A deep model, or TF32, can magnify rounding beyond the tolerance. A true difference stays in float64.
        wide = tree_map_only(Tensor, lambda each: each.double() if each.is_floating_point() else each, example)
        if _agree(_outputs(model, wide, torch.float64), _outputs(small, wide, torch.float64), expected):
            return
        cause = None
    except Exception as error:
        cause = error
    raise RuntimeError(
        f"The shrunk {type(small).__name__} would not give the same outputs on the example, so none is returned. "
        "Its forward may use its weights or sizes in a way that torch does not see, or differ from call to call."
    ) from cause


def _outputs(model: nn.Module, example: Example, dtype: torch.dtype | None = None) -> list[Tensor]:
    copy = rebuilt(model, {}).to(dtype)
    copy.eval()
    args, kwargs = cloned(example)
    with same_random_numbers(copy):
        return list(tensors_in(copy(*args, **kwargs)))


def _agree(expected: list[Tensor], found: list[Tensor], precisions: list[Tensor]) -> bool:
    for old, new, precision in zip(expected, found, precisions, strict=True):
        if old.shape != new.shape:
            return False
        largest = old.nan_to_num(0, 0, 0).abs().max().item() if old.is_floating_point() and old.numel() else 0
        if not torch.allclose(old, new, 0, _TOLERANCES.get(precision.dtype, 0) * largest, equal_nan=True):
            return False
    return True
