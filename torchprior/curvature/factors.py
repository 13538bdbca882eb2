"""The Gauss-Newton matrix of the mean loss over all the data: whole, or as two factors for each parameter."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchprior.curvature.batches import join, split
from torchprior.curvature.inspection import signs_like
from torchprior.curvature.objective import Objective
from torchprior.curvature.products import Jacobian
from torchprior.kernels import blocks
from torchprior.kernels.batch import wide_dtype, widened
from torchprior.priors.precision import matrix_shape

PROBES = 64  # over the data, or more if it comes in more pieces. 32 keep old tasks about as well as 512.
# With few rows for their weights, adding so many up would take epochs. So they get a share of one, or some 15 ms.
FEWEST_PROBES, EPOCHS, FREE_MULTIPLY_ADDS = 8, 0.5, 1 << 29
PASS_MULTIPLY_ADDS = 3_000_000  # take as long as the fixed costs of one more pass, for each parameter
SAMPLES = 4  # A block is estimated from at least this many times as many vectors as it is wide.
WIDTHS = 576  # of both factors together: multiply-adds per weight in a step. A batch of 256 takes 512 to 768.
LONGEST = 8192  # A longer side is a vocabulary, whose neighbours are unrelated. It keeps a diagonal.
ROOM = 16 << 20  # bytes that the factors may take, where that is more than the parameters do
JACOBIAN_ROWS = 4096  # outputs whose derivatives in all the weights are held at once


class Factors:
    """Sums of ``g @ g.T`` and ``g.T @ g`` over probes ``g``, whose covariance is about ``left ⊗ right / trace``."""

    def __init__(self, param: Tensor, widths: Sequence[int]) -> None:
        self.shape = matrix_shape(param.shape)
        self.left, self.right = (
            param.new_zeros(blocks.count(size, width), width, width, dtype=wide_dtype(param.dtype))
            for size, width in zip(self.shape, widths, strict=True)
        )

    def add(self, probe: Tensor) -> None:
        g = probe.reshape(self.shape).to(self.left)
        self.left += blocks.gram(g, self.left.shape[1])
        self.right += blocks.gram(g.T, self.right.shape[1])


def affordable_widths(params: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Return the widths of the blocks in each parameter's two factors: the greatest that time and memory allow."""
    room, together = max(ROOM, sum(param.nbytes for param in params)), WIDTHS
    while True:
        widths = [_widths(param, together) for param in params]
        taken = sum(
            wide_dtype(param.dtype).itemsize * size * width
            for param, pair in zip(params, widths, strict=True)
            for size, width in zip(matrix_shape(param.shape), pair, strict=True)
        )
        if taken <= room or together == 2:
            return widths
        together = max(2, together * 3 // 4)


def _widths(param: Tensor, together: int) -> tuple[int, int]:
    if param.ndim < 2 or not param.numel():
        return 1, 1
    rows, columns = matrix_shape(param.shape)
    short, long = sorted((rows, columns))
    narrow = _width(short, min(together // 2, PROBES * long // SAMPLES))
    wide = _width(long, min(together - narrow, PROBES * short // SAMPLES))
    return (narrow, wide) if rows <= columns else (wide, narrow)


def _width(size: int, most: int) -> int:
    return 1 if size > LONGEST else blocks.count(size, blocks.count(size, most))


def kronecker(objective: Objective, loader: Iterable, factors: dict[Tensor, Factors]) -> None:
    """Fill empty ``factors``, with one forward and one backward pass over the data unless there are very few."""
    each = sum(param.numel() * (own.left.shape[1] + own.right.shape[1]) for param, own in factors.items())
    each += PASS_MULTIPLY_ADDS * len(factors)
    affordable = max(EPOCHS * objective.multiply_adds(), FREE_MULTIPLY_ADDS) / each
    probes, census, mean_over = min(max(affordable, FEWEST_PROBES), PROBES), objective.census(), objective.mean_over
    for batch in census.joined(loader, objective.chunk):
        # One probe is one backward pass, so a large batch is run in pieces. Its loss still sees all its rows together.
        pieces = _pieces(objective, batch, math.ceil(objective.rows / probes))
        outputs, targets = zip(*map(objective.forward, pieces), strict=True)
        output = torch.cat([each.detach() for each in outputs]) if len(outputs) > 1 else outputs[0]
        hessian, counts = census.add(output, torch.cat(targets))
        terms = getattr(counts, mean_over)
        repeats = max(1, round(probes * len(output) / objective.rows / len(pieces)))
        for _ in range(repeats if terms else 0):
            # The probes are those of the summed loss, which do not underflow in half precision.
            noise = signs_like(widened(output.detach())).mul_(math.sqrt(terms / repeats))
            for piece, cotangent in zip(outputs, hessian.root_times(noise).split(list(map(len, outputs))), strict=True):
                _probe(piece, cotangent, factors)
    objective.accept(census)
    if objective.mean_over != mean_over:  # Only the whole data show that masked terms count in the loss's mean.
        for own in factors.values():
            own.left.zero_()
            own.right.zero_()
        kronecker(objective, loader, factors)
        return
    (size,) = objective.totals(getattr(census.counts, mean_over))
    for own in factors.values():
        own.left, own.right = objective.total(own.left) / size, objective.total(own.right) / size


def _probe(output: Tensor, cotangent: Tensor, factors: dict[Tensor, Factors]) -> None:
    if output.requires_grad:
        grads = torch.autograd.grad(output, list(factors), cotangent.to(output), retain_graph=True, allow_unused=True)
        for own, grad in zip(factors.values(), grads, strict=True):
            if grad is not None:
                own.add(grad.to_dense())


def dense(objective: Objective, loader: Iterable, params: Sequence[Tensor]) -> Tensor:
    """Return the exact matrix, at a pass over the data for each weight. Only float64 keeps its small eigenvalues."""
    weights, size = sum(param.numel() for param in params), 0.0
    matrix = torch.zeros(weights, weights, dtype=torch.float64, device="cpu")
    basis = torch.eye(weights, dtype=params[0].dtype, device=params[0].device)
    for batch in join(loader, objective.chunk):
        with torch.no_grad():
            per_row = objective.forward(batch)[0][0].numel()
        for piece in _pieces(objective, batch, math.ceil(JACOBIAN_ROWS / per_row)):
            output, target = objective.forward(piece)
            hessian, counts = objective.likelihood.hessian_and_counts(output, target)
            size += (terms := getattr(counts, objective.mean_over))
            if terms and output.requires_grad:
                columns = Jacobian(output, params).each_times(basis.split(objective.backward_passes(len(output))))
                bent = torch.vmap(hessian.times)(widened(columns))
                left, right = (each.flatten(1).cpu().double() for each in (columns, bent))
                matrix.addmm_(left, right.T, alpha=terms)
    return objective.total(matrix + matrix.T) / (2 * objective.totals(size)[0])


def _pieces(objective: Objective, batch: Any, most_rows: int) -> list[Any]:
    """Cut a batch into even pieces, if its rows are independent."""
    return [batch] if objective.chunk is None else split(batch, most_rows)
