"""Counts the batches and the terms of the loss in one pass over a loader, which need not end."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from torchprior.curvature.batches import join
from torchprior.curvature.hessians import Hessian
from torchprior.curvature.likelihood import Counts, Likelihood, refuse_indefinite

ENDLESS = 2  # A loader that passes its length, if it has one, and this many times dataset_size, is not read on.


class Census:
    """Call :meth:`add` for each batch that :meth:`joined` gives. ``length`` and ``dataset_size`` are 0 if unknown."""

    def __init__(self, likelihood: Likelihood, length: int, dataset_size: int) -> None:
        self._likelihood, self._length, self._dataset_size = likelihood, length, dataset_size
        self.batches, self.counts, self.is_cut_short = 0, Counts(0, 0, 0), False

    def joined(self, batches: Iterable, most_rows: int | None) -> Iterator:
        for batch in join(self._counted(batches), most_rows):
            yield batch
            fewest = min(getattr(self.counts, name) for name in self._likelihood.means_over)
            if self.batches > self._length and fewest > ENDLESS * self._dataset_size:
                self.is_cut_short = True
                return

    def _counted(self, batches: Iterable) -> Iterator:
        for batch in batches:
            self.batches += 1
            yield batch

    def add(self, output: Tensor, target: Tensor) -> tuple[Hessian, Counts]:
        """Return the Hessian of this batch's loss, and its own counts."""
        hessian, own = self._likelihood.hessian_and_counts(output, target)
        refuse_indefinite(hessian)
        self.counts = Counts(*map(sum, zip(self.counts, own, strict=True)))
        return hessian, own
