"""Reads a loss function as a negative log-likelihood. It goes by values alone, so a lambda is as good as a class."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from torchprior.curvature.hessians import Blocks, Derivatives, Diagonal, Hessian, Loss, Softmax
from torchprior.curvature.inspection import generator_on
from torchprior.kernels.batch import widened

TOLERANCE = 1e-3  # Relative differences below this are put down to rounding in float32.
LARGEST_BLOCK = 4096  # outputs that a loss may mix, other than by a softmax; one such block takes 64 MB
SATURATING = 100  # Logits this many times as large leave a classifier with that much less curvature.
SHAPE_ERRORS = (RuntimeError, ValueError, IndexError)  # what code raises when it is tied to one shape


class Counts(NamedTuple):
    """The things that a loss might be the mean over."""

    rows: float
    terms: float
    unmasked: float  # terms


class Likelihood:
    """What one batch shows about ``loss_fn``. A loss that cannot be a mean negative log-likelihood is refused.

    Attributes:
        mixed: The dimensions of the output along which the loss is not a sum of separate terms.
        is_softmax: It is a cross-entropy along the one mixed dimension.
        is_quadratic: It is a squared error, weighted and masked or not.
        has_noise: It measures the size of an error, and so is a likelihood only beside a level of noise.
        is_classifier: The outputs are logits: the curvature fades as they grow.
        means_over: The fields of :class:`Counts` that may be its denominator, the likeliest first.
    """

    def __init__(self, loss_fn: Loss, output: Tensor, target: Tensor) -> None:
        self._loss_fn = loss_fn
        if not math.isfinite(self.first_value(loss_fn, output, target)):
            raise ValueError("The loss is not finite on the first batches. Look for NaN in the data and the weights.")
        with warnings.catch_warnings(action="ignore"):  # torch would warn about the shapes that are tried here.
            try:
                output = self._generic_point(widened(output.detach()), target)
                self._refuse_broadcasting(output, target)
                self._refuse_sum(output, target)
                at = Derivatives(self.loss, output, target)
                self._read_form(at, target)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise ValueError(f"torch cannot differentiate loss_fn twice: {error} Use another loss.") from error
            self._read_noise(at, target)
            self._read_denominator(output, target)
            self.is_classifier = not self.has_noise and (self.is_softmax or self._saturates(output, target))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return call(self._loss_fn, output, target)

    @staticmethod
    def first_value(loss_fn: Loss, output: Tensor, target: Tensor) -> float:
        """Return the loss on a batch, or say why there is none. If all its targets are masked, it is NaN or 0."""
        try:
            with warnings.catch_warnings(action="ignore"):
                value = call(loss_fn, output.detach(), target)
        except SHAPE_ERRORS as error:
            raise ValueError(
                f"loss_fn fails on an output of shape {tuple(output.shape)} and a target of shape "
                f"{tuple(target.shape)}: {error} Pass forward= to give it what it expects."
            ) from error
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"loss_fn must return one number as a tensor, got {got}. Use reduction='mean'.")
        return float(value.detach())

    def derivatives(self, output: Tensor, target: Tensor) -> tuple[Derivatives, Hessian]:
        output = widened(output.detach())
        at = Derivatives(self.loss, output, target)
        if self.is_softmax:
            return at, Softmax(self.loss, output, target, self.mixed[0])
        return at, Blocks(at, self.mixed) if self.mixed else Diagonal(at)

    def hessian_and_counts(self, output: Tensor, target: Tensor) -> tuple[Hessian, Counts]:
        """Skip the gradient where it is not needed: over a vocabulary, it costs as much as a small model's step."""
        if self.is_softmax:
            softmax = Softmax(self.loss, widened(output.detach()), target, self.mixed[0])
            return softmax, self._softmax_counts(softmax)
        at, hessian = self.derivatives(output, target)
        return hessian, self.counts(at, hessian)

    def counts(self, at: Derivatives, hessian: Hessian) -> Counts:
        if isinstance(hessian, Softmax):
            return self._softmax_counts(hessian)
        used = (at.gradient.nan_to_num(0) != 0) | (hessian.diagonal > 0)
        if self.is_classifier and not used.all():  # A saturated logit looks masked.
            used |= Derivatives(self.loss, torch.zeros_like(at.gradient), at.target).gradient.nan_to_num(0) != 0
        if classes := [dim for dim in self.mixed if dim > 0]:
            used = used.any(classes)
        return Counts(len(at.gradient), used.numel(), int(used.count_nonzero()))

    def _softmax_counts(self, hessian: Softmax) -> Counts:
        rows, unmasked = len(hessian.shares), int(hessian.shares.count_nonzero())
        if unmasked:
            return Counts(rows, unmasked / float(hessian.shares.sum()), unmasked)
        # No share shows the denominator. It is all positions, unless the loss sums over those of a row.
        return Counts(rows, hessian.shares.numel() if "unmasked" in self.means_over else rows, 0)

    def _value(self, output: Tensor, target: Tensor) -> float:
        """Return the loss, or NaN if it does not take these shapes."""
        try:
            return float(self.loss(output, target))
        except SHAPE_ERRORS:
            return math.nan

    def _generic_point(self, output: Tensor, target: Tensor) -> Tensor:
        """Return random outputs at which the loss is finite and, if possible, curved.

        The model's own come last: a new model's may all be near 0, and a trained one's saturated.
        """
        noise = noise_like(output)
        points = [noise, output * (1 + noise.sigmoid()) / 2]  # The second suits rates and probabilities.
        if target.numel() == output.numel():
            points.insert(1, target.reshape(output.shape).to(output) + noise**3)  # Huber's loss curves only here.
        finite = [point for point in points if math.isfinite(self._value(point, target))] or [output]
        return next((point for point in finite if Derivatives(self.loss, point, target).times(noise).any()), finite[0])

    def _refuse_broadcasting(self, output: Tensor, target: Tensor) -> None:
        sizes = list(zip(reversed(output.shape), (*reversed(target.shape), *[1] * output.ndim), strict=False))
        shared = [-1 - dim for dim, (outputs, targets) in enumerate(sizes) if outputs > targets == 1]
        fits = all(outputs == targets or 1 in (outputs, targets) for outputs, targets in sizes)
        if not (shared and fits) or target.min() == target.max():
            return
        # A loss that pairs each of these outputs with the same targets pulls equal outputs equally.
        pull = Derivatives(self.loss, output.mean(shared, keepdim=True).expand_as(output).clone(), target).gradient
        if (pull - pull.mean(shared, keepdim=True)).norm() < TOLERANCE**2 * pull.norm():
            raise ValueError(
                f"The output has shape {tuple(output.shape)} and the target {tuple(target.shape)}, which this "
                "loss would broadcast. Pass forward= to give them the shapes that the loss expects."
            )

    def _growth(self, output: Tensor, target: Tensor, dim: int) -> float:
        """Return the factor by which the gradient's sum grows when ``dim`` is repeated: 1 for a mean, 2 for a sum."""
        try:
            once = Derivatives(self.loss, output, target)
            twice = Derivatives(self.loss, torch.cat([output, output], dim), torch.cat([target, target], dim))
        except SHAPE_ERRORS:
            return math.nan
        return float(twice.gradient.abs().sum() / once.gradient.abs().sum())

    def _refuse_sum(self, output: Tensor, target: Tensor) -> None:
        if round(self._growth(output, target, 0), 0) == 2:
            raise ValueError(
                "Priors are scaled against a mean loss, and loss_fn doubles when the batch does, as with "
                "reduction='sum'. Use reduction='mean', in training too."
            )

    def _read_form(self, at: Derivatives, target: Tensor) -> None:
        output = at.output.detach()
        v = 1 + noise_like(output)  # With a mean of 0, a softmax over many classes would look diagonal.
        product = at.times(v)
        if not product.any():
            raise ValueError(
                "loss_fn has a Hessian of zero in the model's outputs, as L1Loss and NLLLoss have, so it says nothing "
                "about how well the data fix a weight. Use a smooth loss: HuberLoss, or CrossEntropyLoss, which "
                "takes log-probabilities too."
            )

        def mixes(dim: int) -> bool:
            factors = (
                torch.arange(output.shape[dim], device=output.device).cos().view(-1, *[1] * (output.ndim - dim - 1))
            )
            return not is_close(at.times(factors * v), factors * product)

        self.mixed = tuple(filter(mixes, range(output.ndim)))
        self.is_softmax = False
        if len(self.mixed) == 1 and self.mixed != (0,) and math.isfinite(self._value(0 * output, target)):
            self.is_softmax = is_close(Softmax(self.loss, output, target, self.mixed[0]).times(v), product)
        if not self.is_softmax and (size := math.prod(output.shape[dim] for dim in self.mixed)) > LARGEST_BLOCK:
            raise ValueError(
                f"loss_fn mixes {size:,} outputs with each other, and only a cross-entropy may mix more than "
                f"{LARGEST_BLOCK:,}. Use smaller batches, or move its reshaping and scaling into forward=."
            )
        refuse_indefinite(self.derivatives(output, target)[1])

    def _read_noise(self, at: Derivatives, target: Tensor) -> None:
        output, value = at.output.detach(), float(at.value)
        if self.mixed:
            squared = Derivatives(lambda *pair: self.loss(*pair).square(), output, target)
            if not self.is_softmax and _is_squared_error(squared):
                raise ValueError("loss_fn is the root of a squared error, which is no likelihood. Train on its square.")
            self.is_quadratic = self.has_noise = False
            return
        self.is_quadratic = self.has_noise = _is_squared_error(at) and is_close(
            Diagonal(Derivatives(self.loss, output / 2, target)).diagonal, Diagonal(at).diagonal
        )
        if not self.has_noise and target.is_floating_point() and target.numel() == output.numel():
            exact = target.reshape(output.shape).to(output)
            mirrored = self._value(2 * exact - output, target)
            vanishes = abs(self._value(exact, target)) < TOLERANCE * value
            self.has_noise = vanishes and math.isclose(mirrored, value, rel_tol=TOLERANCE)

    def _saturates(self, output: Tensor, target: Tensor) -> bool:
        if not math.isfinite(self._value(SATURATING * output, target)):
            return False
        near, far = (self.derivatives(factor * output, target)[1].diagonal.sum() for factor in (1, SATURATING))
        return bool(far < near / math.sqrt(SATURATING))

    def _read_denominator(self, output: Tensor, target: Tensor) -> None:
        self.means_over: tuple[str, ...] = ("unmasked", "terms", "rows")
        if self.is_softmax:
            # The shares add up to 1, or nearly so under class weights, unless the loss sums over positions.
            total = float(Softmax(self.loss, output, target, self.mixed[0]).shares.sum())
            self.means_over = ("unmasked", "terms") if round(total) <= 1 else ("terms",)
        elif not self.mixed and output.ndim > 1 and output.shape == target.shape:
            growth = math.prod(self._growth(output, target, dim) for dim in range(1, output.ndim))
            if math.isclose(growth, 1, rel_tol=TOLERANCE):
                self.means_over = ("unmasked", "terms")
            elif math.isclose(growth, 2 ** (output.ndim - 1), rel_tol=TOLERANCE):
                self.means_over = ("rows",)


def refuse_indefinite(hessian: Hessian) -> None:
    if hessian.lowest < 0 and hessian.lowest < -TOLERANCE * hessian.diagonal.max():
        raise ValueError(
            "loss_fn has an indefinite Hessian in the model's outputs: it curves downward in places. Use a loss "
            "that is convex in them. If it squashes the outputs first, move that step into forward=."
        )


def _is_squared_error(at: Derivatives) -> bool:
    """Say whether one Newton step on each output would take the loss to 0."""
    curvature = Diagonal(at).diagonal
    fall = (at.gradient.square() / curvature)[curvature > 0].sum() / 2
    return math.isclose(fall, at.value, rel_tol=TOLERANCE)


def is_close(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).norm() <= TOLERANCE * b.norm())


def noise_like(like: Tensor) -> Tensor:
    return torch.empty_like(like).normal_(generator=generator_on(like.device))


def call(loss_fn: Loss, output: Tensor, target: Tensor) -> Tensor:
    output = widened(output)
    return loss_fn(output, target.to(output.dtype) if target.is_floating_point() else target)
