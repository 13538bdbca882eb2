"""An MLP on digits: a bound Gaussian prior gives the weights that weight_decay gives."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchprior

x, y = map(torch.tensor, load_digits(return_X_y=True))
x, scale = x / 16, 1.0


def train(with_prior):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).double()
    if with_prior:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        torchprior.attach(model, torchprior.GaussianPrior(scale), dataset_size=len(y)).bind(optimizer)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1 / (len(y) * scale**2))
    for _ in range(10):
        for rows in torch.randperm(len(y)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters())


difference = (train(with_prior=True) - train(with_prior=False)).abs().max().item()
print(f"Largest difference between the prior and weight_decay: {difference:.0e}")
