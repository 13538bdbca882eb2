"""Selectors: what ``on`` and ``exclude`` accept."""

import enum
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cache, partial
from operator import attrgetter
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchprior.model.catalogue import Catalogue, Entry, is_in_place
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


class Meaning(enum.IntEnum):
    """What a selector says of a parameter that the model uses through a function. The higher one wins."""

    NO_MATCH = 0
    EITHER = 1  # a broad selector
    STORED = 2  # the tensor itself
    USED = 3  # the function's value


class Stale(Exception):
    """The catalogue no longer describes the part of the model that a selector reaches."""


def select(catalogue: Catalogue, on: list, exclude: list, fresh: bool) -> dict[Entry, Meaning]:
    """Return the parameters that ``on`` matches and ``exclude`` does not, in the model's order.

    An old catalogue is checked only where ``on`` reaches, so that one ``add`` per layer takes linear time.
    """
    matcher = _Matcher(catalogue, fresh)
    chosen: dict[Entry, Meaning] = {}
    if not catalogue.entries:
        raise ValueError(f"{type(catalogue.model).__name__} has no parameters to put a prior on.")
    for selector in on:
        found = {entry: matcher.meaning(selector, entry) for entry in matcher.within_reach(selector)}
        if not any(found.values()):
            raise matcher.unmatched(selector)
        chosen |= {entry: max(meaning, chosen.get(entry, meaning)) for entry, meaning in found.items() if meaning}
    if not chosen:
        raise ValueError("on= is empty, so it matches no parameter. Leave it out to cover them all.")
    excluded = set()
    for selector in exclude:
        excluded.update(hits := [entry for entry in chosen if matcher.meaning(selector, entry)])
        if not (
            hits or any(matcher.meaning(selector, e) for e in catalogue.entries.values()) or matcher.lists(selector)
        ):
            raise matcher.unmatched(selector)
    if len(excluded) == len(chosen):
        raise ValueError("exclude= removes every parameter that on= matches. Widen on= or narrow exclude=.")
    return {entry: chosen[entry] for entry in sorted(chosen.keys() - excluded, key=attrgetter("position"))}


def flattened(selector: Any) -> list:
    """Return the single selectors in ``selector``, which may be a generator or hold lists."""
    if selector is WEIGHTS or isinstance(selector, str | Tensor | nn.Module):
        return [selector]
    if issubclass(selector, nn.Module) if isinstance(selector, type) else callable(selector):
        return [selector]
    if isinstance(selector, Iterable) and not isinstance(selector, type):
        return [leaf for each in selector for leaf in flattened(each)]
    raise TypeError(
        "A selector is a glob on names, a module type, a submodule, a parameter, WEIGHTS, a predicate "
        f"(name, parameter) or a list of those, got {selector!r}."
    )


class _Matcher:
    def __init__(self, catalogue: Catalogue, fresh: bool) -> None:
        self.catalogue, self.fresh = catalogue, fresh
        self.marks, self.held = cache(_marks), cache(lambda module: set(module.parameters()))

    def within_reach(self, selector: Any) -> list[Entry]:
        catalogue, module = self.catalogue, self.catalogue.model
        if isinstance(selector, Tensor) or (isinstance(selector, str) and selector in catalogue.named):
            found = catalogue.named[selector] if isinstance(selector, str) else [catalogue.entries.get(selector)]
            if not (self.fresh or all(entry and is_in_place(entry) for entry in found)):
                raise Stale
            return list(filter(None, found))
        if isinstance(selector, str):
            module = catalogue.modules.get(_prefix(selector), module)
        elif isinstance(selector, nn.Module):
            module = selector
        if not (self.fresh or catalogue.is_right_about(module)):
            raise Stale
        return list(filter(None, map(catalogue.entries.get, module.parameters())))

    def meaning(self, selector: Any, entry: Entry) -> Meaning:
        names = entry.names + entry.used_names
        if isinstance(selector, str):
            matches = selector.__eq__ if selector in self.catalogue.named else partial(_globs, selector)
            stored, used = (any(map(matches, each)) for each in (entry.names, entry.used_names))
            if stored and entry.computed:
                return Meaning.EITHER if used else Meaning.STORED
            return Meaning.USED if stored or used else Meaning.NO_MATCH
        if isinstance(selector, Tensor):
            return Meaning.STORED if selector is entry.param else Meaning.NO_MATCH
        if selector is WEIGHTS:
            marks = (prefix + mark for prefix, module in entry.inside for mark in self.marks(module))
            found = _is_weight(entry) and not any(fnmatchcase(name, mark) for mark in marks for name in names)
        elif isinstance(selector, nn.Module):
            found = entry.param in self.held(selector)
        elif isinstance(selector, type):
            found = any(isinstance(module, selector) for _, module in entry.inside)
        else:
            found = any(selector(name, entry.param) for name in names)
        return Meaning.EITHER if found else Meaning.NO_MATCH

    def lists(self, selector: Any) -> bool:
        """Say whether the model gives this name itself. timm lists names that only some of its variants have."""
        return isinstance(selector, str) and any(selector in self.marks(m) for m in self.catalogue.modules.values())

    def unmatched(self, selector: Any) -> Exception:
        if not self.fresh:
            return Stale()
        names = list(self.catalogue.named)
        hint = f" Choose from {', '.join(names[:6])}{', ...' if len(names) > 6 else '.'}"
        if isinstance(selector, str):
            cuts = [(name, dot.start()) for name in names for dot in re.finditer(r"\.", name)]
            globs = {glob for name, at in cuts for glob in ("*" + name[at:], name[:at] + ".*")}
            inside = any(fnmatchcase(name, selector + ".*") for name in names)
            hint = (
                did_you_mean(selector + ".*", [selector + ".*"])
                if inside
                else did_you_mean(selector, [*names, *globs]) or hint
            )
        return ValueError(f"{_describe(selector)} matches no parameter of {type(self.catalogue.model).__name__}.{hint}")


def _prefix(glob: str) -> str:
    """Return the path of the module within which ``glob`` matches."""
    literal = re.split(r"[*?[]", glob)[0]
    return literal[: literal.rfind(".") + 1]


def _globs(glob: str, name: str) -> bool:
    prefix = _prefix(glob)  # Without it, the globs for different layers share one compiled pattern.
    return name.startswith(prefix) and fnmatchcase(name[len(prefix) :], glob[len(prefix) :])


def _marks(module: nn.Module) -> list[str]:
    """Return globs for what the module's author has exempted from weight decay, by timm's conventions."""
    keywords = _declared(module, "no_weight_decay_keywords")
    return [*_declared(module, "no_weight_decay"), *(f"*{keyword}*" for keyword in keywords)]


def _declared(module: nn.Module, method: str) -> Iterable[str]:
    names = getattr(module, method, ())
    return names() if callable(names) else names if isinstance(names, list | set | tuple) else ()


def _is_weight(entry: Entry) -> bool:
    leaves = [name.rpartition(".")[2] for name in entry.names + entry.used_names]
    classes = (kind.__name__ for owner in entry.owners for kind in type(owner).__mro__)
    if any("bias" in leaf for leaf in leaves) or any(map(_NORMALISATION.search, classes)):
        return False
    if getattr(entry.param, "_no_weight_decay", False):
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
