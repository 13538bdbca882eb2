"""A model's parameters under the names that their user knows, and the slots in which the model holds them."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import Tensor, nn

from torchprior.model.computed import Computed, computed_by

_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)

Slot: TypeAlias = tuple[dict[str, Any], str, Any]  # a module's dict, a key, and what is there


@dataclass(eq=False)
class Entry:
    """One parameter, however many modules share it."""

    param: nn.Parameter
    position: int
    names: list[str] = field(default_factory=list)  # The first is the one shown.
    keys: list[str] = field(default_factory=list)  # The names, and those in a wrapped model's state dict.
    owners: list[nn.Module] = field(default_factory=list)
    inside: list[tuple[str, nn.Module]] = field(default_factory=list)  # the modules around it, with their prefixes
    path: list[Slot] = field(default_factory=list)  # from the model down to it
    computed: Computed | None = None  # what the model uses in its place,
    used_names: list[str] = field(default_factory=list)  # and the names of that


class Catalogue:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.entries: dict[Tensor, Entry] = {}
        self.named: dict[str, list[Entry]] = {}
        self.modules: dict[str, nn.Module] = {}  # by the prefix of their parameters' names
        self.slots: list[Slot] = []
        self._walk(model, "", "", [], [])

    def _walk(self, module: nn.Module, prefix: str, wrapped_prefix: str, inside: list, path: list[Slot]) -> None:
        self.modules.setdefault(prefix, module)
        inside = [*inside, (prefix, module)]
        for leaf, param in module._parameters.items():
            if param is not None:
                self.slots.append(slot := (module._parameters, leaf, param))
                entry = self.entries.setdefault(param, Entry(param, len(self.entries)))
                self.named[prefix + leaf] = [entry]
                entry.names.append(prefix + leaf)
                entry.keys += dict.fromkeys([prefix + leaf, wrapped_prefix + leaf])
                entry.owners.append(module)
                entry.inside += inside
                entry.path += [*path, slot]
        for name, child in module._modules.items():
            if child is not None and all(child is not around for _, around in inside):
                self.slots.append(step := (module._modules, name, child))
                hidden = name in _WRAPPED or (name == "module" and isinstance(module, _PARALLEL))
                self._walk(
                    child, prefix if hidden else f"{prefix}{name}.", f"{wrapped_prefix}{name}.", inside, [*path, step]
                )
        for computed in computed_by(module):
            for entry in filter(None, map(self.entries.get, computed.stored)):
                self.named.setdefault(prefix + computed.name, []).append(entry)
                entry.computed = computed
                entry.used_names.append(prefix + computed.name)

    def is_right_about(self, module: nn.Module) -> bool:
        """Say whether all the parameters in ``module`` are listed where they are, without walking the whole model."""
        held = [(owner, p) for owner in module.modules() for p in owner._parameters.values() if p is not None]
        return all(
            p in self.entries and owner in self.entries[p].owners and is_in_place(self.entries[p]) for owner, p in held
        )


def is_in_place(entry: Entry) -> bool:
    return all(holder.get(key) is held for holder, key, held in entry.path)
