"""A linear model that is held as its Jacobian, against its own arithmetic."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from torchprior.curvature.linear import Expansion, LinearModel
from torchprior.curvature.objective import Objective


@pytest.mark.parametrize("noise", [1.0, 1e-4])
def test_the_losses_after_some_moves_are_right_also_near_an_exact_fit(noise):
    torch.manual_seed(0)
    model, x, true = nn.Linear(6, 1, bias=False), torch.randn(80, 6), torch.randn(6)
    nn.init.zeros_(model.weight)
    y = x @ true[:, None] + noise * torch.randn(80, 1)
    held = LinearModel(Objective(model, mse_loss, [(x, y)], None, 80), [model.weight])
    moves = torch.stack([true, true / 2, -true]).double()
    found = Expansion(held, torch.zeros(6, dtype=torch.float64)).losses(torch.arange(6), moves)
    torch.testing.assert_close(found, (moves @ x.double().T - y.T).square().sum(1), rtol=2e-3, atol=0)
