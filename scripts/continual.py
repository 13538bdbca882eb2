"""Learns five shufflings of scikit-learn's digits in turn, with and without the posterior of the earlier ones."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchprior

x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x).float() / 16, torch.tensor(y)
loss_fn = nn.CrossEntropyLoss()


def learn(remember):
    """Return the mean accuracy on held-out digits of all the tasks, once the last has been learned."""
    torch.manual_seed(0)
    orders = [torch.randperm(64) for _ in range(5)]
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    prior = torchprior.GaussianPrior(scale=0.3)
    for order in orders:
        loader = list(zip(x[:1400, order].split(100), y[:1400].split(100), strict=True))
        priors, optimizer = (
            torchprior.attach(model, prior, dataset_size=1400),
            torch.optim.Adam(model.parameters(), 0.01),
        )
        with priors.bind(optimizer):
            for inputs, labels in 20 * loader:
                optimizer.zero_grad()
                loss_fn(model(inputs), labels).backward()
                optimizer.step()
        if remember:
            prior = torchprior.posterior(priors, loss_fn, loader)
    return torch.stack([model(x[1400:, order]).argmax(1) == y[1400:] for order in orders]).float().mean().item()


forgetful, remembering = learn(False), learn(True)
print(f"accuracy over all five tasks: {forgetful:.0%} under the first prior, {remembering:.0%} under the posterior")
