"""The groups of sparse terms, seen whole. Those made by labels may lie in several terms."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchprior.core.term import Term, linked
from torchprior.kernels.labelled import added_by_label
from torchprior.model import sharding
from torchprior.priors.values import Value


class Grouping:
    """The groups of one term, which are its elements or slices. ``shape`` holds one value for each, on this rank."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = list(terms)
        self._parts: list[Any] = [term.placed()[term.centred] for term in terms]
        self._weight_shapes = [sharding.local(term.weights()).shape for term in terms]
        self._shapes = [part.groups.shape(of) for part, of in zip(self._parts, self._weight_shapes, strict=True)]
        self.shape, self.device = self._shapes[0], terms[0].param.device

    def sums(self, values: Iterable[Tensor]) -> Tensor:
        """Add up over each group one tensor per term, of its weights or slices. Further leading dimensions stay."""
        [reduced] = self._per_slice(values)
        return reduced

    def spread(self, values: Tensor, rest: Any = 0) -> list[Tensor]:
        """Given a value per group, return for each term one per slice, with ``rest`` for slices in no group."""
        return [values]

    def norms(self) -> Tensor:
        """Return each group's distance from ``loc``, in a new tensor."""
        return self.sums(term.distance().square_() for term in self.terms).sqrt_()

    def sizes(self) -> Tensor:
        """Return the number of weights in each group."""
        each = zip(self._parts, self._weight_shapes, self._shapes, strict=True)
        return self.sums(torch.tensor(p.groups.size(of), device=self.device).expand(shape) for p, of, shape in each)

    def common(self, values: Sequence[Value]) -> Tensor:
        """Undo :meth:`spread`: given for each term what is constant within groups, return it per group."""
        return torch.as_tensor(values[0], device=self.device).expand(self.shape)

    def _per_slice(self, values: Iterable[Tensor]) -> list[Tensor]:
        pairs = zip(values, self._shapes, strict=True)
        return [each.sum_to_size([*each.shape[: each.ndim - len(shape)], *shape]) for each, shape in pairs]


class LabelGrouping(Grouping):
    """The groups of terms that share labels, as one vector. ``labels`` has the number of each."""

    def __init__(self, terms: Sequence[Term]) -> None:
        super().__init__(terms)
        of_slices = torch.cat([part.groups.labels.flatten().to(self.device) for part in self._parts])
        self.labels = of_slices[of_slices >= 0].unique()
        self._places = torch.where(of_slices < 0, -1, torch.searchsorted(self.labels, of_slices))
        self.shape = [len(self.labels)]

    def sums(self, values: Iterable[Tensor]) -> Tensor:
        pairs = zip(self._per_slice(values), self._shapes, strict=True)
        flat = torch.cat([each.flatten(-len(shape)).to(self.device) for each, shape in pairs], -1)
        return added_by_label(flat.movedim(-1, 0), self._places, len(self.labels))[:-1].movedim(0, -1)

    def spread(self, values: Tensor, rest: Any = 0) -> list[Tensor]:
        flat = torch.cat([values, values.new_full([1], rest)]).to(self.device)[self._places]
        pieces = zip(flat.split([part.groups.labels.numel() for part in self._parts]), self.terms, strict=True)
        return [piece.view(term.group_shape()).to(term.param.device, copy=True) for piece, term in pieces]

    def common(self, values: Sequence[Value]) -> Tensor:
        pairs = zip(values, self._shapes, strict=True)
        flat = torch.cat([torch.as_tensor(each, device=self.device).expand(shape).flatten() for each, shape in pairs])
        return flat.new_zeros(len(self.labels) + 1).index_put_((self._places,), flat)[:-1]


def groupings(terms: Iterable[Term]) -> list[Grouping]:
    """Return the groups of those of ``terms`` that have a sparse prior and any weights."""
    pairs = [(term, term.sparse) for term in terms if term.sparse and term.param.numel()]
    return [(LabelGrouping if members[0].labelled else Grouping)(members) for members, _ in linked(pairs)]


def refuse_parted(shares: Sequence[Iterable[Term]], cause: str) -> None:
    """Refuse a group that has slices in two of ``shares``, which are stepped apart."""
    owners: dict[tuple, list[tuple[int, Term]]] = {}
    for index, term in ((index, term) for index, share in enumerate(shares) for term in share):
        if len(shares) > 1 and term.sparse and term.labelled:
            earlier = owners.setdefault((term.sparse.link(term.source),), [])
            for other in (other for at, other in earlier if at != index and share_a_group(term, other)):
                raise ValueError(
                    f"{other.name!r} and {term.name!r} share a group, which must reach zero in one step, but {cause}. "
                    "Keep them together, or add priors.penalty() to the loss, which gives no zeros."
                )
            earlier.append((index, term))


def share_a_group(a: Term, b: Term) -> bool:
    """Say whether two terms with the same labelling have a label in common."""
    return bool(a.labelled and b.labelled and not a.labelled.used.isdisjoint(b.labelled.used))
