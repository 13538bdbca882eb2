"""What ``groups=`` may be: whole numbers that vary along one dimension, or a mapping from names to those."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchprior.priors.groups import Labelled
from torchprior.priors.values import ByName, did_you_mean

Labels: TypeAlias = Tensor | Mapping[str, Tensor]


def own(groups: Any) -> Labels:
    """Return ``groups`` checked, in a form that cannot change. A read-only mapping, such as ``Channels``, is kept."""
    if not isinstance(groups, Mapping):
        return _checked(groups, "")
    checked: dict = {name: _checked(labels, f" for {name!r}") for name, labels in groups.items()}
    return ByName(checked) if isinstance(groups, MutableMapping) else groups  # type: ignore[return-value]


def _checked(given: Any, where: str) -> Tensor:
    try:
        labels = torch.as_tensor(given, device="cpu").clone()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"groups= needs whole numbers as labels{where}, one for each row, column or channel, got {given!r}."
        ) from None
    if not labels.numel():
        raise ValueError(f"groups= has no labels{where}. Give one for each row, column or channel.")
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"groups= needs whole numbers as labels{where}, got {labels.dtype}. Convert them with .long().")
    if (labels := labels.long()).lt(-1).any():
        raise ValueError(f"A label in groups= is 0 or more, or -1 for no group, got {int(labels.min())}{where}.")
    if len(varying := _varying(labels)) > 1:
        raise ValueError(
            f"The labels{where} vary along the dimensions {varying}, and groups are made of slices along one. "
            "Give one label for each row, column or channel."
        )
    return labels


def _varying(labels: Tensor) -> list[int]:
    return [dim for dim in range(labels.ndim) if (labels != labels.narrow(dim, 0, 1)).any()]


def distinct(groups: Labels) -> Tensor:
    """Return the labels that are used, in rising order."""
    tensors = groups.values() if isinstance(groups, Mapping) else [groups]
    found = torch.cat([torch.tensor([-1], device="cpu"), *(labels.flatten() for labels in tensors)]).unique()[1:]
    if not len(found):
        raise ValueError(
            "groups= holds no group, so the prior would do nothing. "
            "Give labels from 0 up. For Channels, print it to see what pins them all."
        )
    return found


def look_up(groups: Labels, names: Sequence[str]) -> Tensor:
    """Return the labels of the parameter that answers to ``names``."""
    if not isinstance(groups, Mapping):
        return groups
    if not names:
        raise ValueError("groups= is by name, and a bare tensor has none. Use attach(model, prior, ...).log_prob().")
    found = [groups[name] for name in names if name in groups]
    if not found:
        raise ValueError(
            f"groups= has no labels for {names[0]!r}. Pass the same mapping as on=, or add them."
            + did_you_mean(names[0], map(str, groups), "The closest name it has is {!r}.")
        )
    if not all(torch.equal(found[0], other) for other in found[1:]):
        raise ValueError(f"{list(names)} are one tied parameter, but groups= labels each in another way. Give one.")
    return found[0]


def numbered(labels: Tensor, used: Tensor) -> Labelled:
    """Return the groups of one tensor, with each label replaced by its place among the ``used`` ones."""
    labels = torch.where(labels < 0, -1, torch.searchsorted(used, labels.contiguous()))
    # Labels broadcast, so their dimensions count from the last. If they are all equal, any dimension will do.
    return Labelled(next((dim - labels.ndim for dim in _varying(labels)), 0), labels, len(used))
