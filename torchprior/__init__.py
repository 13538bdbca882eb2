"""Regularisation as priors for PyTorch."""

from torchprior.attachment import Priors, attach
from torchprior.continual import load_posterior, posterior
from torchprior.model.selection import WEIGHTS
from torchprior.priors.base import Prior
from torchprior.priors.elastic_net import ElasticNetPrior
from torchprior.priors.gaussian import GaussianPrior
from torchprior.priors.group_laplace import GroupLaplacePrior
from torchprior.priors.laplace import LaplacePrior
from torchprior.structure.channels import Channels
from torchprior.structure.shrinking import load_shrunk, shrink
from torchprior.tuning.evidence import EvidenceTuner
from torchprior.tuning.selection import SelectionTuner
from torchprior.tuning.sparsity import SparsityTuner
from torchprior.weight_decay import from_optimizer

__version__ = "0.2.0"

__all__ = [
    "WEIGHTS",
    "Channels",
    "ElasticNetPrior",
    "EvidenceTuner",
    "GaussianPrior",
    "GroupLaplacePrior",
    "LaplacePrior",
    "Prior",
    "Priors",
    "SelectionTuner",
    "SparsityTuner",
    "attach",
    "from_optimizer",
    "load_posterior",
    "load_shrunk",
    "posterior",
    "shrink",
]
