"""Products with the Gauss-Newton matrix ``H = J' B J`` of a whole network, one batch's graph at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchprior.curvature.likelihood import Likelihood
from torchprior.curvature.sample import Forward
from torchprior.kernels.batch import wide_dtype


class Curvature:
    """Vectors are flat, over ``params``. ``total`` adds a tensor up over the ranks."""

    def __init__(
        self,
        params: Sequence[Tensor],
        sample: Sequence[tuple[Any, Tensor]],
        forward: Forward,
        likelihood: Likelihood,
        total: Callable[[Tensor], Tensor],
    ) -> None:
        self.params, self.sample, self.forward = params, sample, forward
        self.likelihood, self.total = likelihood, total
        self.sizes = [param.numel() for param in params]
        self.dtype = wide_dtype(params[0].dtype)
        self._only = _Graph(self, *sample[0]) if len(sample) == 1 else None

    def _sum(self, each: Callable[["_Graph"], Tensor], *shape: int) -> Tensor:
        result = self.params[0].new_zeros((*shape, sum(self.sizes)), dtype=self.dtype)
        for batch, weights in self.sample:
            result += each(self._only or _Graph(self, batch, weights))
        return self.total(result)

    def probe(self) -> Tensor:
        """Return a random vector whose covariance is ``H``."""
        return self._sum(_Graph.probe)

    def pull(self) -> Tensor:
        """Return minus the gradient of the summed negative log-likelihood."""
        return self._sum(_Graph.pull)

    def times(self, v: Tensor) -> Tensor:
        return self._sum(lambda graph: graph.times(v))

    def dense(self) -> Tensor:
        basis = torch.eye(sum(self.sizes), dtype=self.dtype, device=self.params[0].device)
        return self._sum(lambda graph: torch.stack([graph.times(v) for v in basis]), len(basis))


class _Graph:
    def __init__(self, whole: Curvature, batch: Any, weights: Tensor) -> None:
        self.whole = whole
        self.output, self.target = whole.forward(batch)
        self.p = whole.likelihood.diagonal(self.output)
        weights = weights.to(self.p).view(-1, *[1] * (self.p.ndim - 1))
        self.weights = weights * whole.likelihood.counted(self.output, self.target)
        self._transposed: tuple[Tensor, Sequence[Tensor | None]] | None = None

    def _back(self, cotangent: Tensor, create_graph: bool = False) -> Sequence[Tensor | None]:
        options = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
        return torch.autograd.grad(self.output, self.whole.params, cotangent.to(self.output.dtype), **options)

    def _flat(self, grads: Sequence[Tensor | None]) -> Tensor:
        def parts() -> Iterator[Tensor]:
            for param, grad in zip(self.whole.params, grads, strict=True):
                dense = torch.zeros_like(param) if grad is None else grad.to_dense()
                yield dense.flatten().to(self.whole.params[0].device, self.whole.dtype)

        return torch.cat(list(parts()))

    def probe(self) -> Tensor:
        signs = (2 * torch.randint(2, self.p.shape) - 1).to(self.p)
        return self._flat(self._back(self.weights.sqrt() * self.whole.likelihood.root_times(self.p, signs)))

    def pull(self) -> Tensor:
        return self._flat(self._back(self.weights * self.whole.likelihood.residual(self.output, self.target)))

    def times(self, v: Tensor) -> Tensor:
        # J' c is linear in c, and its derivative there is J. More ops support this than forward mode.
        if self._transposed is None:
            cotangent = torch.zeros_like(self.output, requires_grad=True)
            self._transposed = cotangent, self._back(cotangent, create_graph=True)
        cotangent, grads = self._transposed
        pairs = zip(grads, v.split(self.whole.sizes), strict=True)
        used = [(grad.to_dense(), part.view(grad.shape).to(grad)) for grad, part in pairs if grad is not None]
        outputs, parts = zip(*used, strict=True)
        (moved,) = torch.autograd.grad(outputs, cotangent, parts, retain_graph=True)
        return self._flat(self._back(self.weights * self.whole.likelihood.times(self.p, moved)))
