"""A divergence whose weights are rolled back leaves no trace in the zeros."""

import copy

import pytest
import torch
from sklearn.linear_model import Lasso, LogisticRegression
from torch import nn, optim
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from tests.problems import assert_same_weights, flat, regression
from torchprior import WEIGHTS, GroupLaplacePrior, LaplacePrior, attach


def lasso():
    x, y, _ = regression()
    return torch.tensor(Lasso(0.3 / 2, tol=1e-7).fit(x, y).coef_).float()


def descend(model, optimizer, rates, loss):
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.mark.parametrize("prior", [LaplacePrior(strength=0.3), GroupLaplacePrior(strength=0.3, dim=1)], ids=repr)
@pytest.mark.parametrize(("steps_before", "bad_steps"), [(0, 2), (0, 4), (0, 10), (3500, 4), (3500, 10)])
def test_weights_that_are_copied_back(prior, steps_before, bad_steps):
    (x, y, _), model = regression(), nn.Linear(12, 2)
    y = y.repeat(1, 2)  # With two equal rows, groups have the solution of single weights.
    optimizer, priors = optim.SGD(model.parameters()), attach(model, prior, on=WEIGHTS)
    priors.multiplier = 0.5 if isinstance(prior, LaplacePrior) else 0.5**0.5
    priors.bind(optimizer)
    start = copy.deepcopy(model.state_dict())
    descend(model, optimizer, [0.1] * steps_before + [300.0] * bad_steps, lambda: mse_loss(model(x), y.flip(0)))
    for name, param in model.named_parameters():
        param.data.copy_(start[name])
    # Even with no divergence, an average of 1,000 steps needs some hundreds to follow weights that start anew.
    descend(model, optimizer, [0.1] * (700 if steps_before else 250), lambda: mse_loss(model(x), y))
    assert_same_weights(model.weight.detach(), lasso().repeat(2, 1), 1e-4)


def test_groups_after_a_divergence_in_which_the_gradients_stayed_small():
    x, y, _ = regression()
    y, model = (y > 0).float(), nn.Linear(12, 2, bias=False)
    optimizer, start = optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    attach(model, GroupLaplacePrior(strength=0.08 / 2**0.5, dim=1)).bind(optimizer)

    def loss():
        rows = torch.randint(200, (100,))
        return binary_cross_entropy_with_logits(model(x[rows]), y[rows].repeat(1, 2))

    descend(model, optimizer, [0.03] * 20 + [1000.0] * 3, loss)
    model.load_state_dict(start)
    optimizer.state.clear()
    for step in range(1000):
        descend(model, optimizer, [0.03 * (1 - step / 1000)], loss)
        assert step < 100 or model.weight[:, :2].all()  # The strongest inputs are never captured.
    solver = LogisticRegression(C=1 / (0.08 * 200), l1_ratio=1, solver="saga", fit_intercept=False, tol=1e-6)
    assert_same_weights(flat(model), torch.tensor(solver.fit(x, y[:, 0]).coef_[0]).float().repeat(2), 0.05)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
def test_lightnings_search_for_a_learning_rate(tmp_path, kind):
    import lightning
    from lightning.pytorch.tuner import Tuner

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(12, 1)
            self.priors = attach(self.net, LaplacePrior(strength=0.3), on=WEIGHTS)

        def training_step(self, batch):
            return mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            self.priors.bind(optimizer := kind(self.parameters(), lr=0.05))
            return optimizer

    (x, y, _), module = regression(), Module()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, **quiet)
    loader = torch.utils.data.DataLoader([(x, y)] * 300, None)
    Tuner(trainer).lr_find(module, loader, max_lr=100, early_stop_threshold=None, update_attr=False)
    trainer.fit(module, loader)
    assert_same_weights(module.net.weight.detach()[0], lasso(), 1e-3)
