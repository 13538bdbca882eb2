"""A CNN on digits that loses three quarters of its FLOPs, and ends as a smaller model with the same outputs."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchprior

torch.manual_seed(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
x, (train, test) = x.float().view(-1, 1, 8, 8) / 16, torch.randperm(len(y)).split(1280)

layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
channels = torchprior.Channels(model, x[:1])
priors = torchprior.attach(model, torchprior.GroupLaplacePrior(strength=1e-4, groups=channels), on=channels)
priors.bind(optimizer)
tuner = torchprior.SparsityTuner(priors, 0.75, steps=20 * 20, counting="flops")
for _ in range(20):
    for rows in train[torch.randperm(len(train))].split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        tuner.step()

small = torchprior.shrink(model.eval(), x[:1])
accuracy = (small(x[test]).argmax(1) == y[test]).float().mean().item()
print(channels, small, sep="\n")
print(f"Held-out accuracy {accuracy:.1%} with {tuner.history[-1]['sparsity']:.1%} of the FLOPs removed")
