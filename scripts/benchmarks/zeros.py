"""LeNet-300-100 on MNIST: a bound Laplace prior against the same L1 term in the loss."""

from itertools import product

import mnist
import numpy as np
import torch

import torchprior


def run(job):
    folder, strength, way, seed = job
    x, y, test_x, test_y = mnist.load(folder)
    torch.manual_seed(seed)
    model = mnist.lenet()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    priors = torchprior.attach(model, torchprior.LaplacePrior(strength=strength), on=torchprior.WEIGHTS)
    if way == "bind":
        priors.bind(optimizer)

    def loss_fn(output, target):
        return torch.nn.functional.cross_entropy(output, target) + (0 if way == "bind" else priors.penalty())

    mnist.fit(model, optimizer, x, y, epochs=20, batch=256, seed=seed, loss_fn=loss_fn)
    objective = mnist.error_and_loss(model, x, y)[1] + priors.penalty().item()
    return 100 * priors.sparsity(), mnist.error_and_loss(model, test_x, test_y)[0], objective


if __name__ == "__main__":
    args = mnist.arguments(__doc__, "mnist/*.gz")
    rows = list(product([5e-5, 7e-5, 1e-4], ["bind", "L1 in the loss"]))
    jobs = [(args.data / "mnist", *row, seed) for row in rows for seed in range(args.seeds)]
    results = mnist.in_parallel(run, jobs, args.workers)
    print("| Strength | Way | Exact zeros, % | Test error, % | Objective |\n|---|---|---|---|---|")
    for strength, way in rows:
        found = np.array([next(results) for _ in range(args.seeds)])
        zeros, error, objective = found.mean(0)
        print(f"| {strength:g} | {way} | {zeros:.2f} | {error:.2f} ± {found[:, 1].std(ddof=1):.2f} | {objective:.4f} |")
