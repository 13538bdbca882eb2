"""What we know about optimizers and the wrappers around them."""

import inspect
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, optim
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

COUPLED = (
    *(optim.SGD, optim.ASGD, optim.Adadelta, optim.Adagrad, optim.RMSprop),
    *(optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),  # unless decoupled_weight_decay is set
)
DECOUPLED = (optim.AdamW, optim.Adafactor, optim.Muon)
WITHOUT_DECAY = (optim.LBFGS, optim.Rprop, optim.SparseAdam)


def layers(optimizer: Any, outer: Sequence[Any] = ()) -> list[Any]:
    """Return ``optimizer`` and what it wraps, from the outside in. The last is the one that takes the steps.

    Lightning, accelerate, DeepSpeed, Opacus, SAM and Lookahead all wrap one. Each keeps it under its own name.
    """
    for name, inner in getattr(optimizer, "__dict__", {}).items():
        # ZeroRedundancyOptimizer's "optim" holds only this rank's parameters: see algorithm().
        if name != "optim" and _wraps(optimizer, inner) and inner not in (*outer, optimizer):
            return layers(inner, (*outer, optimizer))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"Expected a torch.optim.Optimizer, got {type(optimizer).__name__}. Pass several as separate arguments."
        )
    return [*outer, optimizer]


def _wraps(outer: Any, inner: Any) -> bool:
    if not hasattr(inner, "param_groups"):
        return False
    return not hasattr(outer, "param_groups") or [*map(id, parameters(outer))] == [*map(id, parameters(inner))]


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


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


def normalises_steps(optimizer: Optimizer) -> bool:
    """Say whether it divides gradients by their size, as Adam does, so that no strength can make it diverge."""
    return "eps" in algorithm(optimizer).defaults


def loss_scaling(optimizer: Optimizer, scaler: Any) -> tuple[Tensor | None, Tensor | None]:
    """Return the loss scale that is still in the gradients, and a number that is not 0 if the step will be skipped.

    Some optimizers unscale and skip by themselves. GradScaler sets two attributes for them, or passes itself to
    ``step``. With all others it has done both before the step, and there is nothing to return.
    """
    if scaler is None or not scaler.is_enabled():
        scale, skip = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    else:
        state = scaler._per_optimizer_states[id(optimizer)]
        factor = scaler._get_scale_async()
        scaled = state["stage"] is OptState.READY
        overflows = scaler._check_inf_per_device(optimizer) if scaled else state["found_inf_per_device"]
        scale, skip = factor if scaled else None, sum(found.to(factor.device) for found in overflows.values())
    return scale, None if skip is None else torch.as_tensor(skip).reshape(())


def copies_of(param: Tensor, optimizer: Any) -> list[Tensor]:
    """Return the other weights that ``optimizer`` keeps for ``param``, and will mix into it outside its step.

    They are Lookahead's slow weights, and the sequences x, y and z of a schedule-free optimizer.
    """
    state = getattr(optimizer, "state", {}).get(param)
    if not state:
        return []
    keys = _names_of_copies(tuple(state), "weight_sum" in optimizer.param_groups[0])
    return keys and [state[key] for key in keys if isinstance(state[key], Tensor) and state[key].shape == param.shape]


@cache
def _names_of_copies(keys: tuple, schedule_free: bool) -> list:
    names = r"(lookahead_)?(slow|cached)(_?(buff|param|weight|p$).*)?" + "|x|y|z" * schedule_free
    return [key for key in keys if re.fullmatch(names, str(key))]


def refuse_unsupported(optimizer: Optimizer, sparse: bool) -> None:
    kind = type(algorithm(optimizer))
    if not getattr(type(optimizer).step, "hooked", False) or getattr(optimizer, "_overlap_with_ddp", False):
        cause = "does not run step hooks around its updates. Instead"
    elif optimizer.defaults.get("differentiable"):
        cause = "is differentiable, and a bound prior is not. Instead"
    elif issubclass(kind, optim.SparseAdam):
        raise ValueError("SparseAdam takes only sparse gradients, and a prior's is dense. Use Adam.")
    elif sparse and issubclass(kind, optim.LBFGS | optim.Rprop):
        cause = "does not reach the zeros of a sparse prior. Use SGD or Adam for exact zeros, or without them"
    else:
        return
    raise ValueError(f"{kind.__name__} {cause} add priors.penalty() to the loss.")
