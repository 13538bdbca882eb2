"""A model, a loss and the training data: checked once, then measured as often as needed."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torchprior.curvature import budget, links, loaders, ranks
from torchprior.curvature.batches import can_split, join, split
from torchprior.curvature.census import ENDLESS, Census
from torchprior.curvature.inspection import inspecting
from torchprior.curvature.likelihood import Counts, Likelihood
from torchprior.curvature.products import Curvature
from torchprior.curvature.sample import Examples, scan
from torchprior.curvature.symmetry import refuse_asymmetry
from torchprior.kernels.batch import widened

FIRST_BATCHES = 16  # tried for one with a loss to go by, since all the targets in a batch may be masked
DRIFT = 1e-4  # the relative difference in squared weights at which ranks hold different models


class Reading(NamedTuple):
    first_batch: Any
    sample: list[Examples]
    loss: float  # the mean over all the data
    share: float  # the sample's size over the data set's; above 1 if several ranks hold the same examples
    is_complete: bool  # All that the loader gave is in the sample.


class Objective:
    """The mean loss over the whole training set, on all ranks together.

    It reads the data once to count them, and checks that the model has second derivatives. With ``is_for_one_pass`` it
    leaves out both: the counts are guesses until the caller's own pass has given :meth:`accept` a :meth:`census`.

    Attributes:
        batch_size: The number of rows in a batch.
        chunk: The number of rows up to which batches may be joined, or None if they must stay as they are.
        observations: The number of unmasked terms in the training set.
        mean_over: The field of :class:`Counts` that ``dataset_size`` counts.
        rows: The number of rows of output in this rank's data.
        batch_count: The number of batches that they come in.
        size: ``dataset_size``, or the loader's own count if that is None.
        copies: How many times the loaders of all ranks together hold the training set.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable,
        loader: Iterable,
        forward: Callable | None,
        dataset_size: int | None,
        *,
        is_for_one_pass: bool = False,
    ) -> None:
        loaders.refuse_one_shot(loader)
        if not callable(loss_fn) or isinstance(loss_fn, type):
            raise TypeError(f"loss_fn must be a function of (output, target), such as nn.MSELoss(), got {loss_fn!r}.")
        self.model, self._loader, self._forward = _unwrapped(model), loader, forward or _inputs_and_targets
        self._link, self.size = links.NONE, dataset_size or 0
        if dataset_size is None and (ranks.count() > 1 or not loaders.length(loader)):
            raise ValueError("The loader alone does not show the size of the data. Pass dataset_size= to attach.")
        with self.inspecting(0):
            batches = iter(loader)
            read = self._read_first_batch(batches, loss_fn, twice=not is_for_one_pass)
            if is_for_one_pass and (length := loaders.length(loader)):
                self.batch_count, self.rows = length, float(length * self.batch_size)
                self.mean_over = self.likelihood.means_over[0]
                return
            census = self.census()
            with torch.no_grad():
                for batch in census.joined(chain(read, batches), self.chunk):
                    census.add(*self.forward(batch))
        self.accept(census)

    def census(self) -> Census:
        return Census(self.likelihood, loaders.length(self._loader), self.size)

    def accept(self, census: Census) -> None:
        """Take over the counts of a whole pass, and raise unless they bear out ``dataset_size``."""
        self.size = self.size or round(self._candidates(census.counts)[0])
        self.observations, self.mean_over, self.copies = self._check_size(census, self.size)
        self.rows, self.batch_count = census.counts.rows, census.batches

    @property
    def params(self) -> list[Tensor]:
        return [param for param in self.model.parameters() if param.requires_grad]

    @contextmanager
    def inspecting(self, seed: int) -> Iterator[None]:
        """Everything that runs the model or reads the loader belongs in here."""
        with inspecting(self.model, seed * ranks.count() + ranks.index()), loaders.borrowed(self._loader):
            yield

    def forward(self, batch: Any) -> tuple[Tensor, Tensor]:
        result = self._forward(self.model, batch)
        if not (isinstance(result, tuple | list) and len(result) == 2 and all(map(torch.is_tensor, result))):
            raise TypeError("Each batch must give two tensors. Pass forward(model, batch) -> (output, target).")
        return self._link.undo(torch.atleast_1d(result[0])), torch.atleast_1d(result[1])

    def batches(self, rows: int) -> Iterator:
        """Read the data once, in batches of up to so many rows if their rows are independent."""
        if self.chunk is None:
            return iter(self._loader)
        rows = min(rows, self.chunk)
        return (piece for batch in join(self._loader, rows) for piece in split(batch, rows))

    def backward_passes(self, rows: int) -> int:
        """Return how many backward passes over so many rows may run as one."""
        return max(2, int(budget.GRAPH_BYTES / (rows * self._bytes + sum(param.nbytes for param in self.params))))

    def total(self, value: Tensor) -> Tensor:
        """Add ``value`` up over all ranks."""
        return value if ranks.count() == 1 else ranks.total(value, next(self.model.parameters()).device)

    def mean(self, value: Tensor) -> Tensor:
        """Average ``value`` over all ranks, as when their copies of it may differ in the last bits."""
        return self.total(value) / ranks.count()

    def totals(self, *values: float) -> list[float]:
        return self.total(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()

    def refuse_unlike_ranks(self, weights: Iterable[Tensor], user: str) -> None:
        if ranks.count() > 1:
            square = sum(float(widened(each.detach()).square().sum()) for each in weights)
            mean = self.totals(square)[0] / ranks.count()
            if self.totals(abs(square - mean) > DRIFT * mean)[0]:
                raise RuntimeError(f"The ranks hold different weights. {user} needs copies of one model, as in DDP.")

    def _read_first_batch(self, batches: Iterator, loss_fn: Callable, twice: bool) -> list[Any]:
        """Learn the loss and the model's needs from the first batch that shows them. Return the batches read."""
        read = []
        for batch in batches:
            read.append(batch)
            with budget.saved_bytes(self.params) as saved:
                output, target = self.forward(batch)
            if 0 < abs(Likelihood.first_value(loss_fn, output, target)) < math.inf or len(read) == FIRST_BATCHES:
                break
        if not read:
            raise _wrong_size(self.size, "0")
        self._link = links.find(loss_fn, output, target)
        output = self._link.undo(output)
        self.likelihood = Likelihood(self._link.loss(loss_fn), output, target)
        if twice:
            refuse_asymmetry(output, self.params)
        self.batch_size, self._bytes = len(output), max(1, sum(saved.values()) / len(output))
        splits = can_split(batch, output, self.forward, self.likelihood)
        self.chunk = budget.rows_per_graph(self.batch_size, self._bytes) if splits else None
        return read

    def _candidates(self, counts: Counts) -> list[float]:
        return [getattr(counts, name) for name in self.likelihood.means_over]

    def _check_size(self, census: Census, dataset_size: int) -> tuple[float, str, float]:
        """Raise unless the loader bears out ``dataset_size``. Return ``observations``, ``mean_over`` and ``copies``."""
        # drop_last loses up to a batch on each rank, and samplers that split the data pad it by up to one.
        inexact = loaders.drops_last(self._loader) or ranks.count() > 1
        slack = self.batch_size / census.counts.rows if inexact else 0
        cut_short, slack, *totals = self.totals(census.is_cut_short, slack / ranks.count(), *census.counts)
        counts = Counts(*totals)
        if cut_short:
            raise ValueError(
                f"The loader has given more than {ENDLESS} times dataset_size, {dataset_size:,}, and has not ended. "
                "Correct dataset_size, or pass a loader that ends after one pass over the training set, as "
                "list(itertools.islice(loader, batches)) does."
            )
        for name, found in zip(self.likelihood.means_over, self._candidates(counts), strict=True):
            for copies in (1, ranks.count()):  # Each rank may read its own part of the data, or all of it.
                if math.isclose(found, copies * dataset_size, rel_tol=1e-4, abs_tol=slack * found):
                    return counts.unmasked * dataset_size / found, name, found / dataset_size
        raise _wrong_size(dataset_size, f"{self._candidates(counts)[0]:,.0f}")

    def multiply_adds(self) -> float:
        """Return about how many would take as long as an epoch on this rank. A weight's trip makes three."""
        trip = budget.trip(sum(param.numel() for param in self.params), self._bytes)
        return 3 * budget.WEIGHTS_PER_STEP * (self.batch_count + self.rows * trip)

    def plan(self, epochs: float) -> budget.Budget:
        """Return what a measurement may use if it is to cost as much as ``epochs`` of training."""
        weights, rows = sum(param.numel() for param in self.params), self.chunk or self.batch_size
        own = budget.plan(
            epochs,
            self.batch_count,
            int(self.rows),
            rows,
            weights,
            self._bytes,
            self.likelihood.is_classifier,
        )
        return own._replace(products=self.totals(own.products)[0] / ranks.count())  # All must take as many.

    def read(self, examples: int) -> Reading:
        """Read the data once, and keep about so many examples on each rank."""
        batches = iter(self._loader)
        first = next(batches)
        seen = scan(chain([first], batches), self.forward, self.likelihood, examples, self.chunk)
        terms, loss, kept, thinned = self.totals(seen.terms, seen.loss, seen.share * seen.terms, seen.share < 1)
        terms = terms or math.nan
        sample = [
            Examples(each.batch, each.traces / terms, each.copies * self.observations / terms) for each in seen.sample
        ]
        return Reading(first, sample, loss / terms, kept / self.observations, not thinned)

    def curvature(self, params: Sequence[Tensor], reading: Reading) -> Curvature:
        """Return the Gauss-Newton matrix of the mean loss in these parameters."""
        return Curvature(params, reading.sample, self.forward, self.likelihood, self.total)


def _wrong_size(dataset_size: int, found: str) -> ValueError:
    return ValueError(
        f"dataset_size is {dataset_size:,}, but the loader gives {found} targets. It must count the terms that "
        "the loss averages over on the whole training set: examples, tokens, or values for mse_loss."
    )


def _unwrapped(model: nn.Module) -> nn.Module:
    """Strip torch.compile and DDP, whose forward would prepare for a backward pass that never comes."""
    model = getattr(model, "_orig_mod", model)
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


def _inputs_and_targets(model: nn.Module, batch: Any) -> Any:
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        return None
    device = next(model.parameters()).device
    inputs, targets = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
    return model(inputs), targets
