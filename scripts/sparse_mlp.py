"""An MLP on digits that ends with 90% of its weights at exactly zero."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchprior

torch.manual_seed(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
x, (train, test) = x.float() / 16, torch.randperm(len(y)).split(1280)

model = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
priors = torchprior.attach(model, torchprior.LaplacePrior(strength=1e-4), on=torchprior.WEIGHTS)
priors.bind(optimizer)
tuner = torchprior.SparsityTuner(priors, 0.9, steps=60 * 20)
for _ in range(60):
    for rows in train[torch.randperm(len(train))].split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        tuner.step()

accuracy = (model(x[test]).argmax(1) == y[test]).float().mean().item()
print(priors)
print(f"Held-out accuracy {accuracy:.1%} with {priors.sparsity():.1%} zeros")
