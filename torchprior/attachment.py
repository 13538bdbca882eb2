"""``attach`` and ``Priors``: the object that users hold."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from torchprior.core import density, report
from torchprior.core import state as saving
from torchprior.core.penalty import Penalty
from torchprior.core.terms import Terms
from torchprior.model.selection import Selector
from torchprior.optim.binding import Binding
from torchprior.optim.line_search import BoundPenalty
from torchprior.priors.stack import Stack


def attach(
    model: nn.Module,
    prior: Stack,
    *,
    on: "Selector | None" = None,
    exclude: "Selector | None" = None,
    dataset_size: int | None = None,
    mse_noise: float | None = None,
) -> "Priors":
    """Put a prior on a model's parameters. The model itself is left untouched.

    Args:
        model: Any module.
        prior: A :class:`Prior`, a ``torch.distributions.Distribution``, or a list of those with at most one
            sparse prior in it.
        on: Which parameters: a glob on names, a module type, a submodule, a parameter, ``WEIGHTS``, a
            predicate ``(name, parameter)``, or a list of those. By default all, as with ``weight_decay``.
        exclude: Parameters to leave out, in the same forms.
        dataset_size: How many terms the loss would average over on the whole training set, on all ranks
            together. It is never the batch size. A prior with a ``strength`` does not need it.
        mse_noise: Declares that the loss is ``mse_loss``, and that the targets have noise of this standard
            deviation. Without it the loss is taken to be a mean negative log-likelihood, so a ``scale`` under
            ``mse_loss`` needs it. In either case the loss must be a mean: a sum weakens the prior by the batch size.

    Example:
        >>> import torch
        >>> from torchprior import GaussianPrior
        >>> model = nn.Linear(2, 1, bias=False)
        >>> model.weight.data = torch.tensor([[3.0, 4.0]])
        >>> attach(model, GaussianPrior(scale=1.0), dataset_size=10).penalty().item()
        1.25
    """
    return Priors(Terms(model, dataset_size, mse_noise)).add(prior, on=on, exclude=exclude)


class Priors:
    """The priors on one model, as made by :func:`attach`. A parameter counts only while it requires grad."""

    # A misspelt attribute must raise, or the prior would silently keep its old strength.
    __slots__ = ("__weakref__", "_bindings", "_bound_penalty", "_penalty", "_terms")

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._penalty = Penalty(terms)
        self._bound_penalty = BoundPenalty(self._penalty)
        self._bindings: list[Binding] = []

    def add(self, prior: Stack, *, on: "Selector | None" = None, exclude: "Selector | None" = None) -> Self:
        """Put another prior, or a list of them, on other parameters, and return ``self``."""
        if self._bindings:
            raise RuntimeError("Priors cannot be added while bound. Add them first, or call remove() on the handle.")
        self._terms.add(prior, on, exclude)
        return self

    def penalty(self) -> Tensor:
        """Return the term to add to a mean loss: 0-dim, twice differentiable, constants dropped.

        While the priors are bound it has its value but no gradient, so that they do not count twice.
        """
        if self._bindings:
            return self._bound_penalty()
        value = self._penalty()
        if value.requires_grad and _under_opacus(self._terms):
            raise RuntimeError(
                "Opacus builds gradients from the examples alone, and would drop this penalty. "
                "Use priors.bind(optimizer)."
            )
        return value

    def bind(self, *optimizers: Optimizer) -> Binding:
        """Apply the priors in every step of these optimizers, where ``weight_decay`` acts.

        Sparse priors give exact zeros this way. The binding lasts until ``remove()`` is called on the result,
        which is also a context manager.

        Example:
            >>> import torch
            >>> from torchprior import LaplacePrior
            >>> model = nn.Linear(2, 1, bias=False)
            >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
            >>> with attach(model, LaplacePrior(strength=1.0)).bind(optimizer):
            ...     for _ in range(50):
            ...         optimizer.zero_grad()
            ...         ((model.weight - torch.tensor([3.0, 0.5])) ** 2 / 2).sum().backward()
            ...         optimizer.step()
            >>> model.weight.data
            tensor([[2., 0.]])
        """
        return Binding(self, self._terms, self._bound_penalty, optimizers, self._bindings)

    @property
    def multiplier(self) -> float:
        """A factor on ``penalty()`` and on bound steps, for warm-ups and schedules. ``log_prob()`` ignores it."""
        return self._terms.multiplier

    @multiplier.setter
    def multiplier(self, value: float) -> None:
        self._terms.set_multiplier(value)

    def log_prob(self) -> Tensor:
        """Return the normalised log-density of all the attached parameters, as a 0-dim tensor."""
        return density.log_prob(self._terms)

    def sparsity(self) -> float:
        """Return the share of the elements under sparse priors that are exactly at ``loc``; 0 if there are none."""
        return report.sparsity(self._terms)

    def masks(self) -> dict[str, Tensor]:
        """Return, for each parameter under a sparse prior, a tensor that is true where a weight is off ``loc``."""
        return report.masks(self._terms)

    def summary(self) -> str:
        """Return a table of all parameters and their priors. ``spread`` is the RMS distance from ``loc``."""
        return report.summary(self._terms)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of all that a resumed run needs. It loads with ``weights_only=True``."""
        return saving.save(self._terms)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved state, strengths included, before or after ``bind``: all of it, or none."""
        saving.load(self._terms, state)

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        # Not the table: under FSDP2 that needs every rank, and debuggers and loggers call repr on one.
        return f"<Priors on {len(self._terms.of)} parameters of {type(self._terms.model).__name__}>"

    # A copy is not bound, since copies of an optimizer lose their hooks.
    def __getstate__(self) -> Terms:
        return self._terms

    def __setstate__(self, terms: Terms) -> None:
        Priors.__init__(self, terms)


def terms_of(priors: Priors) -> Terms:
    """Return the state of ``priors``, for a tuner or a posterior."""
    if not isinstance(priors, Priors):
        raise TypeError(f"priors must be the result of attach(model, prior), got {type(priors).__name__}.")
    return priors._terms


def is_bound(priors: Priors) -> bool:
    return bool(priors._bindings)


def bears_any_strength(priors: Priors) -> bool:
    """Say whether the priors are bound, and only to optimizers that no strength can make diverge."""
    return is_bound(priors) and all(binding._normalises_steps() for binding in priors._bindings)


def _under_opacus(terms: Terms) -> bool:
    for term in terms:
        if term.param.requires_grad:
            return hasattr(term.param, "grad_sample")
    return False
