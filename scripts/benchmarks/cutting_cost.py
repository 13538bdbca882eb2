"""What SparsityTuner costs on 25 million weights: extra memory per weight, and a share of ResNet-50's training time.

Runs of 2,000 and of 10,000 steps make as many cuts and read as many gradients, so their shares follow from the time
of one of each. Memory is the peak of live tensors, as torch's profiler records them.
"""

import argparse
import statistics
import time

import torch
import torchvision
from torch import nn

import torchprior
from torchprior.tuning.sparsity import GRADIENTS
from torchprior.tuning.weight_cutter import WeightCutter

STEPS = 60  # so short that every step reads its gradient and cuts


def bound(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    priors = torchprior.attach(model, torchprior.LaplacePrior(strength=1e-6), on=torchprior.WEIGHTS)
    priors.bind(optimizer)

    def backward():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), torch.randint(1000, inputs.shape[:1])).backward()

    backward()
    optimizer.step()
    return optimizer, priors, backward


def bytes_per_weight(model, inputs):
    """Return the peak over building a tuner, two steps, a cut and the last cut, beyond what a bound prior holds."""
    optimizer, priors, backward = bound(model, inputs)
    backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        tuner = torchprior.SparsityTuner(priors, 0.9, steps=3)
        for _ in range(2):
            optimizer.step()
            tuner.step()
            for param in model.parameters():
                param.grad.normal_(std=1e-3)  # New gradients, with no new memory.
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return changes.cumsum(0).max().item() / sum(mask.numel() for mask in priors.masks().values())


def seconds(clock, *functions):
    """Call the functions in turn three times, and return the median time of each."""
    times = [[] for _ in functions]
    for _ in range(3):
        for function, found in zip(functions, times, strict=True):
            start = clock()
            function()
            found.append(clock() - start)
    return map(statistics.median, times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--process-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.process_time else time.perf_counter
    for name, build, shape in [
        ("ResNet-50", torchvision.models.resnet50, (2, 3, 64, 64)),
        ("One 5,000 x 5,000 matrix", lambda: nn.Linear(5000, 5000), (8, 5000)),
    ]:
        print(f"{name}: {bytes_per_weight(build(), torch.randn(shape)):.1f} extra bytes per weight at the peak")
    optimizer, priors, backward = bound(torchvision.models.resnet50(), torch.randn(args.batch, 3, 224, 224))
    passes, update = seconds(clock, backward, optimizer.step)
    tuner = torchprior.SparsityTuner(priors, 0.9, steps=STEPS)
    _, reading, cut = seconds(clock, backward, optimizer.step, tuner.step)
    step, total = passes + update, WeightCutter.CUTS * (cut + GRADIENTS * (reading - update))
    print(f"A training step: {step:.2f} s. Reading a gradient: {reading - update:.2f} s. A cut: {cut:.2f} s.")
    print(f"The tuner costs {total / step:.0f} steps:", end="")
    print(",".join(f" {total / step / steps:.1%} of {steps:,}" for steps in (2000, 10_000)))
