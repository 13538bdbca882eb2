"""The Gaussian that ``posterior`` returns, and its part."""

import math
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.utils import _pytree as pytree

from torchprior.kernels import blocks
from torchprior.kernels.batch import Operands, wide_dtype
from torchprior.priors.base import BuiltinPrior, known
from torchprior.priors.parts import Part, Smooth
from torchprior.priors.precision import Precision, matrix_shape
from torchprior.priors.values import Value, copied, did_you_mean, distance, outlasting

FORMAT = 1  # of the saved state
SPREAD = 0.1  # of a tempered factor goes evenly to all units: an idle one has no curvature, but does harm if it wakes.
SPARE_SUBSETS = 8  # of a dense matrix that are kept, as for the heads of a model that take turns


@final
class Posterior(BuiltinPrior):
    r"""What earlier data say about a model's weights: a Gaussian, made by :func:`posterior`.

    The penalty is :math:`k (w - \mu)^T A (w - \mu) / (2 N)`, constants dropped. The precision :math:`A` is in the
    units of a log-density, so it holds for any later ``dataset_size``.
    """

    __slots__ = ("_placed",)  # It is no part of the value, which is what vars() holds.
    _placed: dict[tuple[str, ...], Precision]
    # By name: "loc", the diagonal "ridge" from the priors, and without a matrix the data's "left" and "right" factors.
    _parameters: dict[str, dict[str, Tensor]]
    _matrix: Tensor | None  # the data's precision over all the parameters in turn
    _tempering: float  # how many times the factors count in the penalty, or 0 to leave them as they are
    _checksum: int

    def __init__(self, parameters: dict[str, dict[str, Tensor]], matrix: Tensor | None, tempering: float) -> None:
        checksum = 0
        for tensor in [own[key] for own in parameters.values() for key in sorted(own)] + [matrix]:
            if tensor is not None:
                checksum = zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
        vars(self).update(_parameters=parameters, _matrix=matrix, _tempering=tempering, _checksum=checksum)
        object.__setattr__(self, "_placed", {})

    def __reduce__(self) -> tuple:
        return Posterior, (self._parameters, self._matrix, self._tempering)

    def __repr__(self) -> str:
        form = "Kronecker" if self._matrix is None else "dense"
        return f"Posterior(<{len(self._parameters)} parameters, {form}>)"

    def stddev(self) -> dict[str, Tensor]:
        """Return each weight's standard error, by parameter name. It is vast where nothing fixes the weight."""
        found = {}
        for names in [[name] for name in self._parameters] if self._matrix is None else [list(self._parameters)]:
            locs = [self._parameters[name]["loc"] for name in names]
            stddevs = self._precision(names).variances().sqrt().flatten().split([loc.numel() for loc in locs])
            for name, loc, stddev in zip(names, locs, stddevs, strict=True):
                found[name] = stddev.view(loc.shape).to(loc.device, wide_dtype(loc.dtype))
        return found

    def state_dict(self) -> dict[str, Any]:
        """Return a copy as plain data, for :func:`load_posterior`. It loads with ``weights_only=True``."""
        state = {"parameters": self._parameters, "matrix": self._matrix, "tempering": self._tempering}
        return {"kind": "Posterior", "format": FORMAT, **pytree.tree_map(copied, state)}

    def _part(self, names: Sequence[str], unit: float | None) -> Part:
        if not names:
            raise ValueError(
                "A posterior is on named parameters, and a bare tensor has no name. "
                "Use attach(model, prior, dataset_size=...).log_prob()."
            )
        first, *others = dict.fromkeys([name for name in names if name in self._parameters] or names[:1])
        if others:
            raise ValueError(
                f"{first!r} and {others[0]!r} are one tied parameter, but were two when the posterior was made. "
                "Untie them, or leave them out with exclude=."
            )
        return Share(self, known(unit, "A posterior is a density", ""), name=first)

    def _submatrix(self, names: Sequence[str]) -> Tensor:
        """Return the rows and columns of the dense matrix that belong to these parameters."""
        assert self._matrix is not None
        if list(names) == list(self._parameters):
            return self._matrix
        index = positions({name: own["loc"] for name, own in self._parameters.items()}, names)
        return self._matrix[index][:, index]

    def _precision(self, names: Sequence[str], tempering: float = 0) -> Precision:
        """Return the precision of one parameter, or in the dense form of any, with the others held at ``loc``."""
        members = [self._parameters[name] for name in names]
        if self._matrix is not None:
            matrix = self._submatrix(names).clone()
            matrix.diagonal().add_(torch.cat([o["ridge"].expand(o["loc"].shape).flatten().to(matrix) for o in members]))
            return Precision((len(matrix), 1), matrix[None], matrix.new_ones(1, 1, 1), matrix.new_zeros(()))
        loc, left, right, ridge = (members[0][key] for key in ("loc", "left", "right", "ridge"))
        shape = matrix_shape(loc.shape)
        if tempering and loc.numel():
            even = blocks.split(left.new_full((shape[0], 1), 1 / shape[0]), left.shape[1]).squeeze(2).diag_embed()
            left = tempering * left.lerp(even, SPREAD)  # Both have a trace of 1.
        return Precision(shape, left, right, ridge.expand(loc.shape).reshape(shape) if ridge.ndim else ridge)


def positions(tensors: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    """Return where the elements of those that are named lie, once all of ``tensors`` are flattened and joined."""
    sizes = [tensor.numel() for tensor in tensors.values()]
    ranges = dict(zip(tensors, torch.arange(sum(sizes), device="cpu").split(sizes), strict=True))
    return torch.cat([ranges[name] for name in names])


@dataclass(frozen=True, eq=False)
class Share(Smooth):
    """One parameter's share in a posterior, which knows it as ``name``. In the dense form, all shares are linked."""

    name: str = ""

    def link(self, call: int) -> Hashable:
        return None if self.prior._matrix is None else id(self.prior)

    def value(self, w: Tensor) -> Tensor:
        return self.joint_value([self], [w])

    def log_prob(self, w: Tensor, unit: float) -> Tensor:
        return self.joint_log_prob([self], [w], unit)

    def joint_value(self, parts: Sequence[Any], weights: Sequence[Tensor]) -> Tensor:
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return _value_and_slope(parts, weights)[0]
        return _HalfSquare.apply(parts, *weights)

    def joint_log_prob(self, parts: Sequence[Any], weights: Sequence[Tensor], unit: float) -> Tensor:
        precision = precision_of(parts, weights[0])
        if precision.ridge.ndim:
            raise ValueError(
                f"The normaliser of this posterior is not known, since the prior on {self.name!r} that it came from "
                "was sparse, or differed between weights. penalty() needs none."
            )
        normaliser = precision.log_determinant - math.prod(precision.shape) * math.log(math.tau)
        return normaliser / 2 - self.joint_value(parts, weights) / unit

    def curvature(self) -> Value:
        """Return the diagonal of the penalty's Hessian."""
        assert isinstance(self.loc, Tensor)
        precision = self.prior._precision([self.name], self.prior._tempering)
        diagonal = precision.diagonal().reshape(self.loc.shape)
        return self.strength * diagonal.to(self.loc.device, wide_dtype(self.loc.dtype))

    def operands(self, w: Tensor) -> Operands | None:
        """A vector's factors are diagonal, so the kernels can apply them."""
        return Operands(self.loc, l2=self.curvature()) if w.ndim < 2 and self.prior._matrix is None else None

    def rescaled(self, factor: float) -> Part:
        return replace(self, strength=self.strength * factor)

    def knows(self, w: Tensor) -> bool:
        return self.name in self.prior._parameters and self.prior._parameters[self.name]["loc"].shape == w.shape

    def fitted(self, name: str, w: Tensor) -> Part:
        """Take the centre, if the posterior knows the parameter."""
        own = self.prior._parameters.get(self.name)
        if hasattr(w, "to_local"):
            raise ValueError(
                f"A posterior ties the weights of {name} together, and they are sharded. Use DDP, or attach its "
                "diagonal: GaussianPrior(scale=prior.stddev(), loc=the_old_state_dict)."
            )
        if not self.knows(w):
            found = "does not know it" if own is None else f"knows it with the shape {tuple(own['loc'].shape)}"
            closest = did_you_mean(self.name, self.prior._parameters, "The closest name it has is {!r}.")
            raise ValueError(
                f"{name} has the shape {tuple(w.shape)}, and the posterior {found}. Give a new parameter a prior of "
                f"its own: attach(model, prior, exclude={name}, ...).add(GaussianPrior(scale=...), on={name}). If the "
                "model is now part of a larger one, attach to that part, or rename the keys of "
                f"prior.state_dict()['parameters'].{closest * (own is None)}"
            )
        if not isinstance(w, nn.Parameter):
            raise ValueError(
                f"A posterior is on stored parameters, and {name} is now computed from others. Make a new posterior "
                "from the model as it is, or leave this one out with exclude=."
            )
        return replace(self, loc=own["loc"])

    def identity(self) -> str:
        # A saved run does not hold the posterior, so it must be given the same one again.
        return f"Posterior#{self.prior._checksum:08x}"


def precision_of(parts: Sequence[Any], like: Tensor) -> Precision:
    """Return the precision that acts on linked ``parts``, where and as the weights ``like`` need it."""
    prior, names, dtype = parts[0].prior, tuple(part.name for part in parts), wide_dtype(like.dtype)
    found = prior._placed.get(names)
    if found is None or (found.left.device, found.left.dtype) != (like.device, dtype):
        if prior._matrix is not None and len(prior._placed) > SPARE_SUBSETS:
            prior._placed.clear()
        with outlasting():
            found = prior._placed[names] = prior._precision(names, prior._tempering).to(like.device, dtype)
    return found


def joined(parts: Sequence[Share], tensors: Sequence[Tensor]) -> Tensor:
    """Return a tensor for each of the linked ``parts`` as the one matrix that their precision takes."""
    if parts[0].prior._matrix is None:
        return tensors[0].reshape(matrix_shape(tensors[0].shape))
    device = tensors[0].device
    return _flatten_dense_tensors([each if each.device == device else each.to(device) for each in tensors])[:, None]


def parted(matrix: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undo :func:`joined`."""
    pieces = _unflatten_dense_tensors(matrix.flatten(), like) if len(like) > 1 else [matrix.reshape_as(like[0])]
    return [p if p.device == each.device else p.to(each.device) for p, each in zip(pieces, like, strict=True)]


def distances(parts: Sequence[Any], weights: Sequence[Tensor]) -> Tensor:
    return distance(joined(parts, weights), joined(parts, [part.loc for part in parts]))


def _value_and_slope(parts: Sequence[Any], weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    d = distances(parts, weights)
    slope = precision_of(parts, d).times(d, parts[0].strength)
    return (d * slope).sum() / 2, slope


class _HalfSquare(torch.autograd.Function):
    """``d' A d / 2``. Its gradient is the product ``A d`` that it has made already; autograd would make another."""

    @staticmethod
    def forward(ctx: Any, parts: Sequence[Share], *weights: Tensor) -> Tensor:
        value, slope = _value_and_slope(parts, weights)
        ctx.parts = parts
        ctx.save_for_backward(slope, *weights)
        return value

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        slope, *weights = ctx.saved_tensors
        if torch.is_grad_enabled():
            slope = _value_and_slope(ctx.parts, weights)[1]
        return None, *parted(scale * slope, weights)
