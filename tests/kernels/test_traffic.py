"""What the back end of torch ops asks of an accelerator: launches and bytes, counted on the meta device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.problems import Idle
from torchprior import GaussianPrior, LaplacePrior, attach
from torchprior.kernels.batch import same_layout


class Traffic(TorchDispatchMode):
    """Counts each op's inputs and outputs. A ``_foreach`` op over mixed dtypes or layouts is a launch per tensor."""

    launches = bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.__name__
        if func.is_view or "empty" in name:
            return result
        inputs, outputs = tree_leaves([args, kwargs]), tree_leaves(args[0] if result is None else result)
        if "copy_" in name:
            inputs = tree_leaves(args[1])
        moved = [each for each in inputs + outputs if isinstance(each, torch.Tensor) and each.is_meta]
        self.bytes += sum(each.nbytes for each in moved)
        lists = [arg for arg in args if isinstance(arg, list | tuple) and "_foreach" in name]
        mixed = len({each.dtype for tensors in lists for each in tensors}) > 1
        mixed |= not all(same_layout(first, other) for first, *rest in zip(*lists, strict=True) for other in rest)
        self.launches += len(lists[0]) if mixed else bool(moved)
        return result


def counted(run):
    run()
    with Traffic() as traffic:
        run()
    return traffic


@pytest.fixture(params=["resnet50", "densenet121", "vit_b_16"], scope="module")
def network(request):
    import torchvision

    with torch.device("meta"):
        return torchvision.models.get_model(request.param)


CASES = {  # the prior, the way, and the most bytes per weight
    "bound Laplace": (lambda _: LaplacePrior(strength=1e-4), "bind", 130),
    "bound Gaussian with a loc": (lambda loc: GaussianPrior(strength=1e-4, loc=loc), "bind", 40),
    "bound Gaussian under a GradScaler": (lambda _: GaussianPrior(strength=1e-4), "scaler", 40),
    "Laplace penalty": (lambda _: LaplacePrior(strength=1e-4), "penalty", 50),
    "Gaussian penalty": (lambda _: GaussianPrior(strength=1e-4), "penalty", 50),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("case", CASES)
def test_few_bytes_in_fewer_launches_than_a_loop(network, layout, case):
    make, way, limit = CASES[case]
    named = {name: w for name, w in network.to(memory_format=layout).named_parameters() if w.ndim in (2, 4)}
    weights = list(named.values())
    for w in weights:
        w.grad = torch.empty_like(w)
    loop = counted(lambda: (1e-4 * sum(w.abs().sum() for w in weights)).backward())
    priors = attach(network, make({name: torch.zeros(1) for name in named}), on=weights)
    if way == "penalty":
        ours = counted(lambda: priors.penalty().backward())
    else:
        optimizer = Idle(weights, {})
        if way == "scaler":
            optimizer.grad_scale, optimizer.found_inf = torch.empty(2, device="meta")

        def step():
            torch.autograd.graph.increment_version([w.grad for w in weights])
            optimizer.step()

        with priors.bind(optimizer):
            ours = counted(step)
    each, by_hand = (traffic.bytes / sum(w.numel() for w in weights) for traffic in (ours, loop))
    print(f"{case}: {ours.launches} launches and {each:.0f} bytes; the loop: {loop.launches} and {by_hand:.0f}")
    assert ours.launches < loop.launches
    # Half of DenseNet's weights are in small tensors, which are copied together to save launches.
    assert each <= limit * (1.25 if type(network).__name__ == "DenseNet" else 1)
