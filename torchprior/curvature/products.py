"""Products with the Gauss-Newton matrix ``H = J' B J`` of a whole network, one batch's graph at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from torchprior.curvature.batches import Forward
from torchprior.curvature.inspection import batched, signs_like
from torchprior.curvature.likelihood import Likelihood
from torchprior.curvature.sample import Examples
from torchprior.kernels.batch import widened


class Jacobian:
    """Of ``output`` in ``params``. Vectors over the parameters are flat, and in float32 at least."""

    def __init__(self, output: Tensor, params: Sequence[Tensor]) -> None:
        self.output, self.params = output, params

    def _back(self, cotangent: Tensor, create_graph: bool = False) -> Sequence[Tensor | None]:
        options = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
        return torch.autograd.grad(self.output, self.params, cotangent.to(self.output.dtype), **options)

    def transposed_times(self, cotangent: Tensor) -> Tensor:
        pairs = zip(self.params, self._back(cotangent), strict=True)
        return flat([torch.zeros_like(param) if grad is None else grad.to_dense() for param, grad in pairs])

    def each_transposed(self, cotangents: Tensor) -> list[Tensor]:
        """Return ``J' c`` for each of ``cotangents``: a tensor for each parameter, with that leading dimension."""

        def back(cotangent: Tensor) -> list[Tensor]:
            pairs = zip(self.params, self._back(cotangent), strict=True)
            grads = (torch.zeros_like(param) if grad is None else grad for param, grad in pairs)
            return [widened(grad.to_dense() if grad.is_sparse else grad) for grad in grads]  # vmap has no to_dense.

        return batched(back, [cotangents])

    @cached_property
    def backward_graph(self) -> tuple[Tensor, Sequence[Tensor | None]]:
        """A cotangent ``c``, and ``J' c`` as a function of it."""
        cotangent = torch.zeros_like(self.output, requires_grad=True)
        return cotangent, [grad if grad is None else grad.to_dense() for grad in self._back(cotangent, True)]

    def times(self, v: Tensor) -> Tensor:
        # J' c is linear in c, and its derivative there is J. More ops support this than forward mode.
        cotangent, grads = self.backward_graph
        pairs = zip(grads, v.split([param.numel() for param in self.params]), strict=True)
        used = [(grad, piece.view(grad.shape).to(grad)) for grad, piece in pairs if grad is not None]
        outputs, pieces = zip(*used, strict=True)
        return torch.autograd.grad(outputs, cotangent, pieces, retain_graph=True)[0]

    def each_times(self, blocks: Iterable[Tensor]) -> Tensor:
        """Return ``J v`` for each row of each block."""
        _ = self.backward_graph  # It must be built outside vmap.
        return batched(lambda v: [self.times(v)], blocks)[0]


def flat(tensors: Sequence[Tensor]) -> Tensor:
    device, dtype = tensors[0].device, torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.cat([tensor.flatten().to(device, dtype) for tensor in tensors])


class Curvature:
    """``H`` over a sample, in the units of its traces. ``total`` adds a tensor up over the ranks."""

    def __init__(
        self,
        params: Sequence[Tensor],
        sample: Sequence[Examples],
        forward: Forward,
        likelihood: Likelihood,
        total: Callable[[Tensor], Tensor],
    ) -> None:
        self.params, self.sample, self.forward = params, sample, forward
        self.likelihood, self.total = likelihood, total
        self.size = sum(param.numel() for param in params)
        self.dtype, self.device = torch.promote_types(params[0].dtype, torch.float32), params[0].device
        self._only = Graph(self, sample[0]) if len(sample) == 1 else None

    def sum(self, each: Callable[["Graph"], Tensor], *shape: int) -> Tensor:
        """Add up a tensor of this shape over the sample's batches, on all ranks."""
        if self._only:
            return self.total(each(self._only).to(self.device, self.dtype))
        result = torch.zeros(shape, dtype=self.dtype, device=self.device)
        for examples in self.sample:
            result += each(Graph(self, examples)).to(result)
        return self.total(result)

    def probe(self) -> tuple[Tensor, float]:
        """Return a random vector whose covariance is ``H``, and the number of random signs that it is made from."""
        both = self.sum(Graph.probe, self.size + 1)
        return both[:-1], float(both[-1])

    @cached_property
    def rank(self) -> float:
        """The number of observations in the sample, counted as directions of curvature in the outputs."""
        return float(self.sum(lambda graph: graph.hessian.rank()))

    def gradient(self) -> Tensor:
        """Return the loss's gradient, over the examples that have any curvature."""
        return self.sum(Graph.gradient, self.size)

    def times(self, v: Tensor) -> Tensor:
        return self.sum(lambda graph: graph.times(v), self.size)

    def dense(self) -> Tensor:
        basis = torch.eye(self.size, dtype=self.dtype, device=self.device)
        return self.sum(lambda graph: torch.stack([graph.times(v) for v in basis]), self.size, self.size)


class Graph:
    """One batch of the sample. Each row counts ``weights`` times, and stands for ``copies`` examples."""

    def __init__(self, whole: Curvature, examples: Examples) -> None:
        self.examples = examples
        output, self.target = whole.forward(examples.batch)
        self.jacobian = Jacobian(output, whole.params)
        at, self.hessian = whole.likelihood.derivatives(output, self.target)
        self.output_gradient = at.gradient
        # A mean loss weighs an example by what else is in its batch, and the sample has put it in a new one.
        traces = self.hessian.diagonal.reshape(len(examples.traces), -1).sum(1)
        wanted, copies = (each.to(traces.dtype).to(traces.device) for each in (examples.traces, examples.copies))
        shape = -1, *[1] * (output.ndim - 1)
        self.weights, self.copies = torch.where(traces > 0, wanted / traces, 0).view(shape), copies.view(shape)

    def probe(self) -> Tensor:
        signs = signs_like(self.hessian.diagonal)
        probe = self.jacobian.transposed_times(self.weights.sqrt() * self.hessian.root_times(signs))
        return torch.cat([probe, probe.new_full((1,), signs.numel())])

    def gradient(self) -> Tensor:
        return self.jacobian.transposed_times(self.weights * self.output_gradient)

    def times(self, v: Tensor) -> Tensor:
        moved = self.jacobian.times(v).to(self.weights.dtype)
        return self.jacobian.transposed_times(self.weights * self.hessian.times(moved))
