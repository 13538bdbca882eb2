"""Training runs that the tests of ``SelectionTuner`` share."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from tests.curvature.models import in_batches
from tests.tuning.evidence_runs import network
from torchprior import GroupLaplacePrior, SelectionTuner, attach

ADAM = partial(torch.optim.Adam, lr=0.03, fused=True)
INPUTS = GroupLaplacePrior(strength=0.01, dim=1)


class Run:
    """A model with a sparse prior on its first parameter, and all that trains it on a cosine schedule."""

    def __init__(self, model, x, y, epochs, loss_fn=F.mse_loss, *, prior=INPUTS, batch=None, optimizer=ADAM, **options):
        self.model, self.loss_fn, self.epochs = model, loss_fn, epochs
        self.weight, self.loader = next(model.parameters()), in_batches(x, y, batch or len(y))
        self.priors = options.pop("priors", None) or attach(model, prior, on=self.weight)
        self.optimizer = optimizer(model.parameters())
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, epochs)
        self.priors.bind(self.optimizer)
        self.tuner = SelectionTuner(self.priors, loss_fn, self.loader, epochs=epochs, **options)

    def train(self, epochs=None, after_epoch=None):
        for _ in range(epochs or self.epochs):
            for x, y in self.loader:
                self.optimizer.zero_grad()
                self.loss_fn(self.model(x), y).backward()
                self.optimizer.step()
            self.schedule.step()
            (after_epoch or self.tuner.step)()
        return self

    @property
    def kept(self):
        return self.weight.any(0).nonzero().flatten().tolist()

    def parts(self):
        return {name: getattr(self, name) for name in ("model", "optimizer", "schedule", "priors", "tuner")}


def linear(x, y, loss_fn=F.mse_loss, epochs=2, outputs=1, **options):
    """A small linear model is solved after the first epoch, so by default it is hardly trained."""
    options = {"optimizer": partial(ADAM, lr=1e-9)} | options if epochs == 2 else options
    return Run(nn.Linear(x.shape[1], outputs), x, y, epochs, loss_fn, **options).train()


def sparse_data(rows=80, inputs=120):
    x = torch.randn(rows, inputs)
    return x, x[:, :3] @ torch.tensor([[2.0], [-1.0], [3.0]]) + 5 + 0.5 * torch.randn(rows, 1)


def curved(epochs=200, units=1.0, **options):
    """Return a network's run, not yet trained, in which the first three of 15 inputs matter."""
    torch.manual_seed(0)
    x = torch.randn(300, 15)
    y = (x[:, :1] - x[:, 1:2]).abs() + x[:, 2:3].tanh() - 1 + 0.2 * torch.randn(300, 1)
    return Run(network(15, 12, 1), x * units, y, epochs, **options)
