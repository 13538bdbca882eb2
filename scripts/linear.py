"""Linear regression: a Gaussian prior in an ordinary loop lands on the ridge solution."""

import torch
from torch.nn.functional import mse_loss

import torchprior

torch.manual_seed(0)
noise, scale = 0.5, 0.3
x = torch.randn(30, 10)
y = x @ (scale * torch.randn(10, 1)) + noise * torch.randn(30, 1)

model = torch.nn.Linear(10, 1, bias=False)
priors = torchprior.attach(model, torchprior.GaussianPrior(scale), dataset_size=len(y), mse_noise=noise)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(500):
    optimizer.zero_grad()
    loss = mse_loss(model(x), y) + priors.penalty()
    loss.backward()
    optimizer.step()

ridge = torch.linalg.solve(x.T @ x + (noise / scale) ** 2 * torch.eye(10), x.T @ y)
difference = (model.weight.T - ridge).abs().max().item()
print(priors)
print(f"Largest difference from the closed form: {difference:.0e}")
