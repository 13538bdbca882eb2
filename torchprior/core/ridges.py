"""Each weight's precision under the attached priors: the diagonal that a posterior takes over from them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchprior.core.grouping import groupings
from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.kernels.batch import wide_dtype, widened
from torchprior.priors.parts import Density, Part
from torchprior.priors.posterior import Share

WAY_OUT = "Attach a GaussianPrior to the trained model's stored parameters, and pass those priors to posterior."


def precisions(terms: Terms, params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Return a tensor that broadcasts to each parameter. It is 0 where there is no prior, which is a flat one."""
    assert terms.unit is not None
    found = {param: param.new_zeros((), dtype=wide_dtype(param.dtype)) for param in params}
    live = terms.live()
    for term in live:
        if term.computed:
            raise ValueError(f"A posterior is on stored parameters, and {term.name!r} is computed. {WAY_OUT}")
        for part in term.placed():
            found[term.param] = found[term.param] + _precision(term, part, terms.unit)
    # A sparse prior has no curvature. A group that it keeps at zero gets its variance, which is (size + 1) * scale**2.
    for grouping in groupings(live):
        rate = grouping.common([_sparse_strength(term) for term in grouping.terms]) / terms.unit
        at_zeros = torch.where(grouping.norms() == 0, rate.square() / (grouping.sizes() + 1), 0)
        for term, precision in zip(grouping.terms, grouping.spread(at_zeros), strict=True):
            found[term.param] = found[term.param] + precision.to(found[term.param])
    return {param: _compact(precision) for param, precision in found.items()}


def _precision(term: Term, part: Part, unit: float) -> Tensor | float:
    if isinstance(part, Share):
        return part.prior._parameters[part.name]["ridge"].to(term.param.device, wide_dtype(term.param.dtype))
    return (_second_derivatives(term, part) if isinstance(part, Density) else part.curvature()) / unit


@torch.enable_grad()
def _second_derivatives(term: Term, part: Density) -> Tensor:
    """Return the curvature at the present weights, or 0 where it is negative, as in a heavy tail."""
    w = widened(term.param.detach()).requires_grad_()
    uneven = torch.arange(w.numel(), device=w.device).cos().view(w.shape).to(w)
    diagonal, product = (torch.autograd.functional.vhp(part.value, w, v)[1] for v in (torch.ones_like(w), uneven))
    if (product - diagonal * uneven).norm() > 1e-4 * product.norm():  # beyond rounding in float32
        raise ValueError(
            f"{part.prior!r} ties the weights of {term.name!r} together, which posterior cannot take over. {WAY_OUT}"
        )
    return diagonal.clamp(min=0)


def _sparse_strength(term: Term) -> Tensor | float:
    # A tuner that holds zeros has taken the strength off.
    return (term.placed()[term.centred] if term.held is None else term.stated_centre()).strength


def _compact(precision: Tensor) -> Tensor:
    """Return one number if all are equal."""
    values = precision.flatten()
    return values[:1].sum() if (values == values[:1]).all() else precision
