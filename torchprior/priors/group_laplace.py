import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, final

import torch
from torch import Tensor

from torchprior.kernels.batch import Operands, wide_dtype, widened
from torchprior.priors import labels
from torchprior.priors.base import ScaledPrior
from torchprior.priors.groups import Labelled, Slices, by_label, root
from torchprior.priors.laplace import Absolute
from torchprior.priors.parts import Part
from torchprior.priors.values import Setting, broadcasts, tensor_like


@final
class GroupLaplacePrior(ScaledPrior):
    r"""Group lasso: once bound, it zeroes whole units, filters or input features.

    The penalty is :math:`\lambda \sum_g \lVert w_g \rVert_2`, constants dropped, where
    :math:`\lambda = k / (N b)`. Groups are not weighted by their size.

    Args:
        scale: :math:`b`, for a density proportional to :math:`\exp(-\lVert w_g \rVert_2 / b)`.
        strength: :math:`\lambda`. Give this or ``scale``. A tensor must be constant within each group.
        dim: There is one group per index along this dimension. In ``Linear`` and ``Conv`` layers 0 means
            outputs and 1 means inputs. ``ConvTranspose`` layers store them the other way round. In a 1-D
            parameter each element is a group.
        groups: In place of ``dim``, a whole number for each slice: a tensor that broadcasts to the parameter and
            varies along one dimension, or a mapping from names to such tensors, as ``Channels`` is. Equal labels
            make one group, across tensors too, and -1 means none. A 1-D ``scale`` or ``strength`` then has one
            value per label.

    Example:
        >>> import torch
        >>> GroupLaplacePrior(scale=1.0).log_prob(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
        tensor([-1.8379, -6.8379])
        >>> GroupLaplacePrior(scale=1.0, groups=[0, 1, 0]).log_prob(torch.tensor([3.0, 0.0, 4.0]))
        tensor([-6.8379, -0.6931])
    """

    dim: int = 0
    groups: labels.Labels | None = None
    _used: Tensor  # the distinct labels

    def __init__(
        self, scale: Setting | None = None, *, strength: Setting | None = None, dim: int = 0, groups: Any = None
    ) -> None:
        super().__init__(scale, strength=strength)
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise TypeError(f"GroupLaplacePrior needs one whole number as its dim, got {dim!r}.")
        if groups is None:
            vars(self).update(dim=dim)
            return
        if dim:
            raise ValueError(
                "GroupLaplacePrior takes dim or groups, not both. Labels broadcast to the parameter, so their shape "
                "gives the dimension: (n,) is the last, and (n, 1, 1) the inputs of a Conv2d."
            )
        groups = labels.own(groups)
        vars(self).update(groups=groups, _used=labels.distinct(groups))
        given, lengths = self.strength if scale is None else self.scale, (len(self._used), int(self._used[-1]) + 1)
        if isinstance(given, Mapping) or (isinstance(given, Tensor) and given.shape not in [(n,) for n in lengths]):
            raise ValueError(
                f"With groups=, a scale or strength is one number, or a 1-D tensor with a value for each of the "
                f"{lengths[0]} labels, got {self!r}."
            )

    def _part(self, names: Sequence[str], unit: float | None) -> Part:
        strength, loc = self._resolved(names, unit, 1)
        if self.groups is None:
            return GroupNorms(self, strength, loc, Slices(self.dim))
        groups = labels.numbered(labels.look_up(self.groups, names), self._used)
        if isinstance(strength, Tensor):  # It has a value for each label that is used, or for each up to the largest.
            strength = (strength if len(strength) == len(self._used) else strength[self._used])[groups.labels]
        return LabelledNorms(self, strength, loc, groups)


class GroupNorms(Absolute):
    groups: Slices
    SETTINGS = ("strength",)

    def log_prob(self, w: Tensor, unit: float) -> Tensor:
        norms, n = self.groups.norms(widened(w)).flatten(), max(self.groups.size(w.shape), 1)
        log_prob = _log_density(
            norms, tensor_like(self.strength / unit, norms).flatten(), torch.tensor(n, device="cpu")
        )
        return log_prob if w.numel() else log_prob[:0]

    def operands(self, w: Tensor) -> Operands:
        # Groups of one element follow the plain rule.
        return Operands(l1=self.strength, dim=self.groups.dim % w.ndim if self.groups.has_several(w.shape) else None)

    def fitted(self, name: str, w: Tensor) -> Part:
        """Keep one strength per group."""
        strength, owner = self.strength, self.identity()
        if not -w.ndim <= self.groups.dim < w.ndim:
            raise ValueError(
                f"{owner} does not fit {name}, of shape {tuple(w.shape)}. "
                "Choose another dim, or leave such parameters out with on=WEIGHTS."
            )
        if not isinstance(strength, Tensor):
            return self
        wanted = self.groups.shape(w.shape)
        if broadcasts(strength.shape, wanted):
            return replace(self, strength=strength.expand(wanted))
        if broadcasts(strength.shape, w.shape):
            first = strength.expand(w.shape)[tuple(slice(size) for size in wanted)]
            if (first == strength).all():
                return replace(self, strength=first)
        raise ValueError(
            f"{owner} needs one scale or strength per group of {name}, got a tensor of "
            f"shape {tuple(strength.shape)} that varies within groups. Reshape it to {tuple(wanted)}."
        )

    def identity(self) -> str:
        return f"GroupLaplacePrior(dim={self.groups.dim})"


class LabelledNorms(GroupNorms):
    """A tensor ``strength`` has a value per slice, which is the same for all the slices of a group."""

    groups: Labelled

    def link(self, call: int) -> Hashable:
        # Names say which tensors belong together. A bare tensor of labels serves each call anew, as for each norm.
        return id(self.prior), None if isinstance(self.prior.groups, Mapping) else call

    def value(self, w: Tensor) -> Tensor:
        return self.joint_value([self], [w])

    def log_prob(self, w: Tensor, unit: float) -> Tensor:
        return self.joint_log_prob([self], [w], unit)

    def joint_value(self, parts: Sequence[Any], weights: Sequence[Tensor]) -> Tensor:
        norms, strengths = _by_group(parts, weights)
        return (strengths * norms).sum()

    def joint_log_prob(self, parts: Sequence[Any], weights: Sequence[Tensor], unit: float) -> Tensor:
        norms, strengths = _by_group(parts, weights)
        each = [torch.tensor(part.groups.size(w.shape), device="cpu") for part, w in zip(parts, weights, strict=True)]
        sizes = by_label([part.groups for part in parts], each)
        return _log_density(norms[sizes > 0], strengths[sizes > 0] / unit, sizes[sizes > 0])

    def operands(self, w: Tensor) -> Operands:
        if not w.numel():
            return Operands(l1=self.strength)
        numbers = self.groups.labels.to(w.device)
        l1 = (numbers >= 0).to(wide_dtype(w.dtype)) * self.strength
        return Operands(l1=l1, dim=self.groups.dim % w.ndim, labels=numbers)

    def fitted(self, name: str, w: Tensor) -> Part:
        """Keep one label, and one strength, per slice."""
        numbers = self.groups.labels
        if not w.ndim or not broadcasts(numbers.shape, w.shape):
            raise ValueError(
                f"The labels in groups= have shape {tuple(numbers.shape)}, which does not broadcast to {name}, of "
                f"shape {tuple(w.shape)}. Reshape them, give a mapping by name, or narrow on=."
            )
        wanted = self.groups.shape(w.shape)
        groups = replace(self.groups, labels=_per_slice(numbers, wanted).to(w.device))
        strength = _per_slice(self.strength, wanted) if isinstance(self.strength, Tensor) else self.strength
        return replace(self, strength=strength, groups=groups)

    def identity(self) -> str:
        return "GroupLaplacePrior(groups)"


def _per_slice(values: Tensor, shape: list[int]) -> Tensor:
    """Bring to ``shape`` what is constant wherever that has a 1."""
    values = values.reshape((1,) * (len(shape) - values.ndim) + tuple(values.shape))
    return values[tuple(slice(size) for size in shape)].expand(shape).contiguous()


def _by_group(parts: Sequence[LabelledNorms], weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the norm and the strength of each label's group. Both are 0 for a label that these tensors lack."""
    groups = [part.groups for part in parts]
    squares = [widened(w).square().sum_to_size(g.labels.shape) for g, w in zip(groups, weights, strict=True)]
    strengths = by_label(groups, [tensor_like(part.strength, s) for part, s in zip(parts, squares, strict=True)])
    slices = by_label(groups, [each.new_ones(()) for each in squares])
    return root(by_label(groups, squares)), strengths / slices.clamp(min=1)


def _log_density(norms: Tensor, rate: Tensor, sizes: Tensor) -> Tensor:
    # At rate 1 the mass is the unit sphere's area times the integral of r**(n - 1) * exp(-r).
    n = sizes.double()
    log_mass = math.log(2) + n / 2 * math.log(math.pi) - (n / 2).lgamma() + n.lgamma()
    return tensor_like(n, norms) * rate.log() - tensor_like(log_mass, norms) - rate * norms
