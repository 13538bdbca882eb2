"""Saving and loading what a resumed run needs, as plain data that ``weights_only=True`` accepts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchprior.core.term import Term
from torchprior.core.terms import Attached
from torchprior.kernels.batch import Memory
from torchprior.model import sharding
from torchprior.priors.base import Strengths
from torchprior.priors.values import copied, outlasting

FORMAT = 1
_SETTINGS = ("dataset_size", "mse_noise", "multiplier", "smooth_multiplier", "steps")


def check_format(state: Any, kind: str, keys: Sequence[str]) -> None:
    """Refuse anything but a state that ``kind`` wrote, in a format that this release reads."""
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise ValueError(f"This is not the state of a {kind}. Pass what {kind}.state_dict() returned.")
    if state.get("format") != FORMAT:
        raise ValueError(
            f"This state has format {state.get('format')!r}, and this release reads {FORMAT}. Upgrade torchprior."
        )
    if missing := [key for key in keys if key not in state]:
        raise _incomplete(missing[0])


def _incomplete(key: str) -> ValueError:
    return ValueError(f"This state is incomplete: it has no {key!r}. Nothing was loaded.")


def save(attached: Attached) -> dict[str, Any]:
    attached.check_model()
    settings = {name: getattr(attached, name) for name in _SETTINGS}
    parameters = {term.name: _save_term(term) for term in attached.terms}
    return {"kind": "Priors", "format": FORMAT, **settings, "parameters": parameters}


def _identity(term: Term) -> dict[str, Any]:
    if is_lazy(term.param):
        raise RuntimeError(f"{term.name!r} is lazy and has no shape yet. Run or load the model first.")
    return {"prior": term.kind, "shape": tuple(term.param.shape), "dim": term.strengths.dim}


def _memory_shapes(term: Term) -> dict[str, tuple[int, ...]]:
    return {"pull": tuple(term.param.shape), "age": ()} | ({"peak": tuple(term.unit_shape())} if term.grouped else {})


def _save_term(term: Term) -> dict[str, Any]:
    saved = _identity(term) | {name: copied(value) for name, value in term.strengths._asdict().items()}
    saved["factor"] = copied(term.factor)
    # The memory is there before the first step too: torch.distributed.checkpoint loads into what it is given.
    if term.sparse and (term.memory or term.param.requires_grad):
        memory = term.remembered()
        for name, shape in _memory_shapes(term).items():
            part = getattr(memory, name).clone()
            saved[name] = sharding.as_whole(part, term.param, shape) if name != "age" else part
    return saved


@outlasting()
def load(attached: Attached, state: Mapping[str, Any]) -> None:
    """Check and convert all of ``state``, and only then change anything."""
    check_format(state, "Priors", ("parameters", *_SETTINGS))
    attached.check_model()
    saved = state["parameters"]
    if odd := sorted(saved.keys() ^ {term.name for term in attached.terms}):
        if lacking := [name for name in odd if name in saved]:
            raise _foreign(
                f"{lacking[0]!r} has a prior only in the state",
                "If the model has it, name it in on=, as in on=[WEIGHTS, *names]: WEIGHTS leaves out what the model "
                f"marks as free of weight decay. The names are {lacking}.",
            )
        raise _foreign(f"{odd[0]!r} has a prior here but not in the state")
    try:
        loaded = [_load_term(term, saved[term.name]) for term in attached.terms]
    except KeyError as error:
        raise _incomplete(error.args[0]) from None
    for term, parts in zip(attached.terms, loaded, strict=True):
        term.strengths, term.factor, term.memory, term.version = *parts, None
    vars(attached).update({name: state[name] for name in _SETTINGS})
    attached.set_gains(attached.multiplier, attached.smooth_multiplier)
    attached.revision += 1


def _foreign(cause: str, hint: str = "") -> ValueError:
    return ValueError(
        f"This state is from another model or other priors: {cause}. Nothing was loaded. "
        f"Attach the same kinds of prior to the same parameters as in the saved run. {hint}".strip()
    )


def _load_term(term: Term, saved: Mapping[str, Any]) -> tuple[Strengths, Tensor | None, Memory | None]:
    for field, here in _identity(term).items():
        if (tuple(saved[field]) if field == "shape" else saved[field]) != here:
            raise _foreign(f"the {field} of {term.name!r} is {saved[field]} in the state and {here} here")
    strengths = Strengths(*(copied(saved[name]) for name in Strengths._fields))
    if term.param.requires_grad:
        term.check(strengths)
    if "pull" not in saved:
        return strengths, copied(saved["factor"]), None
    parts = {}
    for name, shape in _memory_shapes(term).items():
        if saved[name].shape != shape or not sharding.split_alike(saved[name], term.param):
            raise _foreign(f"the {name} of {term.name!r} has another shape or sharding")
        parts[name] = (saved[name] if name == "age" else sharding.own_part(saved[name], term.param, shape)).clone()
    side = torch.zeros_like(parts["pull"], dtype=torch.int8)
    return strengths, copied(saved["factor"]), Memory(parts["pull"], side, parts["age"], parts.get("peak"))
