"""SparsityTuner against gradual magnitude pruning and torchao's pruning-aware training, with nothing tuned.

All methods get the same network, batches, optimizer and steps. Each ranks the weights of all layers together, follows
a cubic ramp, and fixes its zeros after 75% of the steps.
"""

import copy
from functools import cache
from itertools import count

import mnist
import numpy as np
import torch
from pruning_tasks import FURTHER_RUNS, OPTIMIZERS, RUNS

import torchprior

RAMP = 0.75  # of the steps


def dense(model, optimizer, run):
    return optimizer.step


def magnitude(model, optimizer, run):
    """Zhu and Gupta's schedule, with about 100 cuts."""
    weights = [model.get_parameter(name).detach() for name in run.pruned(model)]
    end, masks, counter = int(RAMP * run.steps), [torch.ones_like(w) for w in weights], count(1)

    def step():
        optimizer.step()
        torch._foreach_mul_(weights, masks)
        if (now := next(counter)) <= end and (end - now) % (end // 100) == 0:
            sizes = torch.cat([w.abs().flatten() for w in weights])
            bar = sizes.kthvalue(max(1, round(run.target * (1 - (1 - now / end) ** 3) * len(sizes)))).values
            masks[:] = [(w.abs() > bar).float() for w in weights]
            torch._foreach_mul_(weights, masks)

    return step


def torchao(model, optimizer, run):
    from torchao.prototype.pat.optim import PruneOptimizer

    optimizer.param_groups[0].update(
        group_type="ElemGrouper",
        prox_type="GlobalMinSparsityConstraint",
        min_sparsity=run.target,
        min_sparsity_schedule=True,
    )
    return PruneOptimizer(optimizer, healing_start_step=int(RAMP * run.steps)).step


def tuner(model, optimizer, run):
    priors = torchprior.attach(model, torchprior.LaplacePrior(strength=1e-4), on=run.pruned(model))
    priors.bind(optimizer)
    sparsity_tuner = torchprior.SparsityTuner(priors, run.target, steps=run.steps)

    def step():
        optimizer.step()
        sparsity_tuner.step()

    return step


METHODS = dense, magnitude, torchao, tuner


def loss_of(output, target):
    return torch.nn.functional.cross_entropy(output.flatten(0, -2), target.flatten())


def train(folder, run, method, seed):
    torch.manual_seed(seed)
    model = copy.deepcopy(trained(folder, run.after, seed)) if run.after else run.network.build()
    names, (x, y, _, _) = run.pruned(model), run.network.data(folder)
    groups = [[p for name, p in model.named_parameters() if (name in names) == pruned] for pruned in (True, False)]
    optimizer = OPTIMIZERS[run.optimizer]([{"params": group} for group in groups], lr=run.rate)
    step, order = method(model.train(), optimizer, run), torch.Generator().manual_seed(seed + run.steps)
    for now in range(run.steps):
        for group in optimizer.param_groups:
            group["lr"] = run.rate * (float(np.cos(np.pi / 2 * now / run.steps)) ** 2 if run.cosine else 1)
        rows = torch.randint(len(x), (run.network.batch,), generator=order)
        optimizer.zero_grad()
        loss_of(model(x[rows]), y[rows]).backward()
        step()
    return model.eval()


@cache
def trained(folder, run, seed):
    return train(folder, run, dense, seed)


def measure(job):
    """Return the test loss and the test error in percent."""
    folder, run, method, seed = job
    model = trained(folder, run, seed) if method is dense else train(folder, run, method, seed)
    zeros = torch.cat([model.get_parameter(name).flatten() == 0 for name in run.pruned(model)])
    if method is not dense and abs(zeros.double().mean() - run.target) > 1e-3 + 1 / len(zeros):
        raise RuntimeError(f"{method.__name__} ended with {zeros.double().mean():.2%} zeros in {run}.")
    _, _, x, y = run.network.data(folder)
    with torch.no_grad():
        output = torch.cat([model(part) for part in x.split(500)])
    return loss_of(output, y).item(), 100 * (output.argmax(-1).flatten() != y.flatten()).double().mean().item()


def report(runs, results):
    """Print a table from an array by run, method, seed and measure."""
    print(f"| Network | Training | {' | '.join(method.__name__ for method in METHODS)} |\n{'|---' * 6}|")
    for (name, run), row in zip(runs.items(), results, strict=True):
        training = f"{run.optimizer} {run.rate:g}{'' if run.cosine else ' constant'}, {run.steps}"
        cells = [f"{loss.mean():.3f} ± {loss.std(ddof=1):.3f} ({error.mean():.1f})" for loss, error in row.mT]
        print(f"| {name} | {training} | {' | '.join(cells)} |")
    excess = (results[..., 0] - results[:, :1, :, 0]).sum(0)[1:]
    print(f"| Summed excess over dense | | | {' | '.join(f'{e.mean():.3f} ± {e.std(ddof=1):.3f}' for e in excess)} |\n")


if __name__ == "__main__":
    args = mnist.arguments(__doc__, "fashion-mnist/*.gz")
    for runs in (RUNS, FURTHER_RUNS):
        jobs = [(args.data, run, method, s) for run in runs.values() for method in METHODS for s in range(args.seeds)]
        found = np.array(list(mnist.in_parallel(measure, jobs, args.workers)))
        report(runs, found.reshape(len(runs), len(METHODS), args.seeds, 2))
