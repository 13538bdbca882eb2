"""``posterior``: the priors on a model and the curvature of its loss, joined into the prior for what comes next."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree

from torchprior.attachment import Priors, terms_of
from torchprior.core import ridges
from torchprior.core.state import check_format
from torchprior.core.terms import Terms
from torchprior.curvature import factors
from torchprior.curvature.objective import Objective
from torchprior.kernels import blocks
from torchprior.model import checks, sharding
from torchprior.priors.posterior import FORMAT, Posterior, Share, positions
from torchprior.priors.precision import matrix_shape
from torchprior.priors.values import broadcasts, copied, outlasting

MOST_DENSE = 1024  # weights. With more, the product with a dense matrix would outweigh the rest of a step.
MOST_DENSE_IN_ONE_LAYER = 2048  # There the matrix is the whole truth, so it may take 48 MB with its float32 copy.
SCARCITY = 0.25  # the power of weights per example that best fitted ten sequences of tasks, from 0.2 to 550 of those


@outlasting()
def posterior(
    priors: Priors,
    loss_fn: Callable[..., Tensor],
    loader: Iterable,
    *,
    forward: Callable[[nn.Module, Any], tuple[Tensor, Tensor]] | None = None,
) -> Posterior:
    """Return what the priors and the data together say about the weights, as the prior for the next task.

    It is a Gaussian, centred on the present weights. Its precision is that of the priors, without ``multiplier``,
    plus the Gauss-Newton matrix of the summed loss: exact for a small model, and in Kronecker factors for a large
    one. It covers every trainable parameter. The model is left as it was found.

    Args:
        priors: From :func:`attach`, with a ``dataset_size``, and under a squared error with ``mse_noise``.
        loss_fn: The training loss, as for :class:`EvidenceTuner`.
        loader: The batches of the task that has just been learned. Call this on every rank.
        forward: ``forward(model, batch) -> (output, target)``, for batches other than ``(input, target)``.

    Example:
        >>> import torch
        >>> from torchprior import GaussianPrior, attach
        >>> model = nn.Linear(1, 1, bias=False)
        >>> priors = attach(model, GaussianPrior(scale=1.0), dataset_size=99, mse_noise=1.0)
        >>> posterior(priors, nn.MSELoss(), [(torch.ones(99, 1), torch.randn(99, 1))]).stddev()
        {'weight': tensor([[0.1000]])}
    """
    terms = terms_of(priors)
    if terms.dataset_size is None or terms.unit is None:
        raise ValueError("posterior weighs the data against the priors by its size. Pass dataset_size= to attach.")
    params, shares = _covered(terms)
    with _trainable(params.values()):
        is_dense = _stays_dense(params, shares)
        objective = Objective(terms.model, loss_fn, loader, forward, terms.dataset_size, is_for_one_pass=not is_dense)
        _refuse_wrong_noise(terms, objective)
        objective.refuse_unlike_ranks(params.values(), "posterior")
        of_priors = ridges.precisions(terms, params.values())
        found = {name: {"loc": param.detach().clone(), "ridge": of_priors[param]} for name, param in params.items()}
        matrix, tempering = None, 0.0
        with objective.inspecting(0):
            if is_dense:
                matrix = _dense(objective, loader, params, shares, terms.unit)
            else:
                sides, tempering = _kronecker(objective, loader, params, shares, terms.unit)
                found = {name: own | sides[name] for name, own in found.items()}
    if not _is_finite([found, matrix]):
        raise ValueError("The weights or the loss's curvature are not finite. Look for NaN in them and in the data.")
    return Posterior(found, matrix, tempering)


def _covered(terms: Terms) -> tuple[dict[str, Tensor], dict[str, Share]]:
    """Return by name the parameters that are trainable or under an earlier posterior, and their shares in that."""
    params: dict[str, Tensor] = {}
    shares: dict[str, Share] = {}
    for param, entry in terms.catalogue().entries.items():
        name, parts = entry.names[0], terms.of[param].parts if param in terms.of else ()
        if sharding.is_sharded(param):
            raise ValueError("posterior needs the whole model on each rank, and this one is sharded. Use DDP.")
        if is_lazy(param):
            raise RuntimeError(f"{name!r} is lazy and has no values yet. Run one forward pass first.")
        if share := next((part for part in parts if isinstance(part, Share) and part.knows(param)), None):
            shares[name] = share
        if param.requires_grad or name in shares:
            checks.refuse_unsupported(name, param)
            params[name] = param
    if not params:
        raise ValueError("posterior covers the trainable parameters, and all are frozen. Call requires_grad_().")
    return params, shares


@contextmanager
def _trainable(params: Iterable[Tensor]) -> Iterator[None]:
    """Thaw for a while what is frozen in this task. The task relies on it, and a later one may train it again."""
    with ExitStack() as undo:
        for param in params:
            undo.callback(param.requires_grad_, param.requires_grad)
            param.requires_grad_()
        yield


def _refuse_wrong_noise(terms: Terms, objective: Objective) -> None:
    if objective.likelihood.has_noise and terms.mse_noise is None:
        raise ValueError(
            "loss_fn measures an error, and how well that fixes a weight depends on the noise in the targets. Pass "
            "its standard deviation to attach as mse_noise=, or let EvidenceTuner learn it."
        )
    if terms.mse_noise is not None and not objective.likelihood.has_noise:
        raise ValueError("mse_noise declares that the loss is a squared error, and it is not. Leave mse_noise out.")


def _stays_dense(params: Mapping[str, Tensor], shares: Mapping[str, Share]) -> bool:
    most = MOST_DENSE_IN_ONE_LAYER if len(params) <= 2 else MOST_DENSE
    were_dense = all(share.prior._matrix is not None for share in shares.values())
    return were_dense and sum(param.numel() for param in params.values()) <= most


def _dense(
    objective: Objective, loader: Iterable, params: Mapping[str, Tensor], shares: Mapping[str, Share], unit: float
) -> Tensor:
    matrix = factors.dense(objective, loader, list(params.values())) / unit
    for earlier in {id(share.prior): share.prior for share in shares.values()}.values():
        names = [name for name, share in shares.items() if share.prior is earlier]
        index = positions(params, names)
        matrix[index[:, None], index] += earlier._submatrix([shares[name].name for name in names]).cpu()
    return matrix


def _kronecker(
    objective: Objective, loader: Iterable, params: Mapping[str, Tensor], shares: Mapping[str, Share], unit: float
) -> tuple[dict[str, dict[str, Tensor]], float]:
    """Return factors that are summed over the tasks, each left one with a trace of 1, and their tempering."""
    earlier = {name: share.prior._parameters[share.name] for name, share in shares.items()}
    sums = {}
    for (name, param), widths in zip(params.items(), factors.affordable_widths(list(params.values())), strict=True):
        if "left" in earlier.get(name, ()):
            widths = earlier[name]["left"].shape[1], earlier[name]["right"].shape[1]
        sums[param] = factors.Factors(param, widths)
    factors.kronecker(objective, loader, sums)
    tempering = _tempering(objective, sums, shares.values(), unit) if objective.likelihood.is_classifier else 0.0
    found = {}
    for name, own in zip(params, sums.values(), strict=True):
        own.left /= unit
        own.right /= unit
        if "left" in earlier.get(name, ()):
            own.left += (earlier[name]["left"] * _trace(earlier[name]["right"])).to(own.left)
            own.right += earlier[name]["right"].to(own.right)
        elif name in earlier:  # The model has outgrown a dense matrix, the columns of whose root are exact probes.
            values, vectors = blocks.eigen(shares[name].prior._submatrix([shares[name].name]))
            for probe in (vectors * values.sqrt()).T:
                own.add(probe)
        found[name] = {"left": (own.left / _trace(own.left)).nan_to_num(0), "right": own.right}
    return found, tempering


def _tempering(
    objective: Objective, sums: Mapping[Tensor, factors.Factors], shares: Iterable[Share], unit: float
) -> float:
    """Return how many times a classifier's factors count: the mean over the tasks, by the curvature that each adds.

    Factors see each layer alone. Where ``n`` layers share a change in the outputs evenly, each is charged ``1 / n**2``
    of its cost, and all together ``1 / n``. So they count once for each matrix that the task uses. And the fewer the
    examples for each weight, the more of the directions that matter to other examples they miss.
    """
    used = {param: trace for param, own in sums.items() if (trace := _trace(own.right) / unit)}
    scarcity = sum(param.numel() for param in used) / objective.observations
    tasks = [(max(sum(param.ndim > 1 for param in used) * scarcity**SCARCITY, 1), sum(used.values()))]
    for share in shares:
        if share.prior._matrix is None:
            tasks.append((share.prior._tempering or 1, _trace(share.prior._parameters[share.name]["right"])))
    total = sum(trace for _, trace in tasks)
    return sum(tempering * trace for tempering, trace in tasks) / total if total else 1.0


def _trace(factor: Tensor) -> float:
    return float(blocks.diagonal(factor).sum())


@outlasting()
def load_posterior(state: Mapping[str, Any]) -> Posterior:
    """Return the posterior whose ``state_dict()`` this is. It may attach to a model on any device, in any dtype."""
    check_format(state, "Posterior", FORMAT, ("parameters", "matrix", "tempering"))
    matrix, keys = state["matrix"], ("loc", "ridge") + ("left", "right") * (state["matrix"] is None)
    for name, own in state["parameters"].items():
        if not (all(isinstance(own.get(key), Tensor) for key in keys) and _fits(own)):
            raise ValueError(f"This state is damaged: {name!r} needs the tensors {keys}, in shapes that fit.")
    parameters = {name: {key: copied(own[key]) for key in keys} for name, own in state["parameters"].items()}
    weights = sum(own["loc"].numel() for own in parameters.values())
    if matrix is not None and matrix.shape != (weights, weights):
        raise ValueError(
            f"This state has {weights} weights, and a matrix of shape {tuple(matrix.shape)}. Keep all its parameters, "
            "and choose among them with on=."
        )
    if not _is_finite([parameters, matrix]):
        raise ValueError("This state is damaged: it holds values that are not finite.")
    return Posterior(parameters, None if matrix is None else copied(matrix).cpu(), float(state["tempering"]))


def _fits(own: Mapping[str, Tensor]) -> bool:
    sides = [own[key] for key in ("left", "right") if key in own]
    return broadcasts(own["ridge"].shape, own["loc"].shape) and all(
        side.ndim == 3 and side.shape == (blocks.count(size, side.shape[2]), side.shape[2], side.shape[2])
        for side, size in zip(sides, matrix_shape(own["loc"].shape), strict=False)
    )


def _is_finite(nest: Sequence) -> bool:
    return all(leaf.isfinite().all() for leaf in pytree.tree_leaves(nest) if leaf is not None)
