"""Saving and loading what a resumed run needs, as plain data that ``weights_only=True`` accepts.

``torch.distributed.checkpoint`` fills in a fresh object's state. So a state has the same keys and shapes throughout a
run, and it lists its names, of which that filling would skip any that the fresh object lacks.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchprior.core import migration
from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.kernels.batch import Memory
from torchprior.model import sharding
from torchprior.priors.parts import Part
from torchprior.priors.values import copied, outlasting

FORMAT = 2
_SETTINGS = ("dataset_size", "mse_noise", "multiplier", "steps")


def check_format(state: Any, kind: str, newest: int, keys: Sequence[str] = ()) -> None:
    """Refuse anything but a state that ``kind`` wrote, in a format up to ``newest``."""
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise ValueError(f"This is not the state of a {kind}. Pass what {kind}.state_dict() returned.")
    if state.get("format") not in range(1, newest + 1):
        raise ValueError(
            f"This state has format {state.get('format')!r}, and this release reads up to {newest}. Upgrade torchprior."
        )
    if missing := [key for key in keys if key not in state]:
        raise _incomplete(missing[0])


def _incomplete(key: str) -> ValueError:
    return ValueError(f"This state is incomplete: it has no {key!r}. Nothing was loaded.")


def save(terms: Terms) -> dict[str, Any]:
    terms.check_model()
    settings = {name: getattr(terms, name) for name in _SETTINGS}
    parameters = {term.name: _save_term(term) for term in terms}
    return {"kind": "Priors", "format": FORMAT, **settings, "names": tuple(parameters), "parameters": parameters}


def _identity(term: Term) -> dict[str, tuple]:
    if is_lazy(term.param):
        raise RuntimeError(f"{term.name!r} is lazy and has no shape yet. Run or load the model first.")
    found = {"prior": tuple(part.identity() for part in term.parts), "shape": tuple(term.weights().shape)}
    if groups := term.labelled:
        checksum = zlib.crc32(repr((groups.dim, groups.labels.flatten().tolist())).encode())
        found["labelling"] = (f"#{checksum:08x}",)
    return found


def _zeros_shapes(term: Term) -> dict[str, tuple[int, ...]]:
    """Return the whole shape of each tensor in the state of a sparse prior's zeros."""
    shape, groups = tuple(term.param.shape), tuple(term.group_shape())
    several = term.sparse and term.sparse.groups.has_several(shape)
    return {"held": groups, "pull": shape, "age": ()} | ({"peak": groups} if several else {})


def _save_term(term: Term) -> dict[str, Any]:
    saved: dict[str, Any] = _identity(term)
    saved["settings"] = [{field: copied(getattr(part, field)) for field in part.SETTINGS} for part in term.parts]
    if term.sparse and term.labelled:  # A tuner gives each group its own strength, so save them all from the start.
        strength = torch.as_tensor(
            term.sparse.fitted(term.name, term.weights()).strength, dtype=torch.float64, device="cpu"
        )
        saved["settings"][term.centred]["strength"] = strength.expand(term.group_shape()).clone()
    if (
        (sparse := term.sparse)
        and term.stores_zeros
        and (term.memory or term.held is not None or term.param.requires_grad)
    ):
        memory, saved["holds"] = term.remembered(), term.held is not None
        nothing = memory.side.new_zeros(sparse.groups.shape(memory.side.shape), dtype=torch.bool)
        tensors = memory._asdict() | {"held": nothing if term.held is None else term.held}
        for name, shape in _zeros_shapes(term).items():
            saved[name] = (
                tensors[name].clone() if name == "age" else sharding.as_whole(tensors[name].clone(), term.param, shape)
            )
    return saved


@outlasting()
def load(terms: Terms, state: Mapping[str, Any]) -> None:
    """Check and convert all of ``state``, and only then change anything."""
    check_format(state, "Priors", FORMAT, _SETTINGS)
    terms.check_model()
    try:
        state = migration.from_format_1(state) if state["format"] == 1 else state
        saved, here = set(state["names"]), {term.name for term in terms}
        if lacking := sorted(saved - here):
            raise _foreign(
                f"{lacking[0]!r} has a prior only in the state",
                " If the model has it, name it in on=, as in on=[WEIGHTS, *names]: WEIGHTS leaves out what the model "
                "marks as free of weight decay, and a parametrized value is not its stored tensor. "
                f"The names are {lacking}.",
            )
        if spare := sorted(here - saved):
            raise _foreign(f"{spare[0]!r} has a prior here but not in the state")
        loaded = [_load_term(term, state["parameters"][term.name]) for term in terms]
    except KeyError as error:
        raise _incomplete(error.args[0]) from None
    terms.restore(state, loaded)


def _foreign(cause: str, hint: str = "") -> ValueError:
    return ValueError(
        f"This state is from another model or other priors: {cause}. Nothing was loaded. "
        f"Attach the same kinds of prior to the same parameters as in the saved run.{hint}"
    )


def _load_term(term: Term, saved: Mapping[str, Any]) -> tuple[tuple[Part, ...], Tensor | None, Memory | None]:
    for field, here in _identity(term).items():
        if tuple(saved[field]) != here:
            there, now = (", ".join(map(str, each)) for each in (saved[field], here))
            raise _foreign(f"the {field} of {term.name!r} is {there} in the state and {now} here")
    pairs = zip(term.parts, saved["settings"], strict=True)
    parts = tuple(replace(part, **{field: copied(own[field]) for field in part.SETTINGS}) for part, own in pairs)
    if term.trainable:
        term.place(parts)
    if "pull" not in saved:
        return parts, None, None
    found = {}
    for name, shape in _zeros_shapes(term).items():
        if name == "held" and not saved["holds"]:
            continue
        if saved[name].shape != shape or (name != "age" and not sharding.split_alike(saved[name], term.param)):
            raise _foreign(f"the {name} of {term.name!r} has another shape or sharding")
        found[name] = (saved[name] if name == "age" else sharding.own_part(saved[name], term.param, shape)).clone()
    side = torch.zeros_like(found["pull"], dtype=torch.int8)
    return parts, found.get("held"), Memory(found["pull"], side, found["age"], found.get("peak"))
