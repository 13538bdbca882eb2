"""Measures a model on its training data, for about half of what the training itself costs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.curvature import inspection, spectrum
from torchprior.curvature.likelihood import Likelihood
from torchprior.curvature.products import Curvature
from torchprior.curvature.sample import Scan, can_split, scan
from torchprior.kernels.batch import wide_dtype
from torchprior.tuning import ranks

SHARE = 0.6  # of the training's cost
SAMPLE = (256, 4096)  # fewest and most examples kept on a rank
PRODUCTS = 16  # at least, per measurement
GRAPH = 16 << 20  # Small batches are joined until their graph takes this many bytes.
DENSE = 64  # With no more parameters than this, gamma is exact.


class Measurement(NamedTuple):
    gammas: list[float]  # for each group, then for all other parameters
    squared_error: float
    separation: float  # see Likelihood.separation
    effects: list[float]  # for each group, see effect_of_doubling


class Survey:
    """``interval`` is the number of epochs that pays for one measurement."""

    def __init__(
        self, attached: Terms, likelihood: Likelihood, loader: Iterable, forward: Callable | None, interval: float
    ) -> None:
        if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
            raise TypeError(f"The loader is read many times: pass a DataLoader or a list, not {type(loader).__name__}.")
        self.attached, self.likelihood, self.loader = attached, likelihood, loader
        self._forward = forward or _inputs_and_targets
        # DDP's forward would prepare for a backward pass that never comes.
        self.model = getattr(attached.model, "_orig_mod", attached.model)
        if isinstance(self.model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            self.model = self.model.module
        with inspection.inspecting(self.model, loader, 0):
            seen = scan(loader, self.forward, likelihood, 1, 0)
            self._check_size(seen)
            batch = next(iter(loader))
            self._set_budget(seen, batch, interval)
            self._check_derivatives(batch)

    def forward(self, batch: Any) -> tuple[Tensor, Tensor]:
        result = self._forward(self.model, batch)
        if not (isinstance(result, tuple | list) and len(result) == 2 and all(map(torch.is_tensor, result))):
            raise TypeError(
                "EvidenceTuner needs two tensors per batch. Pass forward(model, batch) -> (output, target)."
            )
        return result[0], result[1]

    def _check_size(self, seen: Scan) -> None:
        size, count = self.attached.dataset_size, ranks.count()
        assert size is not None
        # drop_last loses up to a batch on each rank, and DistributedSampler repeats up to an example.
        lost = seen.batches if getattr(self.loader, "drop_last", False) else seen.examples if count > 1 else math.inf
        local = [seen.targets, seen.targets / max(lost, 1), seen.batches == 0]
        found, slack, empty = ranks.total(torch.tensor(local, dtype=torch.float64)).tolist()
        if empty or all(abs(found - copies * size) > slack for copies in (1, count)):
            raise ValueError(
                f"dataset_size is {size:,}, but the loader gives {found:,.0f} targets. It must count the terms that "
                "the loss averages over on the whole training set: examples, tokens, or values for mse_loss."
            )

    def _check_derivatives(self, batch: Any) -> None:
        params = [param for param in self.model.parameters() if param.requires_grad]
        try:
            curvature = Curvature(params, [(batch, torch.ones(1))], self.forward, self.likelihood, lambda v: v)
            curvature.times(curvature.probe())
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(
                f"EvidenceTuner must differentiate the model twice, and torch cannot: {error} "
                "Replace or freeze that layer, as with Embedding and a mean in place of EmbeddingBag."
            ) from error

    def _set_budget(self, seen: Scan, batch: Any, interval: float) -> None:
        """Size the sample and the number of products. Costs are counted, not timed, so that runs repeat."""
        params = [param for param in self.model.parameters() if param.requires_grad]
        with torch.no_grad():
            size = len(self.forward(batch)[0])
        memory = inspection.graph_bytes(lambda: self.forward(batch), params) / size + 1
        self.chunk = max(size, int(GRAPH / memory)) if can_split(batch, self.forward) else 0
        # In units of a step's fixed overhead. A product costs 2.3 steps, or 1.3 when its one graph is kept.
        example = (sum(param.numel() for param in params) + 30 * memory) / 4e6
        budget = (SHARE * interval - 1 / 3) * (seen.batches + seen.examples * example)
        affordable = int(budget / PRODUCTS / 2.3 / (1 / (self.chunk or size) + example))
        self.limit = min(max(affordable, SAMPLE[0]), SAMPLE[1], seen.examples)
        graphs = math.ceil(self.limit / (self.chunk or size))
        products = budget / (1.3 if graphs == 1 else 2.3) / (graphs + self.limit * example)
        products, partial = ranks.total(torch.tensor([products, self.limit < seen.examples])).tolist()
        self.products, self.complete = max(PRODUCTS, int(products / ranks.count())), not partial

    def measure(self, groups: Sequence[Sequence[Term]], seed: int) -> Measurement:
        tuned = [term.param for group in groups for term in group]
        known = set(map(id, tuned))
        params = [*tuned, *(p for p in self.model.parameters() if p.requires_grad and id(p) not in known)]
        ends = torch.tensor([0, *(sum(term.param.numel() for term in group) for group in groups)]).cumsum(0).tolist()
        slices = list(map(slice, ends, [*ends[1:], None]))
        with inspection.inspecting(self.model, self.loader, seed * ranks.count() + ranks.index()):
            seen = scan(self.loader, self.forward, self.likelihood, self.limit, self.chunk)
            weight = self.attached.dataset_size / ranks.total(torch.tensor(float(seen.targets))).item()  # type: ignore[operator]
            fit = weight * ranks.total(seen.fit)
            sample = [(batch, weight * weights) for batch, weights in seen.sample]
            effects = torch.zeros(len(groups))
            for row, group in enumerate(groups if sample else ()):
                effects[row] = effect_of_doubling(self.model, lambda: self.forward(sample[0][0])[0], group)
            curvature = Curvature(params, sample, self.forward, self.likelihood, ranks.total)
            ridge = self._ridge(params).to(params[0].device, curvature.dtype)
            # Lanczos needs a prior on everything. Where there is none, the weakest tuned one stands in.
            proper = torch.where(ridge > 0, ridge, ridge[: ends[-1]].min())
            if len(ridge) <= max(DENSE, min(self.products, 4 * DENSE)):
                gammas = spectrum.exact(curvature, ridge, slices)
            else:
                gammas = spectrum.estimate(curvature, proper, slices, self.products)
            squared_error = float(fit[0])
            if self.likelihood.kind == "mse" and self.complete:
                # The noise is that of the best fit nearby, not of wherever the optimizer has just jumped.
                distances = torch.cat([t.distance().flatten().to(ridge) for group in groups for t in group])
                gradient = -curvature.pull()
                gradient[: ends[-1]] += ridge[: ends[-1]] * distances
                gradient[ends[-1] :] = 0
                squared_error -= min(spectrum.excess(curvature, proper, gradient, 8), 0.9 * squared_error)
        effects = ranks.total(effects) / ranks.count()
        return Measurement(gammas, squared_error, self.likelihood.separation(fit), effects.tolist())

    def _ridge(self, params: Sequence[Tensor]) -> Tensor:
        """Return the priors' curvature, in the units of the summed loss at a noise of 1."""
        terms = {id(term.param): term for term in self.attached}
        factor = self.attached.dataset_size / (2 if self.likelihood.kind == "mse" else 1)  # type: ignore[operator]
        parts = []
        for param in params:
            part = torch.zeros_like(param, dtype=wide_dtype(param.dtype))
            if term := terms.get(id(param)):
                part += factor * sum(each.curvature() for each in term.placed())
                if term.sparse:  # A weight that is held at zero is not free.
                    part.masked_fill_(term.distance() == 0, 1e30)
            parts.append(part.flatten().to(params[0].device))
        return torch.cat(parts)


def _inputs_and_targets(model: nn.Module, batch: Any) -> Any:
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        return None
    device = next(model.parameters()).device
    inputs, targets = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
    return model(inputs), targets


@torch.no_grad()
def effect_of_doubling(model: nn.Module, run: Callable[[], Tensor], terms: Sequence[Term]) -> float:
    """Return how far the output moves, against its spread, when these weights go twice as far from ``loc``.

    Batch normalisation works on the batch's own statistics here, as in training, where it undoes any scaling.
    """
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                for name in ("running_mean", "running_var"):
                    undo.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, None)
        before = run().float()
        for term in terms:
            undo.callback(setattr, term.param, "data", term.param.data)
            term.param.data = term.param.data + term.distance().to(term.param.dtype)
        return float((run().float() - before).norm() / (before - before.mean()).norm())
