"""The zeros of the attached parameters, and the table that shows them beside the priors."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchprior.core import optimality
from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.kernels import TORCH_OPS, back_end
from torchprior.kernels.batch import widened
from torchprior.model import sharding
from torchprior.priors.parts import Part
from torchprior.priors.values import Value


def masks(terms: Terms) -> dict[str, Tensor]:
    sparse = (term for term in terms.live() if term.sparse)
    return {t.name: sharding.as_whole(t.distance() != 0, t.param, t.param.shape) for t in sparse}


def sparsity(terms: Terms) -> float:
    sparse = [term for term in terms.live() if term.sparse]
    counts = sharding.totals((term.param, _zeros_and_size(term)) for term in sparse)
    zeros, size = (sum(int(each[index]) for each in counts) for index in (0, 1))
    return zeros / size if size else 0.0


def _zeros_and_size(term: Term) -> Tensor:
    d = term.distance()
    if term.labelled:  # A slice with the label -1 is under no prior.
        d = d.masked_select(term.labelled.labels.to(d.device) >= 0)
    return torch.stack([d.numel() - d.count_nonzero(), d.new_full((), d.numel(), dtype=torch.int64)])


def summary(terms: Terms) -> str:
    # FSDP2 may have put a gathered stand-in in the place of a term's parameter, so look by name too.
    named = {term.name: term for term in terms}
    listed: dict[str, tuple[Term | None, Tensor]] = {}
    for entry in terms.catalogue().entries.values():
        term = terms.of.get(entry.param) or named.get(entry.names[0])
        listed[term.name if term else entry.names[0]] = term, term.weights() if term else entry.param
    valued = {name: (term, w) for name, (term, w) in listed.items() if not (is_lazy(w) or w.is_meta) and w.numel()}
    figures = dict(zip(valued, sharding.totals((w, _sums(w, term)) for term, w in valued.values()), strict=True))
    table = [("parameter", "shape", "prior", "scale", "strength", "spread", "zeros", "")]
    for name, (term, w) in listed.items():
        spread = zeros = "-"
        note = "" if (term.trainable if term else w.requires_grad) else "frozen"
        if name in figures:
            squares, moved, nonzero = figures[name].tolist()
            spread, zeros = f"{(squares / w.numel()) ** 0.5:.3g}", f"{1 - moved / w.numel():.1%}"
            note = "DEAD: every weight is 0" if w.ndim >= 2 and not nonzero else note
        shape = "lazy" if is_lazy(w) else "x".join(map(str, w.shape)) or "scalar"
        first, *rest = [_describe(part, terms.unit) for part in term.parts] if term else [("none", "-", "-")]
        table += [(name, shape, *first, spread, zeros, note), *(("", "", *cells, "", "", "") for cells in rest)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join(lines + _assumptions(terms) + optimality.describe(terms))


def _sums(param: Tensor, term: Term | None) -> Tensor:
    w = sharding.local(param).detach()
    w = w.to_dense() if w.is_sparse else w
    d = term.distance() if term and term.trainable else widened(w.abs())
    sums = (d.square().sum(), d.count_nonzero(), w.count_nonzero())
    return torch.stack([value.cpu().double() for value in sums])


def _describe(part: Part, unit: float | None) -> tuple[str, str, str]:
    if not part.powers():
        return part.identity(), "-", f"{part.strength:.3g}"
    ranges = [(_extremes(strength), power) for strength, power in part.powers()]
    scales = [
        _span([(unit / end) ** (1 / power) if end else torch.inf for end in ends]) for ends, power in ranges if unit
    ]
    return part.identity().replace("Prior", ""), ", ".join(scales) or "-", ", ".join(_span(ends) for ends, _ in ranges)


def _back_ends(term: Term) -> list[str]:
    w, items = sharding.local(term.param).detach(), (part.operands(term.param) for part in term.placed())
    if not w.numel():
        return []
    return [TORCH_OPS if item is None or not term.stores_zeros else back_end(w, item) for item in items]


def _extremes(value: Value) -> list[float]:
    if not isinstance(value, Tensor):
        return [value]
    return [end.item() for end in part.aminmax()] if (part := sharding.local(value)).numel() else []


def _span(ends: list[float]) -> str:
    return "..".join(dict.fromkeys(f"{end:.3g}" for end in sorted(ends)))


def _assumptions(terms: Terms) -> list[str]:
    size, noise = terms.dataset_size, terms.mse_noise
    if size is None:
        lines = ["Assumes a mean loss. Give dataset_size to see each strength as a scale."]
    elif noise is None:
        lines = [f"Assumes a loss that is the mean negative log-likelihood of {size:,} observations."]
    else:
        lines = [f"Assumes mse_loss over {size:,} target values, with noise of standard deviation {noise:.3g}."]
    if any(power == 2 for term in terms for part in term.parts for _, power in part.powers()):
        lines.append("A Gaussian strength is the weight_decay of SGD or Adam that it equals.")
    if names := sorted(
        {name for term in terms if term.trainable and not is_lazy(term.param) for name in _back_ends(term)}
    ):
        lines.append(f"Runs on {' and '.join(names)}.")
    if terms.multiplier != 1:
        lines.append(f"The strengths act times the multiplier, {terms.multiplier:.3g}.")
    if any(term.held is not None for term in terms):
        lines.append("A tuner has set the sparse strengths, and bound steps hold its zeros whatever the multiplier.")
    return [*lines, terms.remark] if terms.remark else lines
