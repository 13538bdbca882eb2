"""A model's parameters under the names that their user knows, and the slots in which the model holds them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_RENAMED = re.compile(r"parametrizations\.(\w+)\.original$|(\w+)_orig$")


@dataclass
class Entry:
    """One parameter, however many modules share it."""

    param: nn.Parameter
    names: list[str] = field(default_factory=list)  # The first is the one shown.
    keys: list[str] = field(default_factory=list)  # The names, and those in a wrapped model's state dict.
    owners: list[nn.Module] = field(default_factory=list)


class Catalogue:
    def __init__(self, model: nn.Module) -> None:
        self.entries: dict[int, Entry] = {}  # by id of the parameter
        self.modules: list[tuple[str, nn.Module]] = []  # with the prefix of their parameters' names
        self.slots: list[tuple[dict[str, Any], str, Any]] = []  # (a module's dict, a key, what is there)
        for module, prefix, wrapped_prefix in self._walk(model, "", ""):
            self.modules.append((prefix, module))
            for leaf, param in module._parameters.items():
                if param is None:
                    continue
                self.slots.append((module._parameters, leaf, param))
                entry = self.entries.setdefault(id(param), Entry(param))
                # prune and parametrize move a parameter. It still answers to its old name.
                names = dict.fromkeys([prefix + leaf, _RENAMED.sub(r"\1\2", prefix + leaf)])
                entry.names += names
                entry.keys += names | {wrapped_prefix + leaf: None}
                entry.owners.append(module)

    def _walk(
        self, module: nn.Module, prefix: str, wrapped_prefix: str, above: tuple[nn.Module, ...] = ()
    ) -> Iterator[tuple[nn.Module, str, str]]:
        yield module, prefix, wrapped_prefix
        for name, child in module._modules.items():
            if child is None or any(child is ancestor for ancestor in above):
                continue
            self.slots.append((module._modules, name, child))
            hidden = name in _WRAPPED or (name == "module" and isinstance(module, _PARALLEL))
            shown = prefix if hidden else f"{prefix}{name}."
            yield from self._walk(child, shown, f"{wrapped_prefix}{name}.", (*above, module))
