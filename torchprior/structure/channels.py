"""``Channels``: the groups of weights whose zeros make a model smaller."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchprior.structure.analysis import analyse
from torchprior.structure.copying import twin
from torchprior.structure.cost import Cost
from torchprior.structure.families import Families
from torchprior.structure.flow import Axis
from torchprior.structure.tracing import Example


class Channels(Mapping[str, Tensor]):
    """The units, filters and attention heads that a model can lose, as labels for ``groups=`` and ``on=``.

    A channel's group is the input slices of all the layers that read it. Once they are zero, ``shrink`` removes it.
    Each key names a parameter, and its labels broadcast to that parameter, with -1 for a slice in no group.
    Printing shows each family of channels, and what pins those that must stay.

    Args:
        model: It is left as it is, and no reference to it is kept.
        example: The arguments of one call of the model. FLOPs are counted on these.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))
        >>> channels = Channels(model, torch.randn(1, 4))
        >>> dict(channels)
        {'2.weight': tensor([[0, 1, 2]])}
        >>> channels
        Channels(3 that can go, in 1 of 2 families)
          3 channels of 0: read by 2
          2 channels of 2: pinned by the model's output
    """

    def __init__(self, model: nn.Module, /, *example: Any, **example_kwargs: Any) -> None:
        with torch.inference_mode(False), torch.no_grad():
            copy = twin(model)
            families, traces = analyse(copy, Example(example, example_kwargs))
            flow, members = families.flow, families.members()
            channels = np.concatenate([families.channel[:0], *members])
            labels = np.full(flow.count, -1)
            labels[channels] = np.arange(len(channels))
            labels = labels[families.channel]

            read = {axis.name: axis for axis in flow.readers if families.free_in([families.axes[axis]])}
            self._labels: dict[str, Tensor] = {}
            for name, param in copy.named_parameters():  # As in attach, the names lack those of any wrappers.
                if axis := read.get(name):
                    shape = [-1 if dim == axis.dim else 1 for dim in range(param.ndim)]
                    self._labels[name] = torch.from_numpy(labels[families.axes[axis]].reshape(shape))
            self._families = torch.from_numpy(np.arange(len(members)).repeat([len(each) for each in members]))
            flops = [count for step in traces[0].steps for count in flow.flops.get(step, [])]
            parameters = [(param.numel(), flow.stored[name]) for name, param in copy.named_parameters()]
            self._costs = {"flops": Cost(flops, labels), "parameters": Cost(parameters, labels)}
            self._text = _describe(families)

    def __getitem__(self, name: str) -> Tensor:
        return self._labels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __eq__(self, other: object) -> bool:
        same_keys = isinstance(other, Mapping) and self.keys() == other.keys()
        return same_keys and all(torch.equal(labels, other[name]) for name, labels in self.items())  # type: ignore[index]

    def __repr__(self) -> str:
        return self._text

    def _cost(self, kept: Tensor, counting: str) -> Tensor:
        """Count "flops" or "parameters", given for each label the share of it that is kept, in float64 on the CPU."""
        return self._costs[counting](kept)


def _describe(families: Families) -> str:
    makers, readers = (_layers(families, axes) for axes in (families.flow.makers, families.flow.readers))
    heads, free = set(families.all_in(families.flow.heads)), families.free_in(families.axes.values())
    shown = sorted({*makers, *free})
    lines = [f"Channels({families.sizes[free].sum()} that can go, in {len(free)} of {len(shown)} families)"]
    for family in shown:
        fate = f"read by {readers[family]}" if family in free else f"pinned by {families.reasons[family]}"
        kind = "heads" if family in heads else "channels"
        lines.append(f"  {families.sizes[family]} {kind} of {makers.get(family, 'the model')}: {fate}")
    return "\n".join(lines)


def _layers(families: Families, axes: Iterable[Axis]) -> dict[int, str]:
    """Name, for each family, the layers that have it on one of these axes."""
    names = defaultdict(list)
    for axis in axes:
        for family in families.all_in([families.axes[axis]]):
            names[family].append(axis.name.removesuffix(".weight"))
    return {family: each[0] + (f" and {len(each) - 1} more" if each[1:] else "") for family, each in names.items()}
