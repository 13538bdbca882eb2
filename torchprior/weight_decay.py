"""Reads an optimizer's ``weight_decay`` as the Gaussian priors that it amounts to."""

from torch import nn
from torch.optim import Optimizer

from torchprior.attachment import Priors
from torchprior.core.terms import Terms
from torchprior.optim import optimizers
from torchprior.priors.gaussian import GaussianPrior


def from_optimizer(
    model: nn.Module, optimizer: Optimizer, *, dataset_size: int | None = None, mse_noise: float | None = None
) -> Priors:
    """Return the Gaussian priors that the optimizer's ``weight_decay`` amounts to. Print them to see their scales.

    Args:
        model: The module that holds the optimizer's parameters.
        optimizer: One from ``torch.optim`` whose decay is coupled: not AdamW, Adafactor or Muon.
        dataset_size: As for :func:`attach`.
        mse_noise: As for :func:`attach`.

    Example:
        >>> import torch
        >>> model = nn.Linear(2, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), weight_decay=0.01)
        >>> from_optimizer(model, optimizer, dataset_size=400).summary().splitlines()[1].split()[:5]
        ['weight', '1x2', 'Gaussian', '0.5', '0.01']
    """
    terms = Terms(model, dataset_size, mse_noise)
    optimizer = optimizers.layers(optimizer)[-1]
    kind = type(optimizers.algorithm(optimizer))
    if kind not in optimizers.COUPLED + optimizers.DECOUPLED + optimizers.WITHOUT_DECAY:
        raise ValueError(
            f"It is not known how {kind.__name__} applies weight_decay. If it adds weight_decay * w to the "
            "gradient, the prior is attach(model, GaussianPrior(strength=weight_decay))."
        )
    entries = terms.catalogue().entries
    for group in optimizer.param_groups:
        decay = float(group.get("weight_decay", 0))
        if not (decay and group["params"]) or kind in optimizers.WITHOUT_DECAY:
            continue
        if kind in optimizers.DECOUPLED or group.get("decoupled_weight_decay"):
            raise ValueError(
                f"This {kind.__name__} uses decoupled weight decay, which no fixed prior equals: the update scales "
                "the data's gradient but not the decay, so the pull on each weight depends on its gradient "
                "history. For a Gaussian prior, set weight_decay=0 and bind a GaussianPrior."
            )
        if any(param not in entries for param in group["params"]):
            raise ValueError(
                f"The optimizer decays a parameter that is not in this {type(model).__name__}. "
                "Pass a module that holds them all, such as an nn.ModuleList."
            )
        terms.add(GaussianPrior(strength=decay), group["params"])
    return Priors(terms)
