"""Terms sorted into batches for the kernels, and the check that this still describes them."""

from collections.abc import Hashable, Sequence
from operator import attrgetter

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchprior.core.term import Term
from torchprior.core.terms import Attached
from torchprior.kernels import back_end, batch_key
from torchprior.kernels.batch import Batch, Operands
from torchprior.model import sharding
from torchprior.priors.values import outlasting


class Plan:
    """Covers those of ``terms`` that are trainable. Each batch is a slice of them, and ``others`` is the rest."""

    @outlasting()
    def __init__(self, attached: Attached, terms: Sequence[Term], stepping: bool) -> None:
        self._attached, self._revision = attached, attached.revision
        self._watched = [term.param for term in terms]
        self._trainable = [param.requires_grad for param in self._watched]
        self._lazy = [param for param in self._watched if is_lazy(param)]
        live = [term for term in terms if term.param.requires_grad and not is_lazy(term.param)]
        # A distribution's penalty is not batched: its backward pass would have to compute it all again.
        batched = attrgetter("batchable" if stepping else "builtin")
        alike: dict[tuple[Hashable, Hashable], list[tuple[Term, Operands]]] = {}
        for term in live:
            if stepping:
                term.refuse_own_gradients()
            if batched(term):
                item = term.operands(stepping)
                alike.setdefault((sharding.ranks_key(term.param), batch_key(item)), []).append((term, item))
        self.terms: list[Term] = []
        self.batches: list[tuple[Batch, slice, Hashable]] = []  # with its terms and its ranks
        for (ranks, _), pairs in alike.items():
            rows = slice(len(self.terms), len(self.terms) + len(pairs))
            self.batches.append((back_end(pairs[0][1])([item for _, item in pairs]), rows, ranks))
            self.terms += [term for term, _ in pairs]
        self.others = slice(len(self.terms), None)
        self.terms += [term for term in live if not batched(term)]
        self.params = [term.param for term in self.terms]
        self.sharded = any(map(sharding.is_sharded, self.params))
        # These aliases keep the storage alive, so no other weights can come to be at its address.
        self.weights = [w.detach() for w in self.local_params()]
        self._addresses = list(map(Tensor.data_ptr, self.weights))
        self.strides = list(map(Tensor.stride, self.weights))
        self.sizes = [w.nbytes for w in self.weights]

    def local_params(self) -> list[Tensor]:
        return list(map(sharding.local, self.params)) if self.sharded else self.params  # type: ignore[return-value]

    def is_current(self) -> bool:
        return (
            self._revision == self._attached.revision
            and [param.requires_grad for param in self._watched] == self._trainable
            and (not self._lazy or all(map(is_lazy, self._lazy)))
            and self.is_in_place()
        )

    def is_in_place(self) -> bool:
        """Say whether each weight is still at the address that the kernels have for it."""
        params = self.local_params()
        return (
            list(map(Tensor.data_ptr, params)) == self._addresses
            and list(map(Tensor.stride, params)) == self.strides
            and [param.nbytes for param in params] == self.sizes
            and all(batch.is_in_place() for batch, _, _ in self.batches)
        )
