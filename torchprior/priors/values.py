"""What ``loc``, ``scale`` and ``strength`` may be: a number, a tensor, or a mapping from names to either."""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchprior.kernels.batch import widened

Value: TypeAlias = float | Tensor
Setting: TypeAlias = Value | Mapping[str, Value]

_RULES = {
    "loc": ("a finite loc", lambda x: abs(x) < math.inf),
    "scale": ("a finite scale above 0", lambda x: (x > 0) & (x < math.inf)),
    "strength": ("a finite strength of 0 or more", lambda x: (x >= 0) & (x < math.inf)),
}


class ByName(Mapping[str, Value]):
    """A read-only mapping that, unlike ``MappingProxyType``, can be pickled."""

    def __init__(self, values: dict[str, Value]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def own(owner: str, field: str, setting: Any) -> Setting:
    """Return a checked copy of ``setting``, which later changes to the original do not reach."""
    if not isinstance(setting, Mapping):
        return copied(checked(owner, field, setting))
    if field == "loc":
        # A state dict also holds buffers, which need not be finite. Entries are checked when they are used.
        return ByName({name: copied(value) for name, value in setting.items()})
    return ByName({name: copied(checked(f"{owner} on {name!r}", field, v)) for name, v in setting.items()})


def checked(owner: str, field: str, value: Any) -> Value:
    rule, holds = _RULES[field]
    if isinstance(value, Tensor) and not value.is_complex():
        if field != "loc":
            refuse_trainable(f"The {field} of {owner}", value)
        # Each rank checks its own part of a sharded tensor, so that no collective is needed.
        part = value.to_local() if hasattr(value, "to_local") else value
        good = holds(part.detach())
        if not good.all():
            raise ValueError(f"{owner} needs {rule}, got a tensor that holds {part[~good][0].item():g}.")
        return float(part.detach()) if value.ndim == 0 else value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(
            f"{owner} needs a real number, a tensor or a mapping from parameter names as its {field}, "
            f"got {type(value).__name__}."
        )
    if not holds(value):
        raise ValueError(f"{owner} needs {rule}, got {value}.")
    return float(value)


def refuse_trainable(what: str, value: Tensor) -> None:
    if value.requires_grad:
        raise ValueError(
            f"{what} requires grad, but it is copied and would never learn. To learn a Gaussian prior's scale, use "
            "EvidenceTuner. For a fixed value, pass tensor.detach()."
        )


def look_up(owner: str, field: str, setting: Setting, names: Sequence[str]) -> Value:
    """Return the value for the parameter that answers to ``names``."""
    if not isinstance(setting, Mapping):
        return setting
    if not names:
        raise ValueError(
            f"{owner} has a {field} per parameter name, and a bare tensor has no name. "
            "Use attach(model, prior, ...).log_prob()."
        )
    found = [checked(f"{owner} on {n!r}", field, setting[n]) for n in names if n in setting]
    if not found:
        raise ValueError(
            f"{owner} has no {field} for {names[0]!r}. Add it, or leave the parameter out with exclude=."
            + did_you_mean(names[0], map(str, setting), "The closest name it has is {!r}.")
        )
    if not all(same(found[0], other) for other in found[1:]):
        tied = " and ".join(repr(name) for name in names if name in setting)
        raise ValueError(f"{tied} are one tied parameter, but {owner} gives each another {field}. Give one.")
    return found[0]


def did_you_mean(word: str, choices: Iterable[str], sentence: str = "Did you mean {!r}?") -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return " " + sentence.format(close[0]) if close else ""


def same(a: Any, b: Any) -> bool:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a, b.to(a.device))
    return type(a) is type(b) and bool(a == b)


def describe(setting: Setting) -> str:
    if isinstance(setting, Mapping):
        return f"<{len(setting)} names>"
    return f"<tensor {tuple(setting.shape)}>" if isinstance(setting, Tensor) else repr(setting)


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def outlasting() -> torch.inference_mode:
    """Make tensors that can be kept for training, even if first asked for while validating in inference mode."""
    return torch.inference_mode(False)


def tensor_like(value: Any, w: Tensor) -> Tensor:
    return value.to(w.device, w.dtype) if isinstance(value, Tensor) else w.new_full((), value)


def distance(w: Tensor, loc: Value) -> Tensor:
    """Return ``w - loc``, with ``loc`` rounded to the dtype of ``w`` so that the result can be 0."""
    return widened(w) - widened(tensor_like(loc, w if w.is_floating_point() else widened(w)))
