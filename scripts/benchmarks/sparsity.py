"""SparsityTuner against global gradual magnitude pruning, on MNIST.

At each level, pruning gets the learning rate and weight decay with the lowest validation loss, from a grid. The tuner
has one pair from that grid per network. Both are then trained on the whole training set with new seeds.
"""

from itertools import count, product

import mnist
import numpy as np
import torch

import torchprior

LEVELS = {"lenet": (20, [0.9, 0.95, 0.98, 0.985, 0.99]), "cnn": (8, [0.9])}  # epochs and targets
GRID = [(3e-3, 0), (3e-3, 1e-4), (1e-2, 0), (1e-2, 3e-5), (1e-2, 1e-4), (1e-2, 3e-4)]
FOR_TUNER = {"lenet": (1e-2, 1e-4), "cnn": (1e-2, 3e-5)}


def pruning(model, _, target, steps):
    """Zhu and Gupta's cubic schedule over 80% of the steps, with one threshold for all layers."""
    weights = [param.detach() for param in model.parameters() if param.ndim > 1]
    end, masks, counter = int(0.8 * steps), [], count(1)

    def step():
        if masks:
            torch._foreach_mul_(weights, masks)
        if (now := next(counter)) <= end and (end - now) % (end // 150) == 0:
            sizes = torch.cat([w.abs().flatten() for w in weights])
            bar = sizes.kthvalue(max(1, round(target * (1 - (1 - now / end) ** 3) * len(sizes)))).values
            masks[:] = [(w.abs() > bar).float() for w in weights]
            torch._foreach_mul_(weights, masks)

    return step


def tuner(model, optimizer, target, steps):
    priors = torchprior.attach(model, torchprior.LaplacePrior(strength=1e-4), on=torchprior.WEIGHTS)
    priors.bind(optimizer)
    return torchprior.SparsityTuner(priors, target, steps=steps).step


def run(job):
    """A seed of ``None`` trains on 50,000 images and tests on the other 10,000 of the training set."""
    folder, network, target, method, (rate, decay), seed = job
    x, y, test_x, test_y = mnist.load(folder)
    if seed is None:
        x, y, test_x, test_y, seed = x[:50000], y[:50000], x[50000:], y[50000:], 100
    torch.manual_seed(seed)
    model, epochs = getattr(mnist, network)(), LEVELS[network][0]
    optimizer = torch.optim.Adam(model.parameters(), rate, weight_decay=decay, fused=True)
    step = method(model, optimizer, target, mnist.steps(x, epochs, 256))
    mnist.fit(model, optimizer, x, y, epochs=epochs, batch=256, seed=seed, after_step=step)
    zeros = torch.cat([(param == 0).flatten() for param in model.parameters() if param.ndim > 1])
    return *mnist.error_and_loss(model, test_x, test_y), 100 * zeros.double().mean().item()


if __name__ == "__main__":
    args = mnist.arguments(__doc__, "mnist/*.gz")
    rows = [
        (args.data / "mnist", network, target, method)
        for network, (_, targets) in LEVELS.items()
        for target, method in product(targets, (tuner, pruning))
    ]
    searched = [row for row in rows if row[3] is pruning]
    trials = mnist.in_parallel(run, [(*row, setting, None) for row in searched for setting in GRID], args.workers)
    best = [GRID[np.argmin([next(trials)[1] for _ in GRID])] if row in searched else FOR_TUNER[row[1]] for row in rows]
    jobs = [(*row, setting, seed) for row, setting in zip(rows, best, strict=True) for seed in range(args.seeds)]
    results = mnist.in_parallel(run, jobs, args.workers)
    print("| Network | Method | Zeros, % | Test error, % | Test loss | Rate, decay |\n|---|---|---|---|---|---|")
    for (_, network, _, method), (rate, decay) in zip(rows, best, strict=True):
        found = np.array([next(results) for _ in range(args.seeds)])
        error, loss, zeros = found.mean(0)
        cells = f"{zeros:.2f}", f"{error:.2f} ± {found[:, 0].std(ddof=1):.2f}", f"{loss:.4f}", f"{rate:g}, {decay:g}"
        print(f"| {network} | {method.__name__} | {' | '.join(cells)} |")
