"""Finds the inputs on which a network's errors still depend, in ways that its gradient does not show.

At zero weights the gradient sees little but an input's straight-line effect. So one that acts through ``x**2``, or in
a product with another, would be dropped before the network had learned to use it, and could never return.
"""

import math
from collections.abc import Container, Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from torchprior.curvature import ranks
from torchprior.curvature.objective import Objective
from torchprior.tuning import dependence
from torchprior.tuning.candidates import Candidates, Verdict
from torchprior.tuning.reading import Read, Swap, slices

ROWS, NUMBERS = 2048, 1 << 21  # in the sample, at most. So many rows show an effect that is 2% of the squared error.
POSITIONS = 32  # that are taken evenly from a sequence or an image
OUTPUTS = 16  # More are added together.
SHARE = 0.2  # of the significance. The networks' other test leaves more than this unused.


class Leftovers:
    """A sample of the residuals, beside the data that the layers under the sparse prior have read."""

    def __init__(self, objective: Objective, candidates: Candidates) -> None:
        self._objective, self._candidates = objective, candidates
        self._weights: dict[Tensor, int] = {}  # with the dimension in which each has a slice for a column
        self._most, self._positions, self._rows_passed = 0, 1, 0
        self._sample: list[Tensor] = []
        self._is_linear = False

    def add(self, reads: Mapping[Tensor, Read], residuals: Tensor) -> None:
        """Keep an even share of the rows, since the data may be sorted."""
        tables = {}
        for weight, (_, x, _) in reads.items():
            if len(residuals) in x.shape[:-1]:  # A recurrent layer may have the time first.
                tables[weight] = x.movedim(x.shape.index(len(residuals)), 0)
        if not self._rows_passed and tables:
            self._weights = {weight: reads[weight].dim for weight in tables}
            # Ranks and batches may hold sequences of other lengths, so the number is fixed.
            self._positions = POSITIONS if any(x.ndim > 2 for x in tables.values()) else 1
            self._most = min(ROWS, NUMBERS // (self._positions * sum(self._widths()))) // ranks.count()
        if self._most and all(weight in tables for weight in self._weights):
            stride = math.ceil(self._objective.rows / self._most)
            rows = slice(-self._rows_passed % stride, None, stride)
            columns = [_spaced(tables[weight][rows], self._positions).cpu().float() for weight in self._weights]
            self._sample.append(
                torch.cat([torch.cat(columns, 2).flatten(1), _folded(residuals)[rows].cpu().float()], 1)
            )
        self._rows_passed += len(residuals)

    def _widths(self) -> list[int]:
        return [weight.shape[dim] for weight, dim in self._weights.items()]

    def forget(self) -> None:
        """For a linear model, which could do nothing with such an input."""
        self._sample.clear()
        self._is_linear = True

    @cached_property
    def is_empty(self) -> bool:
        return bool(self._objective.totals(not self._sample)[0])

    @property
    def is_blind(self) -> bool:
        """Say whether a network has read its data in a way that could not be followed. An embedding reads none."""
        tables = {m.weight for m in self._objective.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        shapes = (term.group_shape() for term in self._candidates.terms if term.param not in tables)
        has_columns = any(len(shape) > 1 and shape[1] > 1 for shape in shapes)
        return has_columns and not self._is_linear and not self._weights

    def judge(self, is_known: Tensor, *, own: Tensor | None = None, by_size_too: bool = False) -> Verdict:
        """Return the groups that read such an input.

        Args:
            is_known: The groups that need no test. They may be among those returned or not.
            own: Each group's effect on the outputs, as a share of the squared errors. An input that shows only once
                larger effects are taken out must explain more, or it may show for the network's wrong use of it.
            by_size_too: The errors' size shows an effect of any form, but also an input that only changes the noise.
        """
        if self.is_empty:
            nothing = self._by_group(None, 0)
            return Verdict(nothing > 0, nothing, nothing)
        chance, (table, errors) = SHARE * self._candidates.significance, self._gathered()
        if by_size_too:
            errors = torch.cat([errors, (errors - errors.mean(0)).abs()], 1)
        found = dependence.find(table, errors, self.columns(is_known, True), chance, self._objective.copies)
        scores = self._by_group(found.chi_squares, 0).sqrt()
        if own is not None:
            plain = found.limit * self._objective.copies / len(errors)  # the share that passes with nothing taken out
            scores *= self._by_group(found.shares, 0) > self._objective.mean(own.clamp(max=plain))
        return Verdict(scores > 0, scores, torch.full_like(scores, math.sqrt(found.limit)))

    def columns(self, groups: Tensor, rest: bool = False) -> Tensor:
        """Mark the columns that these groups read. ``rest`` is for those that no group does."""
        pairs = zip(self._candidates.terms, self._candidates.spread(groups, rest), strict=True)
        marked: dict[Tensor, Tensor] = {term.param: own for term, own in pairs}
        return torch.cat([slices(marked[weight], dim).any(1).cpu() for weight, dim in self._weights.items()])

    def reading_only(self, columns: Tensor) -> Tensor:
        """Mark the groups that read nothing but these columns."""
        return self._by_group((~columns).float(), 1) == 0

    def varying_columns(self, but: Container[Tensor]) -> Tensor:
        """Mark the columns that are not constant, among those of all weights ``but`` these."""
        is_asked = torch.cat(
            [torch.full([w.shape[dim]], w not in but, device="cpu") for w, dim in self._weights.items()]
        )
        values = self._values()
        return self._objective.total((values != values[0]).any(0).float()).bool() & is_asked

    def swap(self, columns: Tensor, *, at_random: bool) -> Swap:
        """Fill these columns from random rows of the sample, or else with their means."""
        values = self._values() if at_random else self._values().mean(0, keepdim=True)
        pairs = zip(values.split(self._widths(), 1), columns.split(self._widths()), strict=True)
        pieces = dict(zip(self._weights, pairs, strict=True))

        def filled(weight: Tensor, table: Tensor) -> Tensor:
            if weight not in pieces:
                return table
            (own, marked), rows = pieces[weight], torch.randint(len(values), table.shape[:-1], device="cpu")
            return torch.where(marked.to(table.device), own[rows].to(table), table)

        return filled

    def _values(self) -> Tensor:
        """Return this rank's inputs, with a row for each example and position."""
        width = sum(self._widths())
        return torch.cat(self._sample)[:, : self._positions * width].reshape(-1, width)

    def concentration(self) -> Tensor:
        """Return for each group one over the number of rows on which its input is large, or 1 if that is not known."""
        if self.is_empty:
            return self._by_group(None, 1)
        table = self._gathered()[0].double()
        squares = (table - table.mean((0, 1))).square().sum(0)
        return self._by_group((squares / squares.sum(0)).square().sum(0).nan_to_num(1), 1)

    def _by_group(self, columns: Tensor | None, rest: float) -> Tensor:
        each = {}
        if columns is not None:
            pieces = zip(self._weights.items(), self._objective.mean(columns).split(self._widths()), strict=True)
            each = {weight: own.view(-1, *[1] * (weight.ndim - dim - 1)) for (weight, dim), own in pieces}
        terms, dtype = self._candidates.terms, self._candidates.dtype
        values = (torch.as_tensor(each.get(t.param, rest), dtype=dtype, device=t.param.device) for t in terms)
        return self._candidates.sums(value.expand(t.group_shape()) for value, t in zip(values, terms, strict=True))

    def _gathered(self) -> tuple[Tensor, Tensor]:
        """Return the inputs and the residuals of all ranks together."""
        rows = own = torch.cat(self._sample)[: self._most]
        if ranks.count() > 1:
            slots = own.new_zeros(ranks.count(), self._most, own.shape[1])
            slots[ranks.index(), : len(own)] = own
            rows = self._objective.total(slots).flatten(0, 1)
            rows = rows[rows.any(1)]
        numbers = self._positions * sum(self._widths())
        return rows[:, :numbers].unflatten(1, (self._positions, -1)).transpose(0, 1), rows[:, numbers:]


def _spaced(x: Tensor, count: int) -> Tensor:
    """Take so many positions. Steps of the golden ratio fall in no column of an image more often than in others."""
    x = x.unsqueeze(1).flatten(1, -2)
    if x.shape[1] <= count:
        return x[:, torch.arange(count, device=x.device) % x.shape[1]]
    return x[:, (torch.arange(count, device=x.device) * (5**0.5 - 1) / 2 % 1 * x.shape[1]).long()]


def _folded(residuals: Tensor) -> Tensor:
    flat = residuals.reshape(len(residuals), -1)
    if flat.shape[1] <= OUTPUTS:
        return flat
    return nn.functional.pad(flat, (0, -flat.shape[1] % OUTPUTS)).view(len(flat), -1, OUTPUTS).sum(1)
