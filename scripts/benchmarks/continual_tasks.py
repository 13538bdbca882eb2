"""The sequences of tasks in the continual benchmark, and the diagonal Fisher matrix that EWC needs on them."""

import sysconfig
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import mnist
import torch
from torch import nn
from torch.nn import functional as F

LANGUAGE_MODEL = "EleutherAI/pythia-14m"
CONTEXT, PASSAGES, HELD_OUT = 64, 400, 96  # tokens in a passage; passages of each kind to learn, and to test


class Task(NamedTuple):
    inputs: Callable  # from rows of x, so that ten tasks need not hold ten copies
    head: int
    x: torch.Tensor
    y: torch.Tensor
    test_x: torch.Tensor
    test_y: torch.Tensor

    def forward(self, model, batch):
        return model(self.inputs(batch[0]), self.head).flatten(0, -2), batch[1].flatten()

    def batches(self, size):
        return list(zip(self.x.split(size), self.y.split(size), strict=True))


class Sequence(NamedTuple):
    model: nn.Module
    tasks: list[Task]
    epochs: int
    batch: int
    optimizer: Callable
    pretrained: bool = False  # It knows the first task already, and is scored by its loss.


class Heads(nn.Module):
    def __init__(self, body, width, heads):
        super().__init__()
        self.body, self.heads = body, nn.ModuleList(nn.Linear(width, 10) for _ in range(heads))

    def forward(self, x, head):
        return self.heads[head](self.body(x))


def adam(lr):
    return lambda model: torch.optim.Adam(model.parameters(), lr)


def permuted(folder, widths=(100, 100), tasks=10):
    """Each task shuffles the pixels in its own way. All share one head."""
    layers = [layer for pair in pairwise((784, *widths)) for layer in (nn.Linear(*pair), nn.ReLU())]
    orders = [torch.randperm(784) for _ in range(tasks)]
    tasks = [Task(lambda x, order=order: x.index_select(1, order), 0, *mnist.load(folder)) for order in orders]
    return Sequence(Heads(nn.Sequential(*layers), widths[-1], 1), tasks, 5, 256, adam(2e-3))


def turned(folder, width=8):
    """Six tasks of 10,000 images: as they are, turned, mirrored, or white on black. Each has its own head."""
    changes = [
        lambda x: x,
        lambda x: x.rot90(1, (2, 3)),
        lambda x: 1 - x,
        lambda x: x.flip(2),
        lambda x: (1 - x).mT,
        lambda x: x.rot90(2, (2, 3)),
    ]
    convolutions = nn.Conv2d(1, width, 5, 2, 2), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU()
    body = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2 * width * 49, 64), nn.ReLU())
    x, y, test_x, test_y = mnist.load(folder)
    parts = zip(changes, x.view(-1, 1, 28, 28).split(10000), y.split(10000), strict=True)
    tasks = [Task(change, head, x, y, test_x.view(-1, 1, 28, 28), test_y) for head, (change, x, y) in enumerate(parts)]
    return Sequence(Heads(body, 64, len(tasks)), tasks, 5, 128, adam(3e-3))


class Pretrained(nn.Module):
    def __init__(self):
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.net = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)

    def forward(self, tokens, head):
        return self.net(tokens, use_cache=False).logits


@cache
def _passages(prose):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = "".join(file.read_text(encoding="utf-8")[3000:6000] for file in files)  # past the opening comments
    texts = Path(prose).read_text(encoding="utf-8"), source
    return [torch.tensor(tokenizer(text)["input_ids"]).unfold(0, CONTEXT + 1, CONTEXT) for text in texts]


def language(prose):
    """English prose, then Python source. The test passages come from the last quarter of each text."""
    tasks = []
    for passages in _passages(prose):
        early, late = passages.tensor_split([len(passages) * 3 // 4])
        train, test = early[torch.randperm(len(early))[:PASSAGES]], late[:: len(late) // HELD_OUT][:HELD_OUT]
        tasks.append(Task(lambda x: x, 0, train[:, :-1], train[:, 1:], test[:, :-1], test[:, 1:]))
    return Sequence(Pretrained(), tasks, 1, 4, adam(2e-5), pretrained=True)  # the best rate for Python with no prior


def exact_fisher(model, task):
    """Return the diagonal of the Fisher matrix, summed over every example and class, for linear and conv layers."""
    fisher, seen = {param: torch.zeros_like(param) for param in model.parameters()}, {}
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    hooks = [each.register_forward_hook(lambda m, x, out: seen.update({m: (x[0].detach(), out)})) for each in layers]
    for batch in task.batches(500):
        seen.clear()
        log_p = task.forward(model, batch)[0].log_softmax(1)
        for term in (log_p * (log_p.detach() / 2).exp()).sum(0):
            slopes = torch.autograd.grad(term, [out for _, out in seen.values()], retain_graph=True)
            for (layer, (x, _)), slope in zip(seen.items(), slopes, strict=True):
                if isinstance(layer, nn.Linear):
                    fisher[layer.weight] += slope.square().T @ x.square()
                else:
                    patches = F.unfold(x, layer.kernel_size, padding=layer.padding, stride=layer.stride)
                    fisher[layer.weight] += (slope.flatten(2) @ patches.mT).square().sum(0).view_as(layer.weight)
                    slope = slope.sum((2, 3))
                fisher[layer.bias] += slope.square().sum(0)
    for hook in hooks:
        hook.remove()
    return {name: fisher[param] for name, param in model.named_parameters()}


def sampled_fisher(model, task):
    """A vocabulary is too large to sum over. One gradient per passage, at tokens that the model draws, is unbiased."""
    fisher = {name: torch.zeros_like(param) for name, param in model.named_parameters()}
    for batch in task.batches(1):
        logits = task.forward(model, batch)[0]
        drawn = torch.searchsorted(
            logits.detach().softmax(1).cumsum(1)[:, :-1].contiguous(), torch.rand(len(logits), 1)
        )
        slopes = torch.autograd.grad(F.cross_entropy(logits, drawn[:, 0], reduction="sum"), list(model.parameters()))
        torch._foreach_addcmul_(list(fisher.values()), slopes, slopes)
    return fisher
