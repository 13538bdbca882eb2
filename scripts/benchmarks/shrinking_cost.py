"""The time that Channels, a prior on them, the tuner and shrink take on full-size models with random weights."""

import time
from functools import partial

import torch
import torchvision
import transformers
from cutting_cost import seconds
from speed import Bound, Idle, race

from torchprior import Channels, GroupLaplacePrior, SparsityTuner, attach, shrink

MODELS = {
    "MLP": lambda: (torchvision.ops.MLP(784, [300, 100, 10]), torch.randn(1, 784)),
    "ResNet-50": lambda: (torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)),
    "BERT-base": lambda: (transformers.BertModel(transformers.BertConfig()), torch.randint(1000, (1, 128))),
}


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def by_hand(weights, labels):
    """What a user would write for groups across tensors."""
    squares = torch.zeros(max(int(each.max()) for each in labels) + 1)
    for w, own in zip(weights, labels, strict=True):
        squares = squares.index_add(0, own.flatten(), w.square().sum_to_size(own.shape).flatten())
    (1e-4 * squares.sqrt().sum()).backward()


def measure(model, example):
    channels, finding = timed(Channels, model, example)
    weights = [model.get_parameter(name) for name in channels]
    grads = [torch.randn_like(w) * 1e-3 for w in weights]

    def new_gradients():
        for w, grad in zip(weights, grads, strict=True):
            w.grad = grad
        torch.autograd.graph.increment_version(grads)

    prior, idle = GroupLaplacePrior(strength=1e-4, groups=channels), Idle(weights)
    priors, unbound = attach(model, prior, on=channels), attach(model, prior, on=channels)
    runners = {
        "loop": partial(by_hand, weights, list(channels.values())),
        "penalty()": lambda: unbound.penalty().backward(),
        "bind": Bound(priors, idle, idle.step),
    }
    times = race(runners, 5, "cpu", new_gradients)
    priors.bind(idle)
    tuner = SparsityTuner(priors, 0.5, steps=70, counting="flops")  # so short that every step reads and cuts
    _, reading, cut = seconds(time.perf_counter, new_gradients, idle.step, tuner.step)
    tuner.finish()
    _, shrinking = timed(shrink, model, example)
    return finding, shrinking, reading, cut, times["loop"] / times["penalty()"], times["loop"] / times["bind"]


if __name__ == "__main__":
    print("| | Channels, s | shrink, s | Reading a gradient, s | A cut, s | penalty() | bind |")
    for name, build in MODELS.items():
        torch.manual_seed(0)
        print(f"| {name} | {' | '.join(f'{value:.2g}' for value in measure(*build()))} |", flush=True)
