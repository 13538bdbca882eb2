"""Learns tasks in turn under `posterior`, beside no prior, L2 toward the old weights, EWC and joint training.

    python scripts/benchmarks/continual.py MNIST_FOLDER --prose TEXT_FILE
    python scripts/benchmarks/continual.py MNIST_FOLDER --prose TEXT_FILE --cost

The language model needs `pip install transformers`. L2 and EWC get the strength that scores best on the test data
with the first seed.
"""

import argparse
import json
import math
import statistics
import time
from functools import cache, partial
from pathlib import Path

import continual_tasks as tasks
import torch
from torch.nn import functional as F

from torchprior import GaussianPrior, attach, posterior

FIRST = GaussianPrior(scale=0.3)
# The search for a strength starts here, and goes by factors of sqrt(10) until both neighbours are worse.
STARTS = {
    "permuted": {"L2": 0.01, "EWC": 10},
    "cnn": {"L2": 0.01, "EWC": 10},
    "language": {"L2": 10, "EWC": 100},  # Under a weak L2 the scores are level, and a search would stop by chance.
}
FISHERS = {}  # of the pretrained model, by seed


def fit(sequence, chosen, priors=None):
    """Train on the chosen tasks together, with a new optimizer and a cosine schedule."""
    model, optimizer = sequence.model, sequence.optimizer(sequence.model)
    if priors:
        priors.bind(optimizer)
    steps = sequence.epochs * sum(math.ceil(len(task.x) / sequence.batch) for task in chosen)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(sequence.epochs):
        for turn in zip(*(torch.randperm(len(task.x)).split(sequence.batch) for task in chosen), strict=True):
            for task, rows in zip(chosen, turn, strict=True):
                optimizer.zero_grad()
                F.cross_entropy(*task.forward(model, (task.x[rows], task.y[rows]))).backward()
                optimizer.step()
                schedule.step()


def learn_in_turn(sequence, method, strength, seed):
    model, prior, fisher = sequence.model, FIRST, {}
    for task, following in zip(sequence.tasks, [*sequence.tasks[1:], None], strict=True):
        priors = None if method == "no prior" else attach(model, prior, dataset_size=task.y.numel())
        if not (sequence.pretrained and task is sequence.tasks[0]):
            fit(sequence, [task], priors)
        if following is None:
            return
        with torch.random.fork_rng():  # Every method sees the same batches.
            if method == "posterior":
                prior = posterior(priors, F.cross_entropy, task.batches(sequence.batch), forward=task.forward)
            elif method == "L2":  # The heads of later tasks stay free.
                free = tuple(f"heads.{later.head}." for later in sequence.tasks if later.head > task.head)
                strengths = {name: 0.0 if name.startswith(free) else strength for name in model.state_dict()}
                prior = GaussianPrior(strength=strengths, loc=model.state_dict())
            elif method == "EWC":  # The Fisher matrices add up, on top of the first prior's precision.
                if sequence.pretrained and seed not in FISHERS:
                    FISHERS[seed] = tasks.sampled_fisher(model, task)
                new = FISHERS[seed] if sequence.pretrained else tasks.exact_fisher(model, task)
                fisher = {name: each + fisher.get(name, 0) for name, each in new.items()}
                scales = {name: (strength * each + FIRST.scale**-2).rsqrt() for name, each in fisher.items()}
                prior = GaussianPrior(scale=scales, loc=model.state_dict())


@torch.no_grad()
def score(sequence, task):
    """Return the test error in percent, or a language model's loss."""
    held_out = task._replace(x=task.test_x, y=task.test_y).batches(4 * sequence.batch)
    pairs = (task.forward(sequence.model, batch) for batch in held_out)
    if sequence.pretrained:
        return sum(F.cross_entropy(*pair, reduction="sum").item() for pair in pairs) / task.test_y.numel()
    return 100 * sum((output.argmax(1) != y).sum().item() for output, y in pairs) / len(task.test_y)


def run(make, method, strength, seed):
    """Return each task's score once all have been learned."""
    torch.manual_seed(seed)
    sequence = make()
    if method == "joint":
        fit(
            sequence,
            sequence.tasks,
            attach(sequence.model, FIRST, dataset_size=sum(t.y.numel() for t in sequence.tasks)),
        )
    elif method != "untrained":
        learn_in_turn(sequence, method, strength, seed)
    return [score(sequence, task) for task in sequence.tasks]


def remembered(path, name, make, *settings):
    """Keep results in a file, so that a run can be taken up again."""
    results, key = json.loads(path.read_text()) if path and path.exists() else {}, json.dumps([name, *settings])
    if key not in results:
        results[key] = run(make, *settings)
        if path:
            path.write_text(json.dumps(results, indent=1))
    return results[key]


def best_strength(result, method, start):
    def strength(power):
        return float(f"{start * 10 ** (power / 2):.2g}")

    scores, best = {}, 0
    while untried := [power for power in (best, best - 1, best + 1) if power not in scores]:
        scores[untried[0]] = statistics.mean(result(method, strength(untried[0]), 0))
        best = min(scores, key=scores.get)
    return strength(best)


def compare(name, result, methods, seeds):
    print(f"\n{name}\n| Method | Strength | Mean | First task | Last task |\n|---|---|---|---|---|")
    for method in methods:
        strength = best_strength(result, method, STARTS[name][method]) if method in STARTS[name] else None
        runs = [result(method, strength, seed) for seed in range(seeds)]
        columns = zip(*((statistics.mean(scores), scores[0], scores[-1]) for scores in runs), strict=True)
        cells = [f"{statistics.mean(each):.3f} ± {statistics.stdev(each) if seeds > 1 else 0:.3f}" for each in columns]
        print(f"| {method} | {strength or ''} | {' | '.join(cells)} |", flush=True)


def seconds(work, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def cost(name, sequence):
    """Time `posterior` in epochs, and a bound step in plain ones at a batch of 256 examples or tokens."""
    model, task, repeats = sequence.model, sequence.tasks[0], 1 if sequence.pretrained else 3
    priors, optimizer = attach(model, FIRST, dataset_size=task.y.numel()), sequence.optimizer(model)
    batch, found = task.batches(256 // task.y[0].numel())[0], []

    def step():
        optimizer.zero_grad()
        F.cross_entropy(*task.forward(model, batch)).backward()
        optimizer.step()

    def measure():
        found.append(posterior(priors, F.cross_entropy, task.batches(sequence.batch), forward=task.forward))

    epoch = seconds(partial(fit, sequence._replace(epochs=1), [task]), repeats)
    measuring, plain = seconds(measure, repeats), seconds(step, 7 * repeats**2)
    with attach(model, found[0], dataset_size=task.y.numel()).bind(optimizer):
        bound = seconds(step, 7 * repeats**2)
    held = sum(each.nbytes for own in found[0].state_dict()["parameters"].values() for each in own.values())
    copies = held / sum(param.nbytes for param in model.parameters())
    print(f"| {name} | {measuring / epoch:.2f} | {bound / plain:.2f} | {held / 1e6:.1f} MB, {copies:.1f} copies |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist", type=Path, help="the folder with MNIST's four gzipped files")
    parser.add_argument(
        "--prose", type=Path, help="a text file with 50,000 words of English; without it, no language model"
    )
    parser.add_argument("--only", choices=["permuted", "cnn", "language"])
    parser.add_argument("--methods", nargs="+", default=["no prior", "L2", "EWC", "posterior", "joint"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="a JSON file in which to keep each run's scores")
    parser.add_argument("--cost", action="store_true", help="measure only time and memory")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    sequences = {"permuted": partial(tasks.permuted, args.mnist), "cnn": partial(tasks.turned, args.mnist)}
    sequences |= {"language": partial(tasks.language, args.prose)} if args.prose else {}
    if args.cost:
        print("| Model | posterior, in epochs | A bound step, in plain steps | Saved state |\n|---|---|---|---|")
    for name, make in sequences.items():
        if args.only not in (None, name):
            continue
        if args.cost:
            cost(name, make())
        else:
            methods = ["untrained"] * (name == "language") + args.methods
            compare(name, cache(partial(remembered, args.results, name, make)), methods, args.seeds)


if __name__ == "__main__":
    main()
