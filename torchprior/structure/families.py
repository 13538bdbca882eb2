"""Sorts the ids of a flow into channels and families, and holds the reason for each family that is pinned."""

from collections.abc import Container, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from torchprior.structure.flow import Axis, Dim, Flow


class Families:
    """A channel is a set of tied ids. A family is the channels that lie along just the same axes.

    The arrays here are indexed by id, and give the same for all the ids of a channel.
    """

    def __init__(self, flow: Flow, parameters: Container[str]) -> None:
        self.flow = flow
        self.axes = {
            Axis(name, index): dim
            for name, dims in flow.stored.items()
            for index, dim in enumerate(dims)
            if not isinstance(dim, str)
        }
        self.channel = flow.channels()
        self.family = self._sort([*self.axes.values(), *flow.spares])
        self.sizes = np.bincount(self.family[np.unique(self.channel)])
        self.reasons: dict[int, str] = {}
        for ids, reason in flow.pins:
            self.pin([ids], reason)
        for whole, piece, reason in flow.pieces:
            if not self._is_fixed_share(piece, whole):
                self.pin([whole], reason)
        self._pin_ungrouped(parameters)

    def pin(self, dims: Iterable[Dim], reason: str) -> None:
        for family in self.free_in(dims):
            self.reasons[family] = reason

    def free_in(self, dims: Iterable[Dim]) -> list[int]:
        return [family for family in self.all_in(dims) if family not in self.reasons]

    def all_in(self, dims: Iterable[Dim]) -> list[int]:
        arrays = [self.family[dim] for dim in dims if not isinstance(dim, str)]
        return np.unique(np.concatenate(arrays)).tolist() if arrays else []

    def is_free(self) -> np.ndarray:
        return ~np.isin(self.family, list(self.reasons))

    def members(self) -> list[np.ndarray]:
        """Return the channels of each free family."""
        channels = np.unique(self.channel[self.is_free()])
        channels = channels[np.argsort(self.family[channels], kind="stable")]
        return np.split(channels, np.flatnonzero(np.diff(self.family[channels])) + 1) if len(channels) else []

    def cut(self, tensors: Mapping[str, Tensor], kept: np.ndarray) -> dict[str, Tensor]:
        """Return those of the tensors that lose positions, with only the ones whose ids are ``kept``."""
        result = {}
        for name, whole in tensors.items():
            tensor = whole = whole.detach()
            for index, dim in enumerate(self.flow.stored[name]):
                if not isinstance(dim, str) and not kept[dim].all():
                    tensor = tensor.index_select(index, torch.from_numpy(np.flatnonzero(kept[dim])).to(tensor.device))
            if not whole.is_contiguous() and whole.is_contiguous(memory_format=torch.channels_last):
                tensor = tensor.contiguous(memory_format=torch.channels_last)
            if tensor is not whole:
                result[name] = tensor
        return result

    def _sort(self, axes: list[np.ndarray]) -> np.ndarray:
        family, count = np.zeros_like(self.channel), 1
        for ids in axes:  # Each axis splits every family into the channels on it and the rest.
            old, new = np.unique(family[self.channel[ids]], return_inverse=True)
            family[self.channel[ids]], count = count + new, count + len(old)
        _, first, family = np.unique(family[self.channel], return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[family]  # in the order of the model's parameters

    def _is_fixed_share(self, piece: np.ndarray, whole: np.ndarray) -> bool:
        """Say whether a piece stays the same share of the whole, whichever channels go."""
        (inside, some), (around, every) = (np.unique(self.channel[ids], return_counts=True) for ids in (piece, whole))
        return len(inside) == len(around) and bool((some * len(whole) == every * len(piece)).all())

    def _pin_ungrouped(self, parameters: Container[str]) -> None:
        """Pin the channels that would have no group of their own under a prior."""
        grouped, is_read = set(), np.zeros(len(self.channel), bool)
        for axis in self.flow.readers:
            is_read[self.channel[self.axes[axis]]] = True
            if axis.name not in parameters:
                self.pin([self.axes[axis]], f"the buffer {axis.name}")
            elif axis.name in grouped:
                self.pin([self.axes[axis]], f"a second use of {axis.name}")
            elif self.free_in([self.axes[axis]]):
                grouped.add(axis.name)
        self.pin([np.flatnonzero(~is_read[self.channel])], "having no layer that reads it")
        self.pin([np.flatnonzero(self.sizes[self.family] == 1)], "being the last of its family")
