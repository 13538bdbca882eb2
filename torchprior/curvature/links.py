"""Takes probabilities and rates back to logits and logarithms.

A loss's Hessian in a probability depends on the label, and vanishes too fast as the fit improves. In the logit it
is the Fisher information, so a model that ends in a sigmoid is measured as if the sigmoid were part of the loss.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchprior.curvature.hessians import Derivatives, Loss
from torchprior.curvature.likelihood import SHAPE_ERRORS, call, is_close, noise_like
from torchprior.kernels.batch import widened

EDGE = 1e-7  # How near to 0 and 1 a probability is taken to come. In float32, the next step is 1 itself.
ROUNDING = 0.02  # by which probabilities in bfloat16 may miss a sum of 1


class Link(NamedTuple):
    undo: Callable[[Tensor], Tensor]  # from what the model gives
    redo: Callable[[Tensor], Tensor]  # to what the loss takes

    def loss(self, loss_fn: Loss) -> Loss:
        return partial(self._linked_loss, loss_fn)  # A lambda would keep a tuner from being pickled.

    def _linked_loss(self, loss_fn: Loss, output: Tensor, target: Tensor) -> Tensor:
        return loss_fn(self.redo(output), target)


def _same(output: Tensor) -> Tensor:
    return output


def _logit(p: Tensor) -> Tensor:
    return widened(p).logit(EDGE)


def _log(p: Tensor) -> Tensor:
    return widened(p).clamp(min=EDGE).log()


def _centred_log(p: Tensor, dim: int) -> Tensor:
    """Return the logits that add up to 0. Those of a linear model are linear too."""
    return (logits := _log(p)) - logits.mean(dim, keepdim=True)


NONE = Link(_same, _same)
LINKS = (  # The narrowest range comes first.
    *(Link(partial(_centred_log, dim=dim), partial(torch.softmax, dim=dim)) for dim in (1, -1)),
    Link(_logit, torch.sigmoid),
    Link(_log, torch.exp),
)


def find(loss_fn: Loss, output: Tensor, target: Tensor) -> Link:
    """Return the link that this output has passed through, if the loss is the likelihood that belongs to it."""
    return next((link for link in LINKS if _fits(link, loss_fn, widened(output.detach()), target)), NONE)


def _fits(link: Link, loss_fn: Loss, output: Tensor, target: Tensor) -> bool:
    """Under its own link, a likelihood's gradient is a positive multiple of the prediction less the target."""
    try:
        if output.min() < 0 or target.max() < 0:
            return False
        if not torch.allclose(link.redo(link.undo(output)), output, ROUNDING, 2 * EDGE):
            return False
        points = [-noise_like(output).abs() for _ in range(3)]  # Every link takes these to between 0 and 1.
        a, b, c = (Derivatives(partial(call, link.loss(loss_fn)), point, target).gradient for point in points)
    except SHAPE_ERRORS:
        return False
    p, q, r = map(link.redo, points)
    slopes = (b - a) * (q - p)
    return bool(slopes.min() > -ROUNDING * slopes.max()) and is_close((b - a) * (r - p), (c - a) * (q - p))
