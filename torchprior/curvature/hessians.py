"""The Hessian ``B`` of one batch's loss in the model's outputs, in the forms that it can take."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torchprior.curvature.inspection import batched

Loss = Callable[[Tensor, Tensor], Tensor]
VOCABULARY = 1000  # With this many classes, differentiating a loss twice can cost more than the model does.
AT_ONCE = 1 << 22  # numbers in the products that are taken together for dense blocks, if each needs a block's worth


class Derivatives:
    """A loss at one point, by autograd. The point is cut off from the model's graph."""

    @torch.enable_grad()
    def __init__(self, loss: Loss, output: Tensor, target: Tensor) -> None:
        self.output, self.target = output.detach().requires_grad_(), target
        value = loss(self.output, target)
        (self._gradient,) = torch.autograd.grad(value, self.output, create_graph=True)
        self.value, self.gradient = value.detach(), self._gradient.detach()

    def times(self, v: Tensor) -> Tensor:
        """Return ``B v``."""
        if not self._gradient.requires_grad:
            return torch.zeros_like(v)
        return torch.autograd.grad(self._gradient, self.output, v, retain_graph=True, materialize_grads=True)[0]


class Hessian(ABC):
    """Negative curvature is left out of the products, and noted in ``lowest``."""

    diagonal: Tensor  # in the shape of the output
    lowest: Tensor  # the lowest eigenvalue, or 0

    def eigenvalues(self) -> Tensor:
        """Return the eigenvalues, or a good guess at them, in the shape of the output."""
        return self.diagonal

    def rank(self) -> Tensor:
        """Return about how many directions in the outputs have a curvature that matters."""
        return self.diagonal.count_nonzero()

    @abstractmethod
    def times(self, v: Tensor) -> Tensor:
        """Return ``B v``."""

    @abstractmethod
    def root_times(self, v: Tensor) -> Tensor:
        """Return ``R v``, where ``R R' = B``."""


class Diagonal(Hessian):
    """Of a loss with one term for each output."""

    def __init__(self, at: Derivatives) -> None:
        diagonal = at.times(torch.ones_like(at.gradient))
        self.diagonal, self.lowest = diagonal.clamp(min=0), diagonal.min()

    def times(self, v: Tensor) -> Tensor:
        return self.diagonal * v

    def root_times(self, v: Tensor) -> Tensor:
        return self.diagonal.sqrt() * v


class Averaged(Diagonal):
    """Of a loss such as Huber's, which curves only near the target: its mean curvature over the usual errors."""

    def __init__(self, loss: Loss, at: Derivatives) -> None:
        output = at.output.detach()
        errors = (output - at.target.reshape(output.shape))[at.gradient != 0].abs()
        reach = errors.nanmedian().nan_to_num(1)
        below, above = (Derivatives(loss, output + side * reach, at.target).gradient for side in (-1, 1))
        used = above.abs() + below.abs() > 0
        self.diagonal = used * ((above - below)[used].mean() / (2 * reach)).nan_to_num(0)
        self.lowest = self.diagonal.min()


class Softmax(Hessian):
    """Of a cross-entropy over ``dim``: ``share * (diag(p) - p p')``, where a term has that share of the loss."""

    def __init__(self, loss: Loss, output: Tensor, target: Tensor, dim: int) -> None:
        self._output, self.dim = output, dim
        shares = _plain_shares(loss, output, target, dim) if output.shape[dim] >= VOCABULARY else None
        shares = _shares(loss, output, target, dim) if shares is None else shares
        self.shares, self.lowest = shares.clamp(min=0), shares.min()

    @cached_property
    def p(self) -> Tensor:
        return self._output.softmax(self.dim)

    @cached_property
    def diagonal(self) -> Tensor:  # type: ignore[override]
        return self.shares * self.p * (1 - self.p)

    def eigenvalues(self) -> Tensor:
        # One is 0, since only differences of logits count. The two likeliest classes share a direction.
        largest, classes = self.diagonal.topk(2, self.dim)
        merged = torch.cat([largest.sum(self.dim, keepdim=True), 0 * self.shares], self.dim)
        return self.diagonal.scatter(self.dim, classes, merged)

    def rank(self) -> Tensor:
        # Only the classes that are in doubt count, and one of them is fixed by the others.
        classes = self.diagonal.sqrt().sum(self.dim).square() / self.diagonal.sum(self.dim)
        return (classes - 1).clamp(min=1).nan_to_num(0).sum()

    def times(self, v: Tensor) -> Tensor:
        return self.shares * self.p * (v - (self.p * v).sum(self.dim, keepdim=True))

    def root_times(self, v: Tensor) -> Tensor:
        v = (self.shares * self.p).sqrt_() * v
        return v.addcmul(self.p, v.sum(self.dim, keepdim=True), value=-1)


def _shares(loss: Loss, output: Tensor, target: Tensor, dim: int) -> Tensor:
    # The shares do not depend on the outputs. They are read at 0, where no class is saturated.
    at, classes = Derivatives(loss, torch.zeros_like(output), target), output.shape[dim]
    first = torch.zeros_like(output)
    first.narrow(dim, 0, 1).fill_(1)
    return at.times(first).narrow(dim, 0, 1).nan_to_num(0) * classes**2 / (classes - 1)


@torch.no_grad()
def _plain_shares(loss: Loss, output: Tensor, target: Tensor, dim: int) -> Tensor | None:
    """Return equal shares for the labels that are not negative, if the loss's value on this batch bears them out."""
    if target.dtype != torch.int64 or target.shape != output.select(dim, 0).shape or target.max() >= output.shape[dim]:
        return None
    labels = target.unsqueeze(dim)
    used = labels >= 0
    losses = -output.log_softmax(dim).gather(dim, labels.clamp(min=0))[used]
    # Terms that are all alike would have the same mean under any weights.
    is_telling = len(losses) > 1 and losses.std() > losses.mean() / 10
    is_plain = is_telling and math.isclose(losses.mean(), loss(output, target), rel_tol=1e-6)
    return used.to(output.dtype) / len(losses) if is_plain else None


class Blocks(Hessian):
    """Of any other loss: a dense block for each set of outputs that it mixes, which is those along ``dims``."""

    def __init__(self, at: Derivatives, dims: tuple[int, ...]) -> None:
        self.dims, self.last = dims, tuple(range(-len(dims), 0))
        self.shape = at.gradient.movedim(dims, self.last).shape
        size = math.prod(self.shape[-len(dims) :])
        basis = torch.eye(size, dtype=at.gradient.dtype, device=at.gradient.device)
        count = at.gradient.numel() // size
        columns = batched(
            lambda unit: [self._rows(at.times(self._unrows(unit.expand(count, size))))],
            basis.split(max(1, AT_ONCE // (count * size**2))),
        )
        blocks = columns[0].movedim(0, -1)
        # In float32, eigh fails to converge on blocks with many equal eigenvalues, such as Cox's loss has.
        values, vectors = torch.linalg.eigh(blocks.nan_to_num(0, 0, 0).cpu().double())
        self.root, self.lowest = (vectors * values.clamp(min=0).sqrt().unsqueeze(1)).to(blocks), values.min()
        self.diagonal = self._unrows(self.root.square().sum(-1))

    def eigenvalues(self) -> Tensor:
        return self._unrows(self.root.square().sum(-2))

    def _rows(self, v: Tensor) -> Tensor:
        return v.movedim(self.dims, self.last).reshape(-1, self.shape[self.last[0] :].numel())

    def _unrows(self, rows: Tensor) -> Tensor:
        return rows.reshape(self.shape).movedim(self.last, self.dims)

    def times(self, v: Tensor) -> Tensor:
        return self._unrows(self.root @ (self.root.mT @ self._rows(v).unsqueeze(-1)))

    def root_times(self, v: Tensor) -> Tensor:
        return self._unrows(self.root @ self._rows(v).unsqueeze(-1))
