"""SelectionTuner against LassoCV, skglm's MCP with cross-validation, abess and LassoNet.

To time the tuner alone, pass --methods plain tuner --runs 3 --workers 1.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import mnist
import numpy as np
import torch
from selection_tasks import LINEAR, NETWORKS, NOISE, REAL, TASKS, cox
from tasks import ADAM, binary, mlp, poisson

import torchprior

FIRST_SEED = 1000  # The tuner's constants were chosen on lower ones.
FEW_RUNS = {"plain": 10, "mcp": 10, "lassonet": 10}
TITLES = {"tuner": "SelectionTuner", "lasso": "LassoCV", "mcp": "MCP, CV", "abess": "abess", "lassonet": "LassoNet"}


# Each method returns a function that predicts, and which weights of the first layer it has kept.
def plain(task, x, y, seed, prepare=lambda *_: None):
    model = mlp(x.shape[1], *task.hidden, 1 if task.loss is cox else y.shape[1])()
    optimizer = ADAM(model.parameters(), task.rate)
    options = {"epochs": task.epochs, "batch": task.batch, "seed": seed, "loss_fn": task.loss}
    mnist.fit(model, optimizer, x, y, after_epoch=prepare(model, optimizer), **options)
    return model, (model[0].weight != 0).any(0, keepdim=True) if task.hidden else model[0].weight != 0


def tuner(task, x, y, seed):
    def prepare(model, optimizer):
        prior = torchprior.LaplacePrior(strength=1.0)
        if task.hidden or task.groups is not None:
            prior = torchprior.GroupLaplacePrior(strength=1.0, dim=1 if task.hidden else 0, groups=task.groups)
        priors = torchprior.attach(model, prior, on=model[0].weight)
        priors.bind(optimizer)
        loader = list(zip(x.split(task.batch), y.split(task.batch), strict=True))
        return torchprior.SelectionTuner(priors, task.loss, loader, epochs=task.epochs).step

    return plain(task, x, y, seed, prepare)


def linear_rival(estimator, task, x, y):
    """Fit one estimator for each output, on the inputs that vary, standardised."""
    varies = x.std(0) > 0
    mean, spread = x[:, varies].double().mean(0), x[:, varies].double().std(0)
    columns = [y] if task.loss is cox else y.T
    fits = [estimator().fit(((x[:, varies] - mean) / spread).numpy(), column.double().numpy()) for column in columns]
    weights = torch.tensor(np.stack([np.ravel(fit.coef_) for fit in fits]))
    biases = torch.tensor([np.ravel(getattr(fit, "intercept_", 0.0))[0] for fit in fits])
    kept = varies.repeat(len(fits), 1)
    kept[:, varies] = weights != 0
    return lambda test: (((test[:, varies] - mean) / spread) @ weights.T + biases).float(), kept


def lasso(task, x, y, seed):
    from sklearn.linear_model import LassoCV, LogisticRegressionCV

    def logistic():
        return LogisticRegressionCV(l1_ratios=[1], solver="liblinear", scoring="neg_log_loss", random_state=seed)

    return linear_rival(logistic if task.loss is binary else LassoCV, task, x, y)


def mcp(task, x, y, seed):
    from skglm import GeneralizedLinearEstimatorCV, datafits, penalties, solvers

    def estimator():
        options = {"cv": 5, "n_alphas": 30, "eps": 1e-3 if y.shape[1] > 1 else 1e-2, "random_state": seed}
        penalty = penalties.MCPenalty(1.0, gamma=3.0)
        return GeneralizedLinearEstimatorCV(datafits.Quadratic(), penalty, solvers.AndersonCD(), **options)

    return linear_rival(estimator, task, x, y)


def abess(task, x, y, seed):
    import abess

    kinds = {binary: abess.LogisticRegression, poisson: abess.PoissonRegression, cox: abess.CoxPHSurvivalAnalysis}
    options = {"support_size": range(min(x.shape[1], len(x) // 2, 40) + 1)}
    return linear_rival(lambda: kinds.get(task.loss, abess.LinearRegression)(**options), task, x, y)


def lassonet(task, x, y, seed):
    """The same hidden layers, at the point of its path with the lowest loss on a fifth of the rows."""
    from lassonet import LassoNetClassifier, LassoNetRegressor

    kind = LassoNetClassifier if task.loss is binary else LassoNetRegressor
    net = kind(hidden_dims=task.hidden, path_multiplier=1.05, val_size=0.2, verbose=0, random_state=seed)
    path = net.path(x.numpy(), (y[:, 0].long() if task.loss is binary else y).numpy(), return_state_dicts=True)
    best = min(path, key=lambda point: point.val_loss)
    model = net.load(best.state_dict).model
    return (lambda test: model(test).diff(dim=1)) if task.loss is binary else model, best.selected[None]


METHODS = {method.__name__: method for method in (plain, tuner, lasso, mcp, abess, lassonet)}


def runs_of(name, method, runs):
    task = TASKS[name]
    suits = {
        "lasso": not task.hidden and task.loss not in (poisson, cox),
        "mcp": not task.hidden and task.loss not in (poisson, cox, binary),  # It validates a classifier by accuracy.
        "abess": not task.hidden,
        "lassonet": task.hidden and name not in NOISE,
    }
    if not suits.get(method, True):
        return 0
    return min(runs, FEW_RUNS.get(method, runs)) * (2 if name in NOISE and method == "tuner" else 1)


WARMED = set()


def run(job):
    folder, name, method, seed = job
    task = TASKS[name]
    torch.manual_seed(FIRST_SEED + seed)
    x, y, test_x, test_y, useful = task.draw(folder, seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if (method, name) not in WARMED and method in ("plain", "tuner"):  # Imports and compilation are not timed.
            WARMED.add((method, name))
            METHODS[method](task._replace(epochs=2), x, y, seed)
        caught.clear()
        torch.manual_seed(seed)
        start = time.process_time()
        predict, kept = METHODS[method](task, x, y, seed)
        seconds = time.process_time() - start
    if task.groups is not None:  # A category counts as kept if any of its columns is.
        kept, useful = (torch.bincount(task.groups, each[0].float()) > 0 for each in (kept, useful))
    with torch.no_grad():
        loss = task.loss(predict(test_x), test_y).item()
    found = {"false": int((kept & ~useful).sum()), "missed": int((~kept & useful).sum()), "loss": loss, "s": seconds}
    warned = any("SelectionTuner" in str(each.message) for each in caught)
    return {"task": name, "method": method, "seed": seed, "warned": warned, **found}


def print_table(results, names):
    """Real tables have no known support, so there a run counts as exact if it keeps no noise column."""
    print("\n| Problem | Method | Runs | Exact, % | False | Missed | Held-out loss | Seconds |\n" + "|---" * 8 + "|")
    for name in names:
        title, of_plain = name, {r["seed"]: r["s"] for r in results if (r["task"], r["method"]) == (name, "plain")}
        for method in TITLES:
            if not (rows := [r for r in results if (r["task"], r["method"]) == (name, method)]):
                continue
            false, missed, loss, seconds = (
                np.array([r[key] for r in rows]) for key in ("false", "missed", "loss", "s")
            )
            exact = np.mean(false + missed * (name not in REAL) == 0)
            cells = [f"{100 * exact:.0f} ± {100 * np.sqrt(exact * (1 - exact) / len(rows)):.0f}"]
            cells += [
                f"{false.mean():.2f}",
                f"{missed.mean():.2f}",
                "{:.3g} ({:.3g} to {:.3g})".format(*quartiles(loss)),
            ]
            cells += [f"{np.median(seconds):.2f}"]
            if method == "tuner" and of_plain:
                ratios = [r["s"] / of_plain[r["seed"]] for r in rows if r["seed"] in of_plain]
                cells[-1] += f" ({np.median(ratios):.1f} runs)"
            if warned := sum(r["warned"] for r in rows):
                cells[0] += f", {warned} warned"
            print(f"| {title} | {TITLES[method]} | {len(rows)} | {' | '.join(cells)} |")
            title = ""


def quartiles(values):
    return np.quantile(values, [0.5, 0.25, 0.75])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with uci/")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--runs", type=int, default=50, help="slow rivals get at most 10, and pure noise twice as many")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--log", type=Path, help="a file to add each result to; those already in it are not run again")
    args = parser.parse_args()
    results = [json.loads(line) for line in args.log.read_text().splitlines()] if args.log and args.log.exists() else []
    done = {(result["task"], result["method"], result["seed"]) for result in results}
    jobs = [
        (args.data, name, method, seed)
        for name in args.tasks
        for seed in range(runs_of(name, "tuner", args.runs))
        for method in args.methods  # They take turns, so that drift in the machine hits all alike.
        if seed < runs_of(name, method, args.runs) and (name, method, seed) not in done
    ]
    for result in mnist.in_parallel(run, jobs, args.workers):
        results.append(result)
        if args.log:
            with args.log.open("a") as log:
                print(json.dumps(result), file=log)
    for group in (NOISE, LINEAR, NETWORKS, REAL):
        if names := [name for name in args.tasks if name in group]:
            print_table(results, names)
