"""Checks that a model can be differentiated twice. Where it cannot, torch may raise, or just leave paths out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchprior.curvature.inspection import nodes_behind, signs_like
from torchprior.curvature.products import Jacobian

TOLERANCE = 0.03  # bfloat16 alone makes the two sides differ by about 1%.


def refuse_asymmetry(output: Tensor, params: Sequence[Tensor]) -> None:
    """Raise unless ``u'Hv = v'Hu``, which holds if the products with ``J`` and ``J'`` are of one matrix."""
    jacobian = Jacobian(output, params)
    try:
        symmetric = _agrees_with_transpose(jacobian) and not _has_once_differentiable(jacobian)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise _refusal(str(error)) from error
    if not symmetric:
        raise _refusal("the backward pass of one of its functions has no derivative, as under once_differentiable.")


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"The curvature needs torch to differentiate the model twice, and it cannot: {cause} Replace that layer: "
        "a fused attention kernel by scaled_dot_product_attention, or EmbeddingBag by Embedding and a mean."
    )


def _agrees_with_transpose(jacobian: Jacobian) -> bool:
    cotangent = signs_like(jacobian.output)
    gradient = jacobian.transposed_times(cotangent)
    # Along the gradient a missing path cannot cancel out. Unit lengths keep one tensor from hiding the others.
    parts = gradient.split([param.numel() for param in jacobian.params])
    v = torch.cat([(part / part.norm()).nan_to_num(0, 0, 0) for part in parts])
    forward, backward = (cotangent * jacobian.times(v)).sum(dtype=v.dtype), gradient @ v
    return not backward.isfinite() or math.isclose(forward, backward, rel_tol=TOLERANCE)


def _has_once_differentiable(jacobian: Jacobian) -> bool:
    """Find its mark in the graph: a branch that starts at zero adds nothing to the products until it is trained."""
    nodes = nodes_behind(grad for grad in jacobian.backward_graph[1] if grad is not None)
    return any(node.name() == "torch::autograd::Error" for node in nodes)
