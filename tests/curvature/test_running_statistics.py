"""Fresh running statistics, against those that batch normalisation takes from all the data at once."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.curvature.models import in_batches
from torchprior.curvature import running_statistics
from torchprior.curvature.objective import Objective


def model_and_inputs():
    layers = nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 5), nn.BatchNorm1d(5)
    return nn.Sequential(*layers), 3 * torch.randn(301, 3, 5) + 2


def inside(model, x, y, batch, chunk=None):
    """Return a copy of the model as a measurement sees it."""
    objective = Objective(model, F.mse_loss, in_batches(x, y, batch), None, y.numel())
    objective.chunk = chunk
    with objective.inspecting(0), running_statistics.refreshed(objective, 1000):
        return copy.deepcopy(model)


@pytest.mark.parametrize(("batch", "chunk"), [(50, 1000), (100, None), (1, None)])
def test_statistics_that_lag_are_replaced_for_the_measurement_only(batch, chunk):
    model, x = model_and_inputs()
    y, before = copy.deepcopy(model).train()(x).detach(), copy.deepcopy(model.state_dict())
    seen = inside(model, x, y, batch, chunk)
    variance, mean = torch.var_mean(model[0](x), (0, 2), correction=0)
    torch.testing.assert_close((seen[1].running_mean, seen[1].running_var), (mean, variance))
    assert F.mse_loss(seen(x), y) < (1e-9 if chunk else 0.01)  # A later layer first reads through rougher statistics.
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not model[1]._forward_pre_hooks


def test_a_model_that_was_fitted_with_frozen_statistics_keeps_them():
    model, x = model_and_inputs()
    y = model.eval()(x).detach() + 0.1 * torch.randn(301, 5)
    torch.testing.assert_close(inside(model, x, y, 50).state_dict(), model.state_dict(), rtol=0, atol=0)
