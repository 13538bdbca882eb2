"""How well a layer's other inputs can stand in for some of them, estimated from its gradients alone.

Take the weights and the gradient ``g`` as matrices with one column per slice. Where the slices are a layer's inputs,
the mean of ``g.T @ g`` is in proportion to their second moments. Only blocks along its diagonal are kept.
"""

from typing import Any

import torch
from torch import Tensor

from torchprior.kernels.batch import wide_dtype
from torchprior.kernels.blocks import split
from torchprior.priors.values import outlasting
from torchprior.tuning.sensitivity import blocks_shape, padded_diagonal

DAMPING = 0.1  # Added to the diagonal of the correlations. From 0.02 to 0.2 did equally well.


class Redundancy:
    """The moments of one parameter's slices along ``dim``, in blocks of up to ``block``, and what is made of them."""

    @outlasting()
    def __init__(self, param: Tensor, dim: int, block: int) -> None:
        self._dim, self._width, self.samples = dim, param.shape[dim], 0.0
        shape, dtype = blocks_shape(self._width, block), wide_dtype(param.dtype)
        self.moments = torch.zeros(shape, dtype=dtype, device=param.device)
        # Row s says what the layer loses of its inputs once the rest have made up for slice s and its group.
        self.unexplained = self._identity().expand(shape).to(dtype).contiguous()

    @outlasting()
    def follow(self, param: Tensor) -> None:
        """Move to wherever the weights now are."""
        place = param.device, wide_dtype(param.dtype)
        self.moments, self.unexplained = self.moments.to(*place), self.unexplained.to(*place)

    def observe(self, grad: Tensor) -> Tensor:
        """Take in a gradient. Return the part of each slice's that no other group can take over."""
        columns = self._blocks(grad)
        self.moments.baddbmm_(columns.mT, columns)
        self.samples += columns.shape[1]
        return self._unblocked(columns @ self.unexplained.mT, grad)

    def compensation(self, w: Tensor, cut: Tensor, kept: Tensor) -> Tensor:
        """Return the change in the ``kept`` slices that best makes up for the ``cut`` ones: a ridge regression."""
        (correlations, scale), stays = self._correlations(cut | kept), self._blocks(kept)
        among_kept = correlations * (stays.mT & stays | self._identity())
        stand_ins = torch.linalg.solve(among_kept, correlations * (stays.mT & self._blocks(cut)))
        return self._unblocked((self._blocks(w) * scale) @ stand_ins.mT / scale, w)

    def update(self, labels: Tensor, kept: Tensor, memory: float) -> None:
        """Regress each group on all other ``kept`` slices, and then let the moments fade to the share ``memory``."""
        (correlations, scale), numbers = self._correlations(kept), self._blocks(labels + 1)
        inverse, together = torch.linalg.inv(correlations), (numbers.mT == numbers) & (numbers > 0) | self._identity()
        self.unexplained = torch.linalg.solve(inverse * together, inverse).contiguous() * scale.mT / scale
        self.moments *= memory
        self.samples *= memory

    def _correlations(self, among: Tensor) -> tuple[Tensor, Tensor]:
        """Return the damped correlations, which are 0 for slices not ``among`` those marked, and the slices' scales."""
        scale, marked = padded_diagonal(self.moments).sqrt()[:, None], self._blocks(among)
        correlations = self.moments / scale.mT / scale * (marked.mT & marked)
        # A block from fewer samples than it has slices shows correlations that are not there.
        doubt = marked.sum(-1) / max(self.samples, 1)
        correlations.diagonal(dim1=1, dim2=2).copy_(1 + DAMPING + doubt)
        return correlations, scale

    def _identity(self) -> Tensor:
        return torch.eye(self.moments.shape[-1], dtype=torch.bool, device=self.moments.device)

    def _blocks(self, values: Tensor) -> Tensor:
        """Return (blocks, the other dimensions as one, slices), with zeros beyond the last slice."""
        return split(values.movedim(self._dim, 0).reshape(self._width, -1), self.moments.shape[-1]).mT

    def _unblocked(self, blocks: Tensor, like: Tensor) -> Tensor:
        matrix = blocks.transpose(0, 1).flatten(1)[:, : self._width]
        return matrix.reshape(like.movedim(self._dim, -1).shape).movedim(-1, self._dim)

    def state(self) -> dict[str, Any]:
        return {"moments": self.moments.clone(), "unexplained": self.unexplained.clone(), "samples": self.samples}

    def load(self, state: dict[str, Any]) -> None:
        self.moments.copy_(state["moments"])
        self.unexplained.copy_(state["unexplained"])
        self.samples = state["samples"]
