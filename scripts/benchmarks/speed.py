"""What a prior costs per step, as ratios from one interleaved run.

Each rival adds a prior's gradient to gradients that are already there. A bound prior is timed through
`step()` of an optimizer that does nothing else, less the time of that step alone.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torchvision
from torch import nn

import torchprior
from torchprior import ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior
from torchprior.optim.rollback import INTERVAL

S = 1e-4
STUDENT = torch.distributions.StudentT(3.0, 0.0, 0.1, validate_args=False)
IMAGES = (2, 3, 224, 224)
MODELS = {  # with the shape of a batch
    "linear": (lambda: nn.Linear(10, 1), (32, 10)),
    "MLP": (
        lambda: nn.Sequential(nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)),
        (128, 784),
    ),
    "DenseNet-121": (torchvision.models.densenet121, IMAGES),
    "ResNet-50": (torchvision.models.resnet50, IMAGES),
    "ViT-B/16": (torchvision.models.vit_b_16, IMAGES),
}
PRIORS = {  # with the term that a user would write for one tensor
    "Gaussian": (GaussianPrior(strength=S), lambda w: w.square().sum()),
    "Laplace": (LaplacePrior(strength=S), lambda w: w.abs().sum()),
    "elastic net": (
        ElasticNetPrior(LaplacePrior(strength=S), GaussianPrior(strength=S)),
        lambda w: w.abs().sum() + w.square().sum() / 2,
    ),
    "Student-t": (STUDENT, lambda w: -STUDENT.log_prob(w).sum()),
    "group": (GroupLaplacePrior(strength=S), lambda w: w.reshape(len(w), -1).norm(dim=1).sum()),
}
attach = partial(torchprior.attach, dataset_size=round(1 / S))


class Idle(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        pass


def race(runners, seconds, device, between=lambda: None):
    """Return each runner's median time. They take turns, so that drift in the machine hits all alike.

    A runner is a function, or a ``Bound``. Within a turn the mean counts, so that work done now and then counts too.
    """
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def once(run):
        between()
        wait()
        start = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - start

    def turn(runner, repeats):
        if not isinstance(runner, Bound):
            return statistics.fmean(once(runner) for _ in range(repeats))
        with runner.priors.bind(runner.optimizer):
            once(runner.run)  # The first step after bind() prepares the kernels.
            return statistics.fmean(once(runner.run) for _ in range(math.ceil(repeats / runner.cycle) * runner.cycle))

    repeats = {name: max(1, min(192, int(0.01 / min(turn(r, 1) for _ in range(2))))) for name, r in runners.items()}
    times = {name: [] for name in runners}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, times.values())) < 5:
        for name, runner in runners.items():
            times[name].append(turn(runner, repeats[name]))
    return {name: statistics.median(found) for name, found in times.items()}


class Bound(NamedTuple):
    """Priors that are bound only during their own turn. ``cycle`` steps hold each kind of work once."""

    priors: torchprior.Priors
    optimizer: torch.optim.Optimizer
    run: Callable
    cycle: int = 1


def by_hand(term, params):
    return S * sum(term(w) for w in params)


def backward_of(penalty):
    return lambda: penalty().backward()


def prior_alone(model, args):
    params = list(model.parameters())
    for w in params:
        w.grad = torch.randn_like(w) * 1e-3
    weights, grads = [w.detach() for w in params], [w.grad for w in params]
    flat = torch.cat([w.flatten() for w in weights])
    runners = {
        "floor": partial(torch.zeros_like(flat).add_, flat, alpha=S),
        "idle": Idle(params).step,
        "SGD": torch.optim.SGD(params, lr=0.0).step,
        "SGD with decay": torch.optim.SGD(params, lr=0.0, weight_decay=S).step,
        ("Gaussian", "foreach"): lambda: torch._foreach_add_(grads, weights, alpha=S),
        ("Laplace", "foreach"): lambda: torch._foreach_add_(grads, torch._foreach_sign(weights), alpha=S),
    }
    for name in args.priors:
        prior, term = PRIORS[name]
        loop = partial(by_hand, term, params)
        runners[name, "loop"] = backward_of(loop)
        if args.compile and name in ("Gaussian", "Laplace"):
            runners[name, "compiled"] = backward_of(torch.compile(loop))
        runners[name, "penalty()"] = backward_of(attach(model, prior).penalty)
        priors, idle = attach(model, prior), Idle(params)
        runners[name, "bind"] = Bound(priors, idle, idle.step, INTERVAL if priors.masks() else 1)
    # A new version marks the gradients as new, as a backward pass would.
    times = race(runners, args.seconds, args.device, partial(torch.autograd.graph.increment_version, grads))
    for name in args.priors:
        times[name, "bind"] -= times["idle"]
    times["Gaussian", "weight_decay"] = times["SGD with decay"] - times["SGD"]
    return times


def whole_step(model, shape, args):
    params, x = list(model.parameters()), torch.randn(shape, device=args.device)
    sgd = partial(torch.optim.SGD, params, lr=0.0, momentum=0.9)

    def step(optimizer, penalty=None):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        (loss if penalty is None else loss + penalty()).backward()
        optimizer.step()

    plain = sgd()
    runners = {"no prior": partial(step, plain), ("Gaussian", "weight_decay"): partial(step, sgd(weight_decay=S))}
    for name in args.priors:
        prior, term = PRIORS[name]
        runners[name, "loop"] = partial(step, plain, partial(by_hand, term, params))
        runners[name, "penalty()"] = partial(step, plain, attach(model, prior).penalty)
        runners[name, "bind"] = Bound(attach(model, prior), plain, partial(step, plain))
    return race(runners, args.seconds, args.device)


def table(title, results, ratio, mean=False):
    print(f"\n{title}\n\n| | {' | '.join(results)} |{' geometric mean |' * mean}")
    print("|---" * (len(results) + 1 + mean) + "|")
    keys = [key for key in next(iter(results.values())) if isinstance(key, tuple)]
    keys = [key for key in keys if (key[0], "loop") in keys]
    for key in sorted(keys, key=lambda key: list(PRIORS).index(key[0])):
        ratios = [ratio(times, key) for times in results.values()]
        if mean and key[1] == "loop":
            continue
        if mean:
            ratios.append(statistics.geometric_mean(ratios) if min(ratios) > 0 else float("nan"))
        print(f"| {', '.join(key)} | {' | '.join(f'{value:.2f}' for value in ratios)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--seconds", type=float, default=15, help="for each model and table")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--whole-step", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"])
    parser.add_argument("--priors", nargs="+", default=list(PRIORS), choices=list(PRIORS))
    args = parser.parse_args()
    torch.set_default_dtype(getattr(torch, args.dtype))
    alone, whole = {}, {}
    for name in args.models:
        torch.manual_seed(0)
        torch.compiler.reset()
        build, shape = MODELS[name]
        model = build().to(args.device)
        if args.channels_last:
            model.to(memory_format=torch.channels_last)
        alone[name] = prior_alone(model, args)
        if args.whole_step:
            whole[name] = whole_step(model, shape, args)
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} threads"
    runs_on = attach(model, PRIORS["Laplace"][0]).summary().splitlines()[-1]
    print(f"torch {torch.__version__}, {hardware}, {args.dtype}. {runs_on} The floor in microseconds:")
    print(", ".join(f"{name} {times['floor'] * 1e6:.1f}" for name, times in alone.items()))
    table("Times faster than the loop and its backward", alone, lambda t, key: t[key[0], "loop"] / t[key], True)
    table("Time, in floors", alone, lambda t, key: t[key] / t["floor"])
    if whole:
        table("Time of a whole training step, in steps with no prior", whole, lambda t, key: t[key] / t["no prior"])


if __name__ == "__main__":
    main()
