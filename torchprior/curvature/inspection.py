"""Runs a model for the tuner without leaving a trace on it, on the data loader or on any random state."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchprior.priors.values import outlasting


@contextmanager
def inspecting(model: nn.Module, loader: Any, seed: int) -> Iterator[None]:
    """Put the model in eval mode, with kernels that can be differentiated twice and a random state of its own."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        undo.enter_context(torch.random.fork_rng({param.device for param in model.parameters() if param.is_cuda}))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        generators = [getattr(owner, "generator", None) for owner in (loader, getattr(loader, "sampler", None))]
        for generator in {each for each in generators if isinstance(each, torch.Generator)}:
            undo.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        torch.default_generator.manual_seed(seed)
        undo.enter_context(outlasting())
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                undo.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False  # type: ignore[attr-defined]
        yield


def graph_bytes(run: Callable[[], Any], params: Sequence[Tensor]) -> int:
    """Return the size of what autograd keeps from ``run``, beyond the parameters."""
    sizes: dict[int, int] = {}
    held = []  # so that no address is used twice

    def note(tensor: Tensor) -> None:
        if tensor.layout == torch.strided:
            held.append(tensor.detach())
            sizes[tensor.data_ptr()] = tensor.nbytes

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        run()
    for param in params:
        sizes.pop(param.data_ptr(), None)
    return sum(sizes.values())
