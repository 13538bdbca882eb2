"""A set of priors bound to optimizers: which optimizer applies which term, and what may not be bound."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from torchprior.core.grouping import refuse_parted
from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.kernels.batch import is_capturing
from torchprior.model import checks
from torchprior.optim import densities, optimizers
from torchprior.optim.hooks import Hooks
from torchprior.optim.line_search import BoundPenalty
from torchprior.optim.step import Stepper
from torchprior.optim.strays import Watch

_BOUND: "weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[Binding]]" = weakref.WeakKeyDictionary()


class Binding:
    """The handle that ``bind`` returns. The priors act until :meth:`remove`, or the end of a ``with`` block."""

    def __init__(
        self, priors: Any, terms: Terms, penalty: BoundPenalty, given: Sequence[Any], siblings: list["Binding"]
    ) -> None:
        if not given:
            raise TypeError("bind needs at least one optimizer.")
        self._terms, self._penalty, self._siblings = terms, penalty, siblings
        layers = [optimizers.layers(optimizer) for optimizer in given]
        found = [each[-1] for each in layers]
        # The optimizers own this object through their hooks. Their state goes when the user drops them.
        self._optimizers = [weakref.ref(optimizer) for optimizer in found]
        self._seen: list[list[tuple]] = []
        self._steppers: list[list[Stepper]] = []
        self._unowned: list[Tensor] = []
        self._revision = terms.revision
        self._watches = [Watch(optimizer, priors, terms.model) for optimizer in found]
        self._assign()
        densities.refuse_trainable(terms)
        self._hooks = [Hooks(terms, each, partial(self._current, i), penalty.evaluate) for i, each in enumerate(layers)]
        for optimizer in found:
            _BOUND.setdefault(optimizer, weakref.WeakSet()).add(self)
        for watch in self._watches:
            watch.start()
        for old in [each for each in siblings if all(reference() is None for reference in each._optimizers)]:
            old.remove()
        siblings.append(self)

    def remove(self) -> None:
        """Take the priors off the optimizers. ``penalty()`` has a gradient again."""
        for hooks in self._hooks:
            for handle in hooks.handles:
                handle.remove()
        for reference in self._optimizers:
            if (optimizer := reference()) is not None:
                _BOUND[optimizer].discard(self)
        for watch in self._watches:
            watch.end()
        self._hooks, self._steppers = [], []
        if self in self._siblings:
            self._siblings.remove(self)

    def _normalises_steps(self) -> bool:
        found = [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]
        return bool(found) and all(map(optimizers.normalises_steps, found))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _current(self, index: int) -> list[Stepper]:
        if is_capturing():
            raise RuntimeError("A CUDA graph would freeze a bound prior as it is now. Capture penalty() instead.")
        if (
            _outline(self._optimizers[index]()) != self._seen[index]
            or self._revision != self._terms.revision
            or (self._unowned and any(param.requires_grad for param in self._unowned))
        ):
            self._assign()
        return self._steppers[index]

    def _assign(self) -> None:
        """Give each term to the optimizer that holds its parameter. Runs again when groups or terms change."""
        terms = self._terms
        neighbours = set(terms.catalogue().entries)
        owned: set[Tensor] = set()
        shares: list[dict[tuple[bool, bool], dict[Term, list[Tensor]]]] = [{} for _ in self._optimizers]
        for reference, share in zip(self._optimizers, shares, strict=True):
            if (optimizer := reference()) is None:
                continue
            taken = {param for other in _BOUND.get(optimizer, ()) if other is not self for param in other._terms.of}
            for group in optimizer.param_groups:
                neighbours.update(group["params"])
                for param in filter(terms.of.__contains__, group["params"]):
                    _refuse_conflicts(terms.of[param], optimizer, group, param in taken, param in owned)
                    owned.add(param)
                    alike = share.setdefault((bool(group.get("maximize")), bool(group.get("fused"))), {})
                    alike.setdefault(terms.of[param], []).append(param)
            optimizers.refuse_unsupported(optimizer, any(term.sparse for chosen in share.values() for term in chosen))
        unowned = [param for param in terms.of if param not in owned]
        if lost := [terms.of[param].name for param in unowned if param.requires_grad]:
            # DeepSpeed marks the parameters of which it keeps flat copies.
            if any(hasattr(p, "_hp_mapping") or not isinstance(p, nn.Parameter) for p in neighbours):
                raise ValueError(
                    f"The optimizer steps copies of the weights and not {lost[0]!r} itself, as under DeepSpeed ZeRO-1 "
                    "and ZeRO-2, so a bound prior cannot reach it. Add priors.penalty() to the loss, or use FSDP2."
                )
            raise ValueError(
                f"{lost[0]!r} is trainable and has a prior, but is in none of the bound optimizers, so its prior "
                "would be lost. Pass all optimizers to one bind(), freeze it, or leave it out with exclude=."
            )
        refuse_parted(
            [part for share in shares for part in share.values()],
            "they are in different optimizers, or in parameter groups that differ in fused or maximize",
        )
        near = list(neighbours)
        self._steppers = [[Stepper(terms, part, near, *kind) for kind, part in share.items()] for share in shares]
        for watch, share in zip(self._watches, shares, strict=True):
            watch.names = {term.name for part in share.values() for term in part}
        self._seen = [_outline(reference()) for reference in self._optimizers]
        self._unowned, self._revision = unowned, terms.revision


def _outline(optimizer: Optimizer | None) -> list[tuple]:
    groups = [] if optimizer is None else optimizer.param_groups
    return [(id(g["params"]), len(g["params"]), not g.get("weight_decay"), g.get("maximize")) for g in groups]


def _refuse_conflicts(term: Term, optimizer: Optimizer, group: dict[str, Any], taken: bool, owned: bool) -> None:
    kind = type(optimizer).__name__
    if taken:
        raise ValueError(
            f"{term.name!r} already has a prior bound to this {kind}, and would get two. "
            "Call remove() on the handle of the first bind(), narrow on=, or attach both as one list."
        )
    if owned:
        raise ValueError(f"{term.name!r} is in the optimizers twice, so its prior would be too. Keep it in one.")
    if term.sparse and not term.stores_zeros:
        raise ValueError(
            f"{term.name!r} is computed from other tensors, so no step can put it exactly at loc. Add "
            "priors.penalty() to the loss, which gives no zeros, or attach to a stored tensor by its own name."
        )
    if group.get("weight_decay") and not (term.parts == (term.sparse,) and checks.is_zero(term.parts[0].loc)):
        raise ValueError(
            f"{term.name!r} has a prior, and this {kind} also decays it (weight_decay={group['weight_decay']}), "
            "so it would be regularised twice. Give the optimizer weight_decay=0 for these parameters."
        )
