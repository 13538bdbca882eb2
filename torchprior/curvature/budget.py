"""Sizes a measurement so that it costs a given number of epochs. Costs are counted, not timed, so that runs repeat.

The unit of cost is the fixed overhead of a training step: Python, autograd and the optimizer, on no examples.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

# The first six are rough figures for a CPU core. An error in them changes the time taken, and little else.
WEIGHTS_PER_STEP = 4e6  # One example's trip through this many weights, each used once, costs a step's overhead.
WEIGHTS_PER_BYTE = 30  # Convolutions and attention use weights many times. Their activations' size stands for that.
SCAN = 1 / 3  # A pass with no gradients costs this share of an epoch.
PRODUCT = 2.3  # training steps on the same examples, for a product that builds its graph
PRODUCT_ON_KEPT_GRAPH = 1.3  # and for one that reuses it, which is possible when the sample is one batch
FIXED = 40  # steps' overhead, for all that a measurement does beside its products

FEWEST_PRODUCTS = 16  # With fewer, the bounds on gamma are far apart.
ROUGH_PRODUCTS = 6  # That does for a classifier that cannot afford more, since its strength follows its calibration.
FEWEST_EXAMPLES, MOST_EXAMPLES = 256, 4096  # in a rank's sample: enough to stand for the data, and few enough to hold
GRAPH_BYTES = 16 << 20  # Small batches are joined until their graph is this large, which still fits a cache.


class Budget(NamedTuple):
    examples: int
    products: float


@contextmanager
def saved_bytes(params: Sequence[Tensor]) -> Iterator[dict[int, int]]:
    """Give the sizes, by address, of what autograd keeps in the meantime beyond the parameters."""
    sizes: dict[int, int] = {}
    own = {param.data_ptr() for param in params}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and tensor.data_ptr() not in own:
            sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()  # The tensor itself would keep its graph alive.

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


def rows_per_graph(batch_size: int, example_bytes: float) -> int:
    return max(batch_size, min(int(GRAPH_BYTES / example_bytes), MOST_EXAMPLES))


def trip(weights: int, example_bytes: float) -> float:
    """Return the cost of one example's forward and backward pass."""
    return (weights + WEIGHTS_PER_BYTE * example_bytes) / WEIGHTS_PER_STEP


def plan(
    epochs: float, batches: int, examples: int, graph_rows: int, weights: int, example_bytes: float, is_classifier: bool
) -> Budget:
    """Keep as many of an epoch's ``examples`` as leave room for the fewest products, and spend the rest on more."""
    example_cost = trip(weights, example_bytes)
    funds = (epochs - SCAN) * (batches + examples * example_cost)
    affordable = int(funds / FEWEST_PRODUCTS / PRODUCT / (1 / graph_rows + example_cost))
    kept = min(max(affordable, FEWEST_EXAMPLES), MOST_EXAMPLES, examples)
    graphs = math.ceil(kept / graph_rows)
    product_cost = (PRODUCT_ON_KEPT_GRAPH if graphs == 1 else PRODUCT) * (graphs + kept * example_cost)
    return Budget(kept, max(ROUGH_PRODUCTS if is_classifier else FEWEST_PRODUCTS, (funds - FIXED) / product_cost))
