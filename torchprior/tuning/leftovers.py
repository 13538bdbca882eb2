"""Finds the inputs on which a network's errors still depend, in ways that its gradient does not show.

At zero weights the gradient sees little but an input's straight-line effect. So one that acts through ``x**2``, or in
a product with another, would be dropped before the network had learned to use it, and could never return.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from torchprior.curvature import ranks
from torchprior.curvature.inspection import nodes_behind
from torchprior.curvature.objective import Objective
from torchprior.curvature.products import Jacobian
from torchprior.tuning import dependence
from torchprior.tuning.candidates import Candidates, Verdict

ROWS, NUMBERS = 2048, 1 << 21  # in the sample, at most. So many rows show an effect that is 2% of the squared error.
OUTPUTS = 16  # More are added together.
SHARE = 0.2  # of the significance. The networks' other test leaves more than this unused.


class Leftovers:
    """A sample of the residuals, beside the data that ``nn.Linear`` layers among the candidates have read."""

    def __init__(self, objective: Objective, candidates: Candidates) -> None:
        self._objective, self._candidates = objective, candidates
        by_column = {term.param for term in candidates.terms if term.param.ndim == 2 and term.group_shape()[1] > 1}
        modules = (module for module in objective.model.modules() if isinstance(module, nn.Linear))
        self._layers = [layer for layer in modules if layer._parameters.get("weight") in by_column]
        self._inputs: dict[Tensor, Tensor] = {}  # of the last forward pass, by the weight that read them
        self._weights: list[Tensor] = []
        self._most, self._rows_passed = 0, 0
        self._sample: list[Tensor] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note what the layers read in one forward pass with gradients, for :meth:`add`."""

        def see(layer: nn.Module, args: tuple) -> None:
            if args and args[0].layout == torch.strided and args[0].ndim == 2:
                matrices = _matrices_behind(args[0])
                if not (matrices and self._inputs):  # Only the first layer can have data beside what is learned.
                    self._inputs[layer.get_parameter("weight")] = _data_in(args[0], matrices)

        with ExitStack() as undo:
            for layer in self._layers:
                undo.enter_context(layer.register_forward_pre_hook(see))
            yield

    def add(self, residuals: Tensor) -> None:
        """Keep an even share of the rows, since the data may be sorted."""
        read, self._inputs = self._inputs, {}
        tables = {weight: x for weight, x in read.items() if len(x) == len(residuals)}
        if not self._rows_passed and tables:
            self._weights = list(tables)
            self._most = min(ROWS, NUMBERS // sum(weight.shape[1] for weight in tables)) // ranks.count()
        if self._most and all(weight in tables for weight in self._weights):
            stride = math.ceil(self._objective.rows / self._most)
            rows = slice(-self._rows_passed % stride, None, stride)
            columns = [*(tables[weight][rows] for weight in self._weights), _folded(residuals)[rows]]
            self._sample.append(torch.cat([each.cpu().float() for each in columns], 1))
        self._rows_passed += len(residuals)

    def forget(self) -> None:
        """For a linear model, which could do nothing with such an input."""
        self._sample.clear()

    @cached_property
    def is_empty(self) -> bool:
        return bool(self._objective.totals(not self._sample)[0])

    def judge(self, is_known: Tensor) -> Verdict:
        """Return the groups that read such an input. Those that are known to be useful may be among them or not."""
        candidates, found, limit = self._candidates, None, 0.0
        if not self.is_empty:
            pairs = zip(candidates.terms, candidates.spread(is_known, True), strict=True)
            known: dict[Tensor, Tensor] = {term.param: own for term, own in pairs}
            columns = torch.cat([known[weight].any(0).cpu() for weight in self._weights])
            chance, copies = SHARE * candidates.significance, self._objective.copies
            found, limit = dependence.find(*self._gathered(), columns, chance, copies)
        scores = self._by_group(found, 0).sqrt()
        return Verdict(scores > 0, scores, torch.full_like(scores, math.sqrt(limit)))

    def concentration(self) -> Tensor:
        """Return for each group one over the number of rows on which its input is large, or 1 if that is not known."""
        if self.is_empty:
            return self._by_group(None, 1)
        table = self._gathered()[0].double()
        squares = (table - table.mean(0)).square()
        return self._by_group((squares / squares.sum(0)).square().sum(0).nan_to_num(1), 1)

    def _by_group(self, columns: Tensor | None, rest: float) -> Tensor:
        each = {}
        if columns is not None:
            pieces = self._objective.mean(columns).split([weight.shape[1] for weight in self._weights])
            each = dict(zip(self._weights, pieces, strict=True))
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
        width = sum(weight.shape[1] for weight in self._weights)
        return rows[:, :width], rows[:, width:]


def _matrices_behind(x: Tensor) -> list[Tensor]:
    leaves = (getattr(node, "variable", None) for node in nodes_behind([x]))
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and leaf.ndim > 1]


def _data_in(x: Tensor, matrices: list[Tensor]) -> Tensor:
    """Zero the columns that these move, such as embeddings and hidden units. They can have been fitted to the noise."""
    if not matrices:
        return x.detach()
    direction = torch.randn(sum(map(Tensor.numel, matrices)), device="cpu")
    return x.detach() * ~Jacobian(x, matrices).times(direction).any(0)


def _folded(residuals: Tensor) -> Tensor:
    flat = residuals.reshape(len(residuals), -1)
    if flat.shape[1] <= OUTPUTS:
        return flat
    return nn.functional.pad(flat, (0, -flat.shape[1] % OUTPUTS)).view(len(flat), -1, OUTPUTS).sum(1)
