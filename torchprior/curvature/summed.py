"""The summed loss of some rows around given outputs, and what noise in their targets does to its gradient."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchprior.curvature.hessians import Averaged, Diagonal
from torchprior.curvature.inspection import signs_like
from torchprior.curvature.objective import Objective


class Summed:
    """These rows' share in the loss summed over the training set. The shares of all ranks add up to the whole.

    Noise gives the gradient in the weights a covariance of ``dispersion * J' B J``.

    Attributes:
        weight: The factor from the rows' mean loss to their share.
        residuals: The share's gradient in the outputs.
        moments: The shares in the sums that :func:`dispersion` needs.
        has_own_noise: Each row's residuals show that row's noise. They do not if the loss ties rows together.
    """

    def __init__(self, objective: Objective, output: Tensor, target: Tensor) -> None:
        likelihood, self._copies = objective.likelihood, objective.copies
        at, self._hessian = likelihood.derivatives(output, target)
        self.weight = getattr(likelihood.counts(at, self._hessian), objective.mean_over) / self._copies
        if likelihood.has_noise and not likelihood.is_quadratic:
            self._hessian = Averaged(likelihood.loss, at)
        masked = not self.weight and output.isfinite().all()  # The loss is then a mean of nothing.
        self.loss = 0.0 if masked else self.weight * float(at.value)
        self.residuals = torch.zeros_like(at.gradient) if masked else self.weight * at.gradient
        errors, trace = self.residuals.cpu().double(), self.weight * float(self._hessian.diagonal.sum())
        sums = self._copies * errors.square().sum(), trace, errors.sum(), errors.numel() / self._copies
        self.moments = errors.new_tensor(list(map(float, sums)))
        self.has_own_noise = 0 not in likelihood.mixed

    @property
    def diagonal(self) -> Tensor | None:
        """``B``, if it is diagonal."""
        return self.weight * self._hessian.diagonal if isinstance(self._hessian, Diagonal) else None

    def times(self, vectors: Tensor) -> Tensor:
        """Return ``B v`` for each of ``vectors``."""
        return self.weight * torch.vmap(self._hessian.times)(vectors)

    def assumed_noise(self, count: int, block: int) -> Iterator[Tensor]:
        """Give blocks of ``count`` vectors in all, whose outer products add up to ``B`` on average."""
        signs = signs_like(self.residuals) * math.sqrt(self.weight)
        return map(torch.vmap(self._hessian.root_times), _dealt(signs, count, block))

    def seen_noise(self, count: int, block: int) -> Iterator[Tensor]:
        """Do the same for the outer products of each row's own residuals."""
        signs = signs_like(self.residuals.new_empty(_column(self.residuals)))
        return _dealt(signs * self.residuals * math.sqrt(self._copies), count, block)

    def seen_variances(self, vectors: Tensor) -> Tensor:
        """Return the gradient's variance as each row's own residuals show it, or 0, along each of ``vectors``."""
        rows = (vectors * self.residuals).reshape(*vectors.shape[:2], -1).sum(2).cpu().double()
        return self.has_own_noise * self._copies * rows.square().sum(1)


def dispersion(objective: Objective, moments: Sequence[Tensor], *, centred: bool = False) -> float:
    """Return the squared residuals over the trace of ``B``, given the ``moments`` of this rank's shares.

    That is 1 for a likelihood that is right, and twice the noise's variance for a squared error. ``centred`` leaves
    out a mean error, which is no noise: a bias has yet to learn it.
    """
    squares, trace, total, count = objective.total(torch.stack(list(moments)).sum(0)).tolist()
    if centred and objective.likelihood.has_noise:
        squares -= total * total / count
    return squares / trace if trace else 0 * squares


def _dealt(values: Tensor, count: int, block: int) -> Iterator[Tensor]:
    """Deal the rows out to ``count`` vectors. With as many vectors as rows, nothing is left to chance."""
    hands = torch.arange(len(values), device=values.device).remainder(count).view(_column(values))
    for numbers in torch.arange(min(count, len(values)), device=values.device).split(block):
        yield values * (hands == numbers.view(-1, *[1] * values.ndim))


def _column(values: Tensor) -> tuple[int, ...]:
    return len(values), *[1] * (values.ndim - 1)
