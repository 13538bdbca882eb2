"""A model's FLOPs or parameters as a polynomial in the channels that it keeps."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from torchprior.structure.flow import Dim


class Cost:
    """A sum of terms, each a factor times the sizes of some dimensions."""

    def __init__(self, counts: Iterable[tuple[int, list[Dim]]], labels: np.ndarray) -> None:
        """Take counts at full size, each with the dimensions that it is in proportion to, and each id's label."""
        sizes = {np.array([-1]).tobytes(): 0}  # by their labels; the first is always 1, and pads the shorter terms
        factors, terms = [], []
        for count, dims in counts:
            free = [labels[dim] for dim in dims if not isinstance(dim, str) and labels[dim].max() >= 0]
            factors.append(count / np.prod([len(each) for each in free], dtype=float))
            terms.append([sizes.setdefault(each.tobytes(), len(sizes)) for each in free])
        width = max([1, *map(len, terms)])
        self.factors = torch.tensor(factors, dtype=torch.float64, device="cpu")
        padded = [term + [0] * (width - len(term)) for term in terms]
        self.terms = torch.from_numpy(np.array(padded, dtype=np.int64).reshape(-1, width))
        # Each entry says that a size holds a label so many times.
        entries = []
        for key, size in sizes.items():
            members, times = np.unique(np.frombuffer(key, dtype=labels.dtype), return_counts=True)
            entries.append(np.stack([np.full_like(members, size), members + 1, times]))
        self.sizes, self.members, self.times = (torch.from_numpy(row.copy()) for row in np.concatenate(entries, 1))
        self.size_count = len(sizes)

    def __call__(self, kept: Tensor) -> Tensor:
        kept = torch.cat([kept.new_ones(1), kept])  # for the label -1
        sizes = kept.new_zeros(self.size_count).index_add(
            0, self.sizes, kept.index_select(0, self.members) * self.times
        )
        return (self.factors * sizes[self.terms].prod(1)).sum()
