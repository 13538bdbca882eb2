"""Terms sorted into batches for the kernels, and the check that this still describes them."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchprior.core.grouping import refuse_parted
from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.kernels import TORCH_OPS, back_end, batch_key, make_batch
from torchprior.kernels.batch import Batch, Operands, wide_dtype
from torchprior.kernels.pieces import round_size
from torchprior.model import checks, sharding
from torchprior.priors.parts import Part, Sparse
from torchprior.priors.values import outlasting


class Job(NamedTuple):
    batch: Batch
    rows: list[int]  # of its terms in the plan
    parts: list[Part]
    ranks: Hashable  # over which its sums add up


class Plan:
    """Covers those of ``chosen`` that are trainable. ``plain`` has the rows and parts that no kernel can take.

    ``stages`` sorts the jobs by the autograd node that runs them. In torch ops a large model's penalty has several, so
    that autograd can add up and free one stage's gradients before the next makes its own.
    """

    @outlasting()
    def __init__(self, terms: Terms, chosen: Iterable[Term], stepping: bool) -> None:
        self._terms, self._revision = terms, terms.revision
        self.terms = [term for term in chosen if term.trainable and not is_lazy(term.param)]
        self.params: list[Tensor] = [term.param for term in self.terms]
        self.sharded = any(map(sharding.is_sharded, self.params))
        weights = [w.detach() for w in self.weights()]
        self._places = self._where()
        self.addresses, self.sizes = [w.data_ptr() for w in weights], [w.nbytes for w in weights]
        self.plain: list[tuple[int, Part]] = []
        alike: dict[tuple, list[tuple[int, Part, Tensor, Operands]]] = {}
        filled: Counter[tuple] = Counter()
        for row, (term, w) in enumerate(zip(self.terms, weights, strict=True)):
            checks.refuse_unsupported(term.name, term.param)
            for depth, part in enumerate(term.placed()):
                zeroes = stepping and isinstance(part, Sparse)  # Under a pruning mask, it acts on the stored tensor.
                if (term.computed and not zeroes) or (item := part.operands(term.param)) is None:
                    self.plain.append((row, part))
                    continue
                if zeroes:
                    held = None if term.held is None else term.held.to(w.device)
                    item = item._replace(memory=term.remembered(), held=held)
                # With the depth in the key, no batch writes one gradient twice.
                key: tuple = (sharding.ranks_key(term.param), depth, batch_key(w, item))
                if item.labels is not None:
                    key = (None, part.link(term.source), w.device, wide_dtype(w.dtype))
                stage = filled[key] // round_size(w)
                if not (stepping or self.sharded) and item.labels is None and back_end(w, item) == TORCH_OPS:
                    filled[key] += min(w.numel(), round_size(w))
                alike.setdefault((*key, stage), []).append((row, part, w, item))
        self._keep_groups_whole(alike, stepping)
        self.jobs: list[Job] = []
        stages: dict[int, list[Job]] = {}
        for (ranks, *_, stage), members in alike.items():
            rows, parts, tensors, items = map(list, zip(*members, strict=True))
            self.jobs.append(Job(make_batch(tensors, items), rows, parts, ranks))
            stages.setdefault(stage, []).append(self.jobs[-1])
        self.stages = list(stages.values())
        self.jobs.sort(key=lambda job: job.batch.sparse)  # The zeros rule must see the smooth parts' gradients.
        self.is_one_job = len(self.jobs) == 1 and len(self.jobs[0].rows) == len(self.terms)
        planned = set() if self.sharded else set(self.params)  # A shard does not say whether its parameter is frozen.
        self._others = [param for term in chosen for param in term.sources if param not in planned]
        self._others += [tensor for job in self.jobs for tensor in job.batch.addressed]
        self._others_were = self._of_others()

    def _keep_groups_whole(self, alike: dict[tuple, list], stepping: bool) -> None:
        """A batch must hold all the slices of a group. Where none can, plain ops do, and a step is refused."""
        labelled = {key: members for key, members in alike.items() if members[0][3].labels is not None}
        if stepping:
            shares = [[self.terms[row] for row, *_ in members] for members in labelled.values()]
            refuse_parted(shares, "they are on different devices, or only one is in float64")
            return
        places = Counter([key[1] for key in labelled] + [part.link(self.terms[row].source) for row, part in self.plain])
        for key in labelled:
            if places[key[1]] > 1:
                self.plain += [(row, part) for row, part, *_ in alike.pop(key)]

    def weights(self) -> list[Tensor]:
        """Return this rank's share of each parameter."""
        return list(map(sharding.local, self.params)) if self.sharded else self.params

    def is_current(self) -> bool:
        """Say whether the terms are as they were, and each tensor is where and as the kernels expect it."""
        return (
            self._revision == self._terms.revision
            and self._where() == self._places
            and (not self._others or self._of_others() == self._others_were)
        )

    def _where(self) -> list:
        weights = [w.detach() for w in self.weights()] if self.sharded else self.params
        return [(w.data_ptr(), w.stride(), w.nbytes, w.dtype, w.requires_grad) for w in weights]

    def _of_others(self) -> list:
        return [None if is_lazy(t) else (t.requires_grad, sharding.is_sharded(t) or t.data_ptr()) for t in self._others]
