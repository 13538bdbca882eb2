"""Which measurements predict the course of diabetes? Ten real ones are hidden among 90 columns of noise."""

import torch
from sklearn.datasets import load_diabetes
from torch.nn.functional import mse_loss

import torchprior

torch.manual_seed(0)
data = load_diabetes()
names = data.feature_names + [f"noise {number}" for number in range(90)]
x = torch.cat([torch.tensor(data.data).float(), torch.randn(len(data.data), 90)], 1)
y = torch.tensor(data.target).float()[:, None]
x, y = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()

model = torch.nn.Linear(100, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
loader = torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 50, shuffle=True)
priors = torchprior.attach(model, torchprior.LaplacePrior(strength=1.0), on=torchprior.WEIGHTS)
priors.bind(optimizer)
tuner = torchprior.SelectionTuner(priors, mse_loss, loader, epochs=30)
for _ in range(30):
    for inputs, targets in loader:
        optimizer.zero_grad()
        mse_loss(model(inputs), targets).backward()
        optimizer.step()
    schedule.step()
    tuner.step()

kept = {names[row["index"]]: row for row in tuner.history[-1]["kept"]}
for name, row in kept.items():
    weight = model.weight[0, row["index"]]
    print(f"{name:10} weight {weight:5.2f}, score {row['score']:.1f} against a threshold of {row['threshold']:.1f}")
