"""Figures on the attached parameters: their density, their zeros, and the table that shows both."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchprior.core.term import Term
from torchprior.core.terms import Attached
from torchprior.model import sharding
from torchprior.priors.base import BuiltinPrior, Strengths
from torchprior.priors.values import Value, widened


def log_prob(attached: Attached) -> Tensor:
    parts = [(term.param, _log_prob(term, attached.unit)) for term in attached.live_terms()]
    first, *rest = sharding.totals(parts) or [torch.zeros(())]
    return sum((value.to(first.device) for value in rest), first)


def _log_prob(term: Term, unit: float | None) -> Tensor:
    w = sharding.local(term.param)
    if not isinstance(term.prior, BuiltinPrior):
        return term.density(w)
    if unit is None:
        raise ValueError(
            f"{term.prior!r} is a density only beside a data-set size. Pass dataset_size= to attach to use log_prob()."
        )
    if not (term.sparse and _is_positive(term.strengths.l1)) and not _is_positive(term.strengths.l2):
        raise ValueError(
            f"{term.name!r} has a strength of 0, and a flat prior has no normalised density. "
            "Leave it out with exclude=, or use penalty()."
        )
    loc, l1, l2, dim, _ = term.placed()
    rates = Strengths(loc, None if l1 is None else l1 / unit, None if l2 is None else l2 / unit, dim)
    return term.prior._log_prob(w, rates).sum()


def _is_positive(strength: Value | None) -> bool:
    if isinstance(strength, Tensor):
        return sharding.is_sharded(strength) or bool(strength.all())
    return bool(strength)


def masks(attached: Attached) -> dict[str, Tensor]:
    terms = (term for term in attached.live_terms() if term.sparse)
    return {t.name: sharding.as_whole(t.distance() != 0, t.param, t.param.shape) for t in terms}


def sparsity(attached: Attached) -> float:
    terms = [term for term in attached.live_terms() if term.sparse]
    moved = sharding.totals((term.param, term.distance().count_nonzero()) for term in terms)
    size = sum(term.param.numel() for term in terms)
    return (size - sum(map(int, moved))) / size if size else 0.0


def summary(attached: Attached) -> str:
    catalogue = attached.catalogue()
    terms = {id(term.param): term for term in attached.terms}
    # FSDP2 may have put a gathered stand-in in the place of a term's parameter.
    displaced = {term.name: term.param for term in attached.terms if id(term.param) not in catalogue.entries}
    listed = [(entry.names[0], displaced.get(entry.names[0], entry.param)) for entry in catalogue.entries.values()]
    valued = [param for _, param in listed if not (is_lazy(param) or param.is_meta) and param.numel()]
    sums = sharding.totals((param, _sums(param, terms.get(id(param)))) for param in valued)
    figures = {id(param): values.tolist() for param, values in zip(valued, sums, strict=True)}
    table = [("parameter", "shape", "prior", "scale", "strength", "spread", "zeros", "")]
    for name, param in listed:
        spread = zeros = "-"
        note = "" if param.requires_grad else "frozen"
        if id(param) in figures:
            squares, moved, nonzero = figures[id(param)]
            spread, zeros = f"{(squares / param.numel()) ** 0.5:.3g}", f"{1 - moved / param.numel():.1%}"
            note = "DEAD: every weight is 0" if param.ndim >= 2 and not nonzero else note
        shape = "lazy" if is_lazy(param) else "x".join(map(str, param.shape)) or "scalar"
        table.append((name, shape, *_describe(terms.get(id(param)), attached.unit), spread, zeros, note))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join(lines + _assumptions(attached))


def _sums(param: Tensor, term: Term | None) -> Tensor:
    w = sharding.local(param).detach()
    w = w.to_dense() if w.is_sparse else w
    d = term.distance() if term is not None and param.requires_grad else widened(w.abs())
    sums = (d.square().sum(), d.count_nonzero(), w.count_nonzero())
    return torch.stack([value.cpu().double() for value in sums])


def _describe(term: Term | None, unit: float | None) -> tuple[str, str, str]:
    if term is None:
        return "none", "-", "-"
    if not term.builtin:
        return term.kind, "-", f"{term.strengths.weight:.3g}"
    _, l1, l2, dim, _ = term.strengths
    parts = [(_extremes(strength), power) for strength, power in ((l1, 1), (l2, 2)) if strength is not None]
    scales = [
        _span([(unit / end) ** (1 / power) if end else torch.inf for end in ends]) for ends, power in parts if unit
    ]
    name = term.kind.removesuffix("Prior") + ("" if dim is None else f"(dim={dim})")
    return name, ", ".join(scales) or "-", ", ".join(_span(ends) for ends, _ in parts)


def _extremes(value: Value) -> list[float]:
    if not isinstance(value, Tensor):
        return [value]
    return [end.item() for end in part.aminmax()] if (part := sharding.local(value)).numel() else []


def _span(ends: list[float]) -> str:
    return "..".join(dict.fromkeys(f"{end:.3g}" for end in sorted(ends)))


def _assumptions(attached: Attached) -> list[str]:
    size, noise = attached.dataset_size, attached.mse_noise
    if size is None:
        lines = ["Assumes a mean loss. Give dataset_size to see each strength as a scale."]
    elif noise is None:
        lines = [f"Assumes a loss that is the mean negative log-likelihood of {size:,} observations."]
    else:
        lines = [f"Assumes mse_loss over {size:,} target values, with noise of standard deviation {noise:.3g}."]
    if any(term.strengths.l2 is not None for term in attached.terms):
        lines.append("A Gaussian strength is the weight_decay of SGD or Adam that it equals.")
    if attached.multiplier != 1:
        lines.append(f"The strengths act times the multiplier, {attached.multiplier:.3g}.")
    if any(term.factor is not None for term in attached.terms):
        lines.append("SparsityTuner overrides L1 strengths: once done, it holds the zeros and frees the rest.")
    return lines
