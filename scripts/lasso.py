"""The lasso with Adam and minibatches: a bound Laplace prior finds the 3 inputs of 50 that matter."""

import torch
from torch.nn.functional import mse_loss

import torchprior

torch.manual_seed(0)
x = torch.randn(1000, 50)
y = 2 * x[:, [4]] - x[:, [17]] + 0.5 * x[:, [30]] + 0.5 * torch.randn(1000, 1)

model = torch.nn.Linear(50, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
priors = torchprior.attach(model, torchprior.LaplacePrior(strength=0.15), on=torchprior.WEIGHTS)
priors.bind(optimizer)
for _ in range(30):
    for rows in torch.randperm(len(y)).split(32):
        optimizer.zero_grad()
        mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    schedule.step()

kept = priors.masks()["weight"][0].nonzero().flatten().tolist()
print(f"Inputs kept: {kept}. The other {priors.sparsity():.0%} of the weights are exactly 0.")
