"""What we know about optimizers and the wrappers around them."""

import inspect
from typing import Any

from torch import optim
from torch.optim import Optimizer

COUPLED = (
    *(optim.SGD, optim.ASGD, optim.Adadelta, optim.Adagrad, optim.RMSprop),
    *(optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),  # unless decoupled_weight_decay is set
)
DECOUPLED = (optim.AdamW, optim.Adafactor, optim.Muon)
WITHOUT_DECAY = (optim.LBFGS, optim.Rprop, optim.SparseAdam)


def unwrap(optimizer: Any) -> Optimizer:
    """Return the optimizer inside the wrappers of Lightning, accelerate and Opacus."""
    for name in ("optimizer", "original_optimizer"):
        inner = getattr(optimizer, name, None)
        if isinstance(inner, Optimizer) and inner is not optimizer:
            return unwrap(inner)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"Expected a torch.optim.Optimizer, got {type(optimizer).__name__}. Pass several as separate arguments."
        )
    return optimizer


def algorithm(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer whose class says how steps are taken: ``ZeroRedundancyOptimizer`` holds it inside.

    Hooks stay on the outer one, which sees every parameter. So each rank keeps the whole state of the priors.
    """
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else optimizer


def reads_the_loss(optimizer: Optimizer) -> bool:
    """Say whether steps may depend on the closure's value. Those that do cannot work without a closure."""
    closure = inspect.signature(type(algorithm(optimizer)).step).parameters.get("closure")
    return isinstance(algorithm(optimizer), optim.LBFGS) or bool(closure and closure.default is closure.empty)


def refuse_unsupported(optimizer: Optimizer, sparse: bool) -> None:
    kind = type(algorithm(optimizer))
    if not getattr(type(optimizer).step, "hooked", False) or getattr(optimizer, "_overlap_with_ddp", False):
        cause = "does not run step hooks around its updates. Bind the optimizer that it wraps, or"
    elif optimizer.defaults.get("differentiable"):
        cause = "is differentiable, and a bound prior is not. Instead"
    elif issubclass(kind, optim.SparseAdam):
        raise ValueError("SparseAdam takes only sparse gradients, and a prior's is dense. Use Adam.")
    elif sparse and issubclass(kind, optim.LBFGS | optim.Rprop):
        cause = "does not reach the zeros of a sparse prior. Use SGD or Adam for exact zeros, or without them"
    else:
        return
    raise ValueError(f"{kind.__name__} {cause} add priors.penalty() to the loss.")
