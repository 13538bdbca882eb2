"""Small models of several kinds, and their curvature by autograd's own Jacobian and Hessian."""

import copy

import torch
from torch import nn
from torch.nn import functional as F


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(7, 4), nn.LSTM(4, 5, batch_first=True)
        self.head = nn.Linear(5, 3)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0]).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(7, 4), nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
        self.head, self.unused = nn.Linear(4, 1), nn.Parameter(torch.ones(2))

    def forward(self, tokens):
        return self.head(self.layer(self.embed(tokens)).mean(1))


def convolutional():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.LayerNorm(12)
    x = torch.randn(64, 1, 6, 6)
    return nn.Sequential(*layers, nn.Linear(12, 3)), x, x.flatten(1)[:, 14:17].argmax(1), F.cross_entropy


def recurrent():
    x = torch.randint(7, (64, 4))
    return Recurrent(), x, torch.where(x == 0, -100, x % 3), nn.CrossEntropyLoss()


def attention():
    x = torch.randint(7, (64, 4))
    return Attention(), x, (x == 0).any(1, keepdim=True).float(), nn.BCEWithLogitsLoss()


def _two_layers(outputs):
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, outputs))


def several_outputs():
    x = torch.randn(64, 6)
    return _two_layers(3), x, x[:, :3] + torch.randn(64, 3) / 2, F.mse_loss


def counts():
    x = torch.randn(64, 6)
    return _two_layers(1), x, torch.poisson(x[:, :1].exp()), nn.PoissonNLLLoss()


def weighted_classes():
    def loss(output, target):
        return F.cross_entropy(output, target, weight=output.new_tensor([1.0, 5.0, 0.2]))

    x = torch.randn(64, 6)
    return _two_layers(3), x, x[:, :3].argmax(1), loss


MODELS = [convolutional, recurrent, attention, several_outputs, counts, weighted_classes]


def in_batches(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


def size_of(y):
    return int((y != -100).sum())


def gauss_newton(model, x, y, loss_fn):
    """Return the Gauss-Newton matrix of the mean loss, in float64."""
    model, x = copy.deepcopy(model).double().eval(), x.double() if x.is_floating_point() else x
    output, params = model(x), list(model.parameters())
    rows = [torch.autograd.grad(f, params, retain_graph=True, materialize_grads=True) for f in output.flatten()]
    jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    y = y.double() if y.is_floating_point() else y
    hessian = torch.autograd.functional.hessian(lambda f: loss_fn(f.view(output.shape), y), output.flatten().detach())
    return jacobian.T @ hessian @ jacobian
