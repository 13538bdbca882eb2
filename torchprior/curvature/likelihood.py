"""The losses that are negative log-likelihoods, and their Hessians ``B`` in the model's outputs."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchprior.priors.values import widened

_GROWTH = 0.01
_KINDS = {
    "mse": (nn.MSELoss, functional.mse_loss),
    "categorical": (nn.CrossEntropyLoss, functional.cross_entropy),
    "binary": (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits),
}


class Likelihood:
    """``B = diag(p)``, less ``p p'`` over the classes of a categorical. For ``mse`` the noise is taken as 1."""

    def __init__(self, loss_fn: Any) -> None:
        function = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
        kinds = [kind for kind, forms in _KINDS.items() if type(function) is forms[0] or function is forms[1]]
        if not kinds:
            raise ValueError(
                "EvidenceTuner needs a loss that it can read as a likelihood: an MSELoss, CrossEntropyLoss or "
                f"BCEWithLogitsLoss, or its functional form. Got {loss_fn!r}; reshape outputs in forward=."
            )

        def option(name: str, default: Any = None) -> Any:
            return getattr(loss_fn, "keywords", {}).get(name, getattr(function, name, default))

        if (reduction := option("reduction", "mean")) != "mean":
            raise ValueError(f"Priors are scaled against a mean loss, got reduction={reduction!r}. Use 'mean'.")
        if option("weight") is not None or option("pos_weight") is not None:
            raise ValueError("A weighted loss is not a likelihood. Give EvidenceTuner an unweighted one.")
        self.kind, self._ignored = kinds[0], option("ignore_index", -100)
        self._smoothing = option("label_smoothing", 0.0)

    def counted(self, output: Tensor, target: Tensor) -> Tensor:
        """Return 1 for each term that the loss averages over, and 0 for each that it ignores."""
        indices = self.kind == "categorical" and not target.is_floating_point()
        wanted = output.shape[:1] + output.shape[2:] if indices else output.shape
        if target.shape != wanted or output.ndim < 1 + (self.kind == "categorical"):
            raise ValueError(
                f"The output has shape {tuple(output.shape)} and the target {tuple(target.shape)}, which this "
                "loss would broadcast or reject. Pass forward= to give them the shapes that the loss expects."
            )
        if indices:
            return (target != self._ignored).unsqueeze(1)
        return torch.ones_like(output[:, :1] if self.kind == "categorical" else output, dtype=torch.bool)

    def diagonal(self, output: Tensor) -> Tensor:
        """Return ``p``."""
        output = widened(output.detach())
        if self.kind == "mse":
            return torch.ones_like(output)
        return output.softmax(1) if self.kind == "categorical" else output.sigmoid() * (-output).sigmoid()

    def times(self, p: Tensor, v: Tensor) -> Tensor:
        """Return ``B v``."""
        return p * (v - (p * v).sum(1, keepdim=True)) if self.kind == "categorical" else p * v

    def root_times(self, p: Tensor, e: Tensor) -> Tensor:
        """Return ``R e``, where ``R R' = B``."""
        v = p.sqrt() * e
        return v - p * v.sum(1, keepdim=True) if self.kind == "categorical" else v

    def traces(self, p: Tensor) -> Tensor:
        """Return the diagonal of ``B``."""
        return p * (1 - p) if self.kind == "categorical" else p

    def fit(self, output: Tensor, target: Tensor) -> Tensor:
        """Return sums that say how well a batch is fitted, for :meth:`separation` and for the noise.

        With ``f`` the output and ``r`` the residual, they are ``r'r``, ``r'f``, ``f'Bf``, the trace of ``B``, and
        that trace once ``f`` has grown by ``_GROWTH``.
        """
        f, p = widened(output), self.diagonal(output)
        r, grown = self.residual(output, target), self.diagonal(f * math.exp(_GROWTH))
        counted = self.counted(output, target)
        parts = (r * r, r * f, f * self.times(p, f), self.traces(p), self.traces(grown))
        return torch.stack([(part * counted).sum() for part in parts]).cpu().double()

    def residual(self, output: Tensor, target: Tensor) -> Tensor:
        f = widened(output.detach())
        if self.kind != "categorical":
            return target - (f if self.kind == "mse" else f.sigmoid())
        if not target.is_floating_point():
            target = torch.zeros_like(f).scatter_(1, (target * (target != self._ignored)).unsqueeze(1).long(), 1.0)
        return (1 - self._smoothing) * target + self._smoothing / f.shape[1] - f.softmax(1)

    def separation(self, fit: Tensor) -> float:
        """Estimate ``d log(H) / d log(precision)``: how far the curvature is the prior's own doing.

        Where classes are separated, a weaker prior lets the logits grow and the curvature fall. The estimate
        follows that one direction: near 1 there, and 0 for regression or classes that overlap.
        """
        _, pull, stiffness, trace, grown = fit
        slope = pull / stiffness * (trace / grown).log() / _GROWTH
        return float(slope.nan_to_num(0).clamp(0, 1))
