"""A model that is linear in its parameters, held as its Jacobian, so that many fits can be tried without running it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchprior.curvature import summed
from torchprior.curvature.batches import join
from torchprior.curvature.objective import Objective
from torchprior.curvature.products import Jacobian
from torchprior.kernels.batch import widened

ROWS = 128  # in one backward pass. Its work grows with their square.
ALL = slice(None)
TRUSTED = 1e-3  # A quadratic loss's expansion is exact, but rounding spoils it below this share of the present loss.


class LinearModel:
    """Its weights are flat, in float64 on the CPU, and count from where the parameters stand now."""

    def __init__(self, objective: Objective, params: Sequence[Tensor]) -> None:
        self.objective = objective
        read = []
        for batch in objective.batches(ROWS):
            output, target = objective.forward(batch)
            self.eps = torch.finfo(output.dtype).eps
            read.append((widened(output.detach()), target, _dense(Jacobian(output, params))))
        joined = join(read, objective.chunk and int(objective.rows))
        # Each piece has a row of its Jacobian for each weight.
        self.pieces = [(output, target, _transposed(rows)) for output, target, rows in joined]
        self.hessian: Tensor | None = None  # kept where it never changes, and is smaller than the Jacobian
        weights = sum(param.numel() for param in params)
        if objective.likelihood.is_quadratic and weights < objective.observations:
            self.hessian = Expansion(self, torch.zeros(weights, dtype=torch.float64, device="cpu")).hessian(ALL, ALL)

    def outputs(self, piece: int, weights: Tensor) -> Tensor:
        output, _, jacobian = self.pieces[piece]
        return (output.flatten().cpu() + weights @ jacobian).view(output.shape)


class Expansion:
    """The summed loss around ``weights``. ``rows`` and ``columns`` are places among the weights.

    A likelihood's ``dispersion`` is at least 1, though a classifier that separates the data has ``measured`` less.
    """

    def __init__(self, model: LinearModel, weights: Tensor) -> None:
        self._objective, self.weights, self._whole = model.objective, weights, model.hessian
        self._pieces = []
        for index, (like, target, jacobian) in enumerate(model.pieces):
            output = model.outputs(index, weights)
            share = summed.Summed(self._objective, output.to(like), target)
            if share.weight:
                self._pieces.append((output, target, jacobian, share))
        shares = [share for *_, share in self._pieces]
        (self.loss,) = self._objective.totals(sum(share.loss for share in shares))
        self.measured = summed.dispersion(self._objective, [share.moments for share in shares])
        self.dispersion = self.measured if self._objective.likelihood.has_noise else max(self.measured, 1)
        self.gradient = self._total([j @ _on_cpu(share.residuals[None])[0] for _, _, j, share in self._pieces])

    def _total(self, values: list[Tensor]) -> Tensor:
        return self._objective.total(sum(values[1:], values[0]))

    def hessian(self, rows: Tensor | slice, columns: Tensor | slice) -> Tensor:
        if self._whole is not None:
            return self._whole[:, columns][rows]
        return self._total([j[rows] @ _bent(share, j[columns]).T for _, _, j, share in self._pieces])

    def diagonal(self) -> Tensor:
        if self._whole is not None:
            return self._whole.diagonal()
        return self._total([_bent(share, j).mul_(j).sum(1) for _, _, j, share in self._pieces])

    def seen_variances(self, columns: Tensor, directions: Tensor) -> Tensor:
        """Return the gradient's variance as the residuals show it, along each row of ``directions``."""
        return self._total([s.seen_variances(_as_outputs(s, directions @ j[columns])) for _, _, j, s in self._pieces])

    def losses(self, columns: Tensor, moves: Tensor) -> Tensor:
        """Return the true loss after each row of ``moves``, or infinity where there is none."""
        if self._whole is not None:
            mean_gradients = self.gradient[columns] + moves @ self.hessian(columns, columns) / 2  # along each move
            expanded = self.loss + (moves * mean_gradients).sum(1)
            if (expanded > TRUSTED * self.loss).all():
                return expanded
        found, loss = [], self._objective.likelihood.loss
        for output, target, jacobian, share in self._pieces:
            outputs = _as_outputs(share, output.flatten() + moves @ jacobian[columns])
            found.append(share.weight * torch.stack([loss(each, target) for each in outputs]).cpu().double())
        return self._total(found).nan_to_num(torch.inf, torch.inf)


def _dense(jacobian: Jacobian) -> Tensor:
    """Return it on the CPU, in the shape of the output with a last dimension for the weights."""
    shape, rows = jacobian.output.shape, []
    places = torch.arange(shape.numel(), device=jacobian.output.device)
    for some in places.split(ROWS):
        gradients = jacobian.each_transposed((places == some[:, None]).view(-1, *shape))
        rows.append(torch.cat([each.reshape(len(some), -1).cpu() for each in gradients], 1))
    return torch.cat(rows).view(*shape, -1)


def _transposed(rows: Tensor) -> Tensor:
    return rows.flatten(0, -2).T.to(torch.float64, memory_format=torch.contiguous_format)


def _as_outputs(share: summed.Summed, rows: Tensor) -> Tensor:
    return rows.to(share.residuals).view(-1, *share.residuals.shape)


def _on_cpu(outputs: Tensor) -> Tensor:
    return outputs.flatten(1).cpu().double()


def _bent(share: summed.Summed, rows: Tensor) -> Tensor:
    if (diagonal := share.diagonal) is not None:
        return rows * _on_cpu(diagonal[None])
    return _on_cpu(share.times(_as_outputs(share, rows))) if len(rows) else rows
