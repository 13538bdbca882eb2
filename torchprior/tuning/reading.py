"""Finds the data that a weight reads, column by column, whatever the layer or function that does it.

No op is known by name. A slice of a weight reads a column if its gradient changes with that column and no other.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchprior.curvature.inspection import generator_on, nodes_behind
from torchprior.curvature.products import Jacobian
from torchprior.tuning.candidates import Candidates

Swap = Callable[[Tensor, Tensor], Tensor]  # from a weight and its data, with their columns last, to other data


class Call(NamedTuple):
    """Of a torch function that takes a weight, or its transpose or the like, beside something that may be data."""

    weight: Tensor
    function: Callable
    args: Sequence
    kwargs: Mapping[str, Any]
    place: int  # of the data in args
    result: Tensor | None  # if it is one tensor with a gradient

    def repeated(self, x: Tensor) -> Tensor:
        """Return its first result on other data."""
        args = (*self.args[: self.place], x.clone(), *self.args[self.place + 1 :])
        return next(_tensors([self.function(*args, **self.kwargs)]), x)


class Read(NamedTuple):
    call: Call
    table: Tensor  # the data, with their columns last
    dim: int  # along which the weight has a slice for each column

    def on_ones(self) -> tuple[Tensor, Jacobian]:
        """Return the call's result, and the Jacobian that it would have in the weight if all the data were 1."""
        call = self.call
        assert call.result is not None
        ones = torch.ones_like(call.args[call.place], dtype=call.weight.dtype)
        return call.result, Jacobian(call.repeated(ones), [call.weight])


class Reads(TorchFunctionMode):
    """Enter it around a forward pass with gradients, and then call :meth:`found`.

    ``swap`` gives the weights other data to read, in ops that an earlier pass has found.
    """

    def __init__(self, candidates: Candidates, swap: Swap | None = None) -> None:
        super().__init__()
        self._swap = swap
        shapes: dict[Tensor, Sequence[int]] = {term.param: term.group_shape() for term in candidates.terms}
        self._dims = {weight: [dim for dim, size in enumerate(shape) if size > 1] for weight, shape in shapes.items()}
        self._origins = {weight: weight for weight in shapes}  # also of what has been made from a weight
        self._calls: list[Call] = []
        self._pairings = candidates.pairings

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        weights = [self._origins[each] for each in _tensors([*args, *kwargs.values()]) if each in self._origins]
        if not weights:
            return func(*args, **kwargs)
        places = [place for place, arg in enumerate(args) if _may_be_data(arg) and arg not in self._origins]
        args = list(args)
        for weight, place in product(weights, places):
            if self._swap and (pairing := self._pairings.get(_key(weight, func, args, place))):
                args[place] = self._swap(weight, args[place].movedim(pairing[0], -1)).movedim(-1, pairing[0])
        result = func(*args, **kwargs)
        tracked = result if isinstance(result, Tensor) and result.requires_grad else None
        self._calls += [Call(weight, func, args, kwargs, place, tracked) for weight in weights for place in places]
        if places and tracked is not None:
            result = result.clone()  # The next op may work in place.
        if isinstance(result, Tensor) and result.numel() == weights[0].numel():
            self._origins.setdefault(result, weights[0])
        return result

    def found(self) -> dict[Tensor, Read]:
        """Return the last read by each weight in that pass, and let go of the pass."""
        calls, self._calls, self._origins = self._calls, [], {weight: weight for weight in self._dims}
        reads: dict[Tensor, Read] = {}
        for call in calls:
            x = call.args[call.place]
            matrices = _matrices_behind(x)
            if matrices and reads.keys() - {call.weight}:
                continue  # Only the first layer can have data beside what is learned.
            key = _key(call.weight, call.function, call.args, call.place)
            if key not in self._pairings:
                self._pairings[key] = _pairing(call, self._dims[call.weight])
            if pairing := self._pairings[key]:
                reads[call.weight] = Read(call, _data_in(x.movedim(pairing[0], -1), matrices), pairing[1])
        return reads


def _key(weight: Tensor, function: Callable, args: Sequence, place: int) -> tuple:
    return weight, getattr(function, "__name__", None), place, args[place].ndim


def _tensors(values: Sequence) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _may_be_data(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not isinstance(value, nn.Parameter)
    return is_dense and value.ndim > 1 and value.is_floating_point()


def _pairing(call: Call, dims: Sequence[int]) -> tuple[int, int] | None:
    """Return the dimensions of the data and the weight that go together. The call is repeated on made-up data."""
    x, weight = call.args[call.place], call.weight
    with suppress(RuntimeError):  # Some calls cannot be repeated, such as those inside torch.vmap.
        for own in reversed(range(x.ndim)):
            for dim in (dim for dim in dims if weight.shape[dim] == x.shape[own]):
                zeros = torch.zeros_like(x, dtype=weight.dtype)
                is_set = torch.arange(x.shape[own], device=x.device) % 3 == 0  # Unlike halves, thirds show a shift.
                trial = (_noise_like(zeros).movedim(own, -1) * is_set).movedim(-1, own)
                has_changed = _gradient(call, trial) != _gradient(call, zeros)
                if torch.equal(slices(has_changed, dim).any(1), is_set):
                    return own, dim
    return None


def slices(values: Tensor, dim: int) -> Tensor:
    """Return a row for each slice along ``dim``."""
    return values.movedim(dim, 0).reshape(values.shape[dim], -1)


def _gradient(call: Call, x: Tensor) -> Tensor:
    result = call.repeated(x)
    return torch.autograd.grad(result, call.weight, _noise_like(result), retain_graph=True)[0]


def _noise_like(like: Tensor) -> Tensor:
    return torch.empty_like(like).normal_(generator=generator_on(like.device, 0))


def _matrices_behind(x: Tensor) -> list[Tensor]:
    leaves = (getattr(node, "variable", None) for node in nodes_behind([x]))
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and leaf.ndim > 1]


def _data_in(x: Tensor, matrices: list[Tensor]) -> Tensor:
    """Zero the columns that these move, such as embeddings and hidden units. They can have been fitted to the noise."""
    if not matrices:
        return x.detach()
    direction = torch.randn(sum(map(Tensor.numel, matrices)), device="cpu")
    return x.detach() * ~Jacobian(x, matrices).times(direction).flatten(0, -2).any(0)
