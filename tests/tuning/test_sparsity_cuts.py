"""The parts of a cut, each against an exact answer."""

import math

import pytest
import torch
from torch import nn

from torchprior import LaplacePrior, SparsityTuner, attach
from torchprior.attachment import terms_of
from torchprior.tuning import counting, sensitivity
from torchprior.tuning.sensitivity import Sensitivity, block_size


@pytest.mark.parametrize("count", [0, 1, 17, 40, 60, 61])
def test_counting_marks_what_a_stable_sort_puts_first(monkeypatch, count):
    monkeypatch.setattr(counting, "CHUNK", 4)
    model = nn.ParameterList([torch.ones(5, 6), torch.ones(()), torch.ones(30)])
    terms = terms_of(attach(model, LaplacePrior(strength=1)))
    values = torch.tensor([counting.LOWEST, -1, 0, counting.HIGHEST], dtype=torch.int16)
    ranks = {term: values[torch.randint(4, term.param.shape)] for term in terms}
    marks = torch.cat([mark.flatten() for mark in counting.lowest(ranks, count).values()])
    expected = torch.cat([rank.flatten() for rank in ranks.values()]).argsort(stable=True)[:count]
    assert marks.nonzero().flatten().tolist() == sorted(expected.tolist())


@pytest.mark.parametrize("chunk", [1, 2**19])
@pytest.mark.parametrize(("shape", "block"), [((3, 4), 4), ((5, 2, 2, 2), 3), ((7,), 4)])
def test_compensation_minimises_the_damped_quadratic(monkeypatch, shape, block, chunk):
    monkeypatch.setattr(sensitivity, "CHUNK", chunk)
    monkeypatch.setattr(sensitivity, "UNSEEN", 0)
    torch.manual_seed(0)
    w, grads = torch.randn(shape).double(), (torch.randn(9, *shape) + 1).double()
    found, cut = Sensitivity(w, block), torch.rand(shape) < 0.4
    w.view(-1)[1] = 0
    for grad in grads:
        found.observe(grad, None)

    def factor(g):
        size = math.ceil(g.shape[1] / math.ceil(g.shape[1] / block))
        labels = torch.arange(g.shape[1]) // size
        sums = (g @ g.mT).sum(0) * (labels[:, None] == labels)
        return sums + (sensitivity.DAMPING + size / (9 * g.shape[2])) * sums.diag().diag()

    matrices, free = grads.view(9, len(w), -1), (~cut & (w != 0)).flatten()
    fisher, expected = torch.kron(factor(matrices), factor(matrices.mT)), torch.zeros(w.numel()).double()
    expected[free] = torch.linalg.solve(fisher[free][:, free], fisher[free] @ (w * cut).flatten())
    torch.testing.assert_close(found.compensation(w.clone(), cut).flatten(), expected)


@pytest.mark.parametrize("shapes", [[(5000, 5000)], [(250, 250)] * 400, [(1, 25_000_000)], [(25_000_000,)]], ids=len)
def test_the_factors_stay_within_their_share_of_memory(shapes):
    block = block_size(shapes)
    found = [Sensitivity(torch.empty(shape, device="meta"), block) for shape in shapes]
    diagonals = sum(shape[0] + math.prod(shape[1:]) for shape in shapes)
    assert sum(each.rows.numel() + each.columns.numel() for each in found) <= max(12_500_000, diagonals)


def cut_after_one_look(model, x, target):
    """Show a tuner some noisy gradients without moving the weights, and cut."""
    priors, optimizer = attach(model, LaplacePrior(strength=1)), torch.optim.SGD(model.parameters(), lr=0)
    priors.bind(optimizer)
    tuner = SparsityTuner(priors, target, steps=400)
    for batch in x:
        optimizer.zero_grad()
        (model(batch) * torch.randn_like(model(batch))).sum().backward()
        optimizer.step()
    tuner.finish()


def test_a_small_weight_on_a_large_input_stays():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[0.1, 1.0]])
    cut_after_one_look(model, torch.randn(50, 8, 2) * torch.tensor([100, 1]), 0.5)
    assert (model.weight != 0).tolist() == [[True, False]]


def test_a_duplicate_input_takes_over_most_of_a_cut_weight():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 2.0]])
    cut_after_one_look(model, torch.randn(50, 8, 1).expand(-1, -1, 2), 0.5)
    assert model.weight[0, 0] == 0 and 2.7 < model.weight[0, 1] <= 3


def test_the_layout_of_the_weights_does_not_matter():
    found = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 3).double().to(memory_format=layout)
        cut_after_one_look(model, torch.randn(10, 8, 3, 3, 3).double(), 0.7)
        found.append(model.weight)
    torch.testing.assert_close(*found)
