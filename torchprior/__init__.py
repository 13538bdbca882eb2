"""Regularisation as priors for PyTorch."""

from torchprior.attachment import Priors, attach
from torchprior.priors.base import Prior
from torchprior.priors.elastic_net import ElasticNetPrior
from torchprior.priors.gaussian import GaussianPrior
from torchprior.priors.group_laplace import GroupLaplacePrior
from torchprior.priors.laplace import LaplacePrior
from torchprior.selection import WEIGHTS
from torchprior.weight_decay import from_optimizer

__version__ = "0.1.0"

__all__ = [
    "WEIGHTS",
    "ElasticNetPrior",
    "GaussianPrior",
    "GroupLaplacePrior",
    "LaplacePrior",
    "Prior",
    "Priors",
    "attach",
    "from_optimizer",
]
