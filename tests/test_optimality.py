"""The line of ``summary()`` that says how far a bound sparse prior is from its optimality conditions."""

import re

import pytest
import torch
from torch import nn

from tests.problems import Idle, weights
from torchprior import ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior, SparsityTuner, attach


def figures(priors):
    """Return the zeros that should leave, all zeros, and the others' gap in percent."""
    found = re.search(r"at (\d+) of (\d+) zeros.* by (\d+)%", priors.summary())
    return found and tuple(map(int, found.groups()))


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        # The pulls on the two weights that are not 0 are off by 0.5 and 1.
        (LaplacePrior(strength=2.0), (1, 3, round(100 * ((0.25**2 + 0.5**2) / 2) ** 0.5))),
        (LaplacePrior(strength=torch.tensor([2.0, 0, 2, 0, 2])), (0, 2, 25)),
        (ElasticNetPrior(LaplacePrior(strength=2.0), GaussianPrior(strength=0.25)), (1, 3, 9)),
        # The first group's direction is (0.6, -0.8), so the pull that balances it is (3, -4).
        (GroupLaplacePrior(strength=5.0, groups=[0, 0, 1, 1, -1]), (0, 1, round(100 * 1.25**0.5 / 5))),
    ],
    ids=["laplace", "no strength", "elastic net", "groups"],
)
def test_it_gives_the_gaps_under_a_steady_gradient(prior, expected):
    model = weights(3, -4, 0, 0, 0)
    priors, optimizer = attach(model, prior), Idle(model.parameters(), {})
    priors.bind(optimizer)
    assert figures(priors) is None
    model.weight.grad = -torch.tensor([[2.5, -3, 1, 3, 0]], dtype=torch.float64)
    optimizer.step()
    assert figures(priors) == expected


def test_it_tells_a_run_that_stopped_early_from_one_that_has_settled():
    torch.manual_seed(0)
    x, model = torch.randn(200, 30), nn.Linear(30, 1)
    priors, optimizer = (
        attach(model, LaplacePrior(strength=0.2), on="weight"),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    priors.bind(optimizer)
    seen = []
    for steps in (100, 2000):
        for _ in range(steps):
            optimizer.zero_grad()
            (model(x)[:, 0] - 2 * x[:, 3] + x[:, 7]).square().mean().backward()
            optimizer.step()
        seen.append(figures(priors))
    assert seen[0][2] > 100 and seen[1][:2] == (0, 28) and seen[1][2] < 5


def test_it_is_silent_where_no_strength_acts():
    model = weights(3, -4, 1, 2)
    priors, optimizer = attach(model, LaplacePrior(strength=1.0)), Idle(model.parameters(), {})
    priors.bind(optimizer)
    model.weight.grad = torch.ones_like(model.weight)
    optimizer.step()
    SparsityTuner(priors, 0.5, steps=10).finish()
    assert figures(priors) is None
