"""Selectors: what ``on`` and ``exclude`` accept."""

import enum
import re
from collections.abc import Callable, Iterable
from fnmatch import translate
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchprior.model.catalogue import Catalogue, Entry
from torchprior.priors.values import did_you_mean


class _Weights(enum.Enum):
    WEIGHTS = enum.auto()

    def __repr__(self) -> str:
        return "WEIGHTS"


WEIGHTS = _Weights.WEIGHTS
"""Selects matrices and kernels, embeddings among them: no biases, norms, or what is marked as free of decay."""

Selector: TypeAlias = (
    "str | type[nn.Module] | nn.Module | Tensor | _Weights | Callable[[str, nn.Parameter], Any] | Iterable[Selector]"
)

_NORMALISATION = re.compile(r"Norm(\dd|ali[sz]ation)?$")


def select(model: nn.Module, catalogue: Catalogue, on: "Selector | None", exclude: "Selector | None") -> list[Entry]:
    """Return the parameters that ``on`` matches and ``exclude`` does not, in the model's order."""
    if not catalogue.entries:
        raise ValueError(f"{type(model).__name__} has no parameters to put a prior on.")
    matcher = _Matcher(type(model).__name__, catalogue)
    chosen = set(catalogue.entries) if on is None else matcher.match(on)
    if not chosen:
        raise ValueError("on= is empty, so it matches no parameter. Leave it out to cover them all.")
    if exclude is not None:
        chosen -= matcher.match(exclude, excluding=True)
    if not chosen:
        raise ValueError("exclude= removes every parameter that on= matches. Widen on= or narrow exclude=.")
    return [entry for key, entry in catalogue.entries.items() if key in chosen]


class _Matcher:
    def __init__(self, model_name: str, catalogue: Catalogue) -> None:
        self.model_name, self.catalogue = model_name, catalogue
        self.by_name = {name: key for key, entry in catalogue.entries.items() for name in entry.names}

    def match(self, selector: Any, excluding: bool = False) -> set[int]:
        found: Iterable[int]
        entries = self.catalogue.entries
        if selector is WEIGHTS:
            marked = self._marked()
            found = (key for key, entry in entries.items() if _is_weight(entry) and key not in marked)
        elif isinstance(selector, str):
            found = self._glob(selector)
        elif isinstance(selector, Tensor):
            found = [id(selector)]
        elif isinstance(selector, nn.Module):
            found = map(id, selector.parameters())
        elif isinstance(selector, type) and issubclass(selector, nn.Module):
            modules = (module for _, module in self.catalogue.modules if isinstance(module, selector))
            found = (id(param) for module in modules for param in module.parameters())
        elif callable(selector) and not isinstance(selector, type):
            found = (key for name, key in self.by_name.items() if selector(name, entries[key].param))
        elif isinstance(selector, Iterable):
            return set().union(*(self.match(each, excluding) for each in selector))
        else:
            raise TypeError(
                "A selector is a glob on names, a module type, a submodule, a parameter, WEIGHTS, a predicate "
                f"(name, parameter) or a list of those, got {selector!r}."
            )
        if matched := {key for key in found if key in entries}:
            return matched
        listed = (name for _, module in self.catalogue.modules for name in _declared(module, "no_weight_decay"))
        if excluding and isinstance(selector, str) and selector in listed:
            return set()  # timm lists names that only some variants of a model have.
        raise ValueError(f"{_describe(selector)} matches no parameter of {self.model_name}.{self._hint(selector)}")

    def _marked(self) -> set[int]:
        """Return the parameters that the model's author has exempted from weight decay."""
        marked = {key for key, e in self.catalogue.entries.items() if getattr(e.param, "_no_weight_decay", False)}
        for prefix, module in self.catalogue.modules:
            patterns = [*_declared(module, "no_weight_decay")]
            patterns += [f"*{keyword}*" for keyword in _declared(module, "no_weight_decay_keywords")]
            marked.update(key for pattern in patterns for key in self._glob(prefix + pattern))
        return marked

    def _glob(self, pattern: str) -> list[int]:
        if pattern in self.by_name:
            return [self.by_name[pattern]]
        matches = re.compile(translate(pattern)).match
        return [key for name, key in self.by_name.items() if matches(name)]

    def _hint(self, selector: Any) -> str:
        if isinstance(selector, str):
            if self._glob(selector + ".*"):
                return f" Did you mean {selector + '.*'!r}?"
            cuts = [(name, dot.start()) for name in self.by_name for dot in re.finditer(r"\.", name)]
            globs = {glob for name, at in cuts for glob in ("*" + name[at:], name[:at] + ".*")}
            if hint := did_you_mean(selector, [*self.by_name, *globs]):
                return hint
        names = list(self.by_name)
        return f" Choose from {', '.join(names[:6])}{', ...' if len(names) > 6 else '.'}"


def _declared(module: nn.Module, method: str) -> Iterable[str]:
    """Return the names that a module lists by timm's convention."""
    names = getattr(module, method, ())
    return names() if callable(names) else names if isinstance(names, list | set | tuple) else ()


def _is_weight(entry: Entry) -> bool:
    leaves = [name.rpartition(".")[2] for name in entry.names]
    classes = (kind.__name__ for owner in entry.owners for kind in type(owner).__mro__)
    if any("bias" in leaf for leaf in leaves) or any(map(_NORMALISATION.search, classes)):
        return False
    if is_lazy(entry.param):  # It has no shape yet.
        return True
    # A gain of shape (C, 1, 1) is a vector, shaped to broadcast.
    is_vector = sum(size != 1 for size in entry.param.shape) < 2 and entry.param.ndim > 2
    return entry.param.ndim >= 2 and (not is_vector or any("weight" in leaf for leaf in leaves))


def _describe(selector: Any) -> str:
    if isinstance(selector, Tensor):
        return f"The given tensor of shape {tuple(selector.shape)}"
    if isinstance(selector, nn.Module):
        return f"The given {type(selector).__name__}"
    return getattr(selector, "__name__", None) or repr(selector)
