"""Runs a model for a measurement without leaving a trace on it or on any random state."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def inspecting(model: nn.Module, seed: int) -> Iterator[None]:
    """Put the model in eval mode, with kernels that can be differentiated twice and a random state of its own."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        undo.enter_context(torch.random.fork_rng({param.device for param in model.parameters() if not param.is_cpu}))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        torch.default_generator.manual_seed(seed)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                undo.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False  # type: ignore[attr-defined]
        yield


def draw_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


def generator_on(device: torch.device, seed: int | None = None) -> torch.Generator:
    """Return a generator that draws on ``device``. Its seed comes from the CPU's, which ``inspecting`` has set."""
    return torch.Generator(device).manual_seed(draw_seed() if seed is None else seed)


def signs_like(like: Tensor, seed: int | None = None) -> Tensor:
    return torch.empty_like(like).random_(2, generator=generator_on(like.device, seed)).mul_(2).sub_(1)


def batched(function: Callable[[Tensor], list[Tensor]], blocks: Iterable[Tensor]) -> list[Tensor]:
    """Apply ``function`` to each row of each block, at once where torch can, and stack each of its results."""

    def at_once(block: Tensor) -> list[Tensor]:
        if len(block) > 1:
            # Some backward passes cannot be batched. For others torch loops, and warns that it does.
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                return torch.vmap(function)(block)
        return [torch.stack(each) for each in zip(*map(function, block), strict=True)]

    return [each[0] if len(each) == 1 else torch.cat(each) for each in zip(*map(at_once, blocks), strict=True)]


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[torch.autograd.graph.Node]:
    """Give each node of the graph that made these tensors, once."""
    waiting, seen = [tensor.grad_fn for tensor in tensors], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            yield node
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
