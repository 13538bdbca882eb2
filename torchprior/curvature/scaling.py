"""How a model's output answers when weights move along given directions, as when they grow. One batch shows it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchprior.curvature.inspection import signs_like
from torchprior.curvature.objective import Objective
from torchprior.curvature.products import Jacobian
from torchprior.kernels.batch import widened

DRAWS = 4  # With so many random views of the output, a real effect looks negligible once in 5,000 times.
NEGLIGIBLE = 0.1  # an effect beside that of a random move; the eps in a normalisation leaves some
STRAIGHT = 0.02  # the bend in a linear model's output that rounding can explain, even in bfloat16


class Effects:
    """The slope of the output along each parameter's direction."""

    def __init__(self, objective: Objective, batch: Any, directions: Mapping[Tensor, Tensor]) -> None:
        params = list(directions)
        with batch_statistics(objective):
            jacobian = Jacobian(objective.forward(batch)[0], params)
        draws = []
        for _ in range(DRAWS):
            pieces = jacobian.transposed_times(signs_like(jacobian.output)).split([param.numel() for param in params])
            products = [piece * d.flatten().to(piece) for piece, d in zip(pieces, directions.values(), strict=True)]
            draws.append(torch.stack([torch.stack([each.sum(), each.square().sum()]) for each in products]))
        self._sums = dict(zip(params, objective.total(torch.stack(draws, -1)).cpu(), strict=True))

    def is_negligible(self, params: Sequence[Tensor]) -> bool:
        """Say whether moving these together does nothing, though each weight alone matters."""
        slopes, squares = torch.stack([self._sums[param] for param in params]).sum(0)
        return bool(slopes.square().sum() < NEGLIGIBLE**2 * squares.sum())


@torch.no_grad()
def is_linear(objective: Objective, batch: Any, directions: Mapping[Tensor, Tensor]) -> bool:
    """Say whether the output moves in a straight line as the directions are taken off the weights."""

    def output(step: float) -> Tensor:
        with moved(directions, step):
            return widened(objective.forward(batch)[0]).clone()

    start, middle, end = output(-1), output(-0.5), output(0)
    bend, rise = objective.totals(*(float(change.square().sum()) for change in (end - 2 * middle + start, end - start)))
    return bend <= STRAIGHT**2 * rise


@contextmanager
def moved(directions: Mapping[Tensor, Tensor], step: float) -> Iterator[None]:
    """Move each parameter along its direction for a while."""
    with ExitStack() as undo:
        for param, direction in directions.items():
            undo.callback(setattr, param, "data", param.data)
            param.data = param.data + step * direction.to(param.dtype)
        yield


@contextmanager
def batch_statistics(objective: Objective) -> Iterator[None]:
    """Have batch normalisation work on the batch's own statistics, as in training, where it undoes any scaling."""
    with ExitStack() as undo:
        for module in objective.model.modules():
            if isinstance(module, nn.modules.batchnorm._NormBase) and objective.batch_size > 1:
                for name in ("running_mean", "running_var"):
                    undo.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, None)
        yield
