import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from tests.curvature.models import gauss_newton, in_batches
from torchprior.curvature import ranks
from torchprior.curvature.objective import Objective

DATA = TensorDataset(torch.arange(200.0).view(100, 2) / 100, torch.arange(100.0).view(100, 1))


def objective(loader, size=100, model=None):
    return Objective(model or nn.Linear(2, 1), F.mse_loss, loader, None, size)


def read(made):
    with made.inspecting(1):
        return made.read(4096)


LOADERS = {
    "drop_last": lambda: DataLoader(DATA, 32, drop_last=True),
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=BatchSampler(RandomSampler(DATA), 32, True)),
    "sampler of batches": lambda: DataLoader(DATA, None, sampler=BatchSampler(RandomSampler(DATA), 32, True)),
    "fewer draws": lambda: DataLoader(DATA, 8, sampler=RandomSampler(DATA, num_samples=30)),
    "more draws": lambda: DataLoader(DATA, 8, sampler=RandomSampler(DATA, replacement=True, num_samples=1000)),
    "weighted": lambda: DataLoader(DATA, 8, sampler=WeightedRandomSampler(torch.arange(100), 30)),
    "subset": lambda: DataLoader(DATA + DATA, 8, sampler=SubsetRandomSampler(range(100))),
    "own generator": lambda: DataLoader(DATA, 8, shuffle=True, generator=torch.Generator().manual_seed(1)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_right_size_passes_a_wrong_one_does_not_and_the_loader_is_as_it_was(name):
    def epoch(loader):
        torch.manual_seed(1)
        return torch.cat([y for _, y in loader]).tolist()

    loader = LOADERS[name]()
    assert read(objective(loader)).share == pytest.approx(1, abs=0.05)
    for wrong in (55, 150):
        with pytest.raises(ValueError, match=f"dataset_size is {wrong}, but the loader gives (96|100) targets"):
            objective(loader, wrong)
    assert epoch(loader) == epoch(LOADERS[name]())


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return itertools.islice(itertools.cycle(DATA), self.length)


def test_a_stream_may_end_and_must():
    assert objective(DataLoader(Stream(100), 10)).observations == 100
    with pytest.raises(ValueError, match="has not ended.*islice"):
        objective(DataLoader(Stream(None), 10))


class Augmented(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, _):
        return torch.randn(2), torch.randn(1)


def test_persistent_workers_are_seeded_by_the_training_alone():
    def epochs(seed, measured):
        model, loader = nn.Linear(2, 1), DataLoader(Augmented(), 4, num_workers=1, persistent_workers=True)
        torch.manual_seed(seed)
        made, seen = measured and objective(loader, 8, model), []
        for _ in range(2):
            seen.append(torch.cat([x for x, _ in loader]).tolist())
            if made:
                read(made)
        return seen

    assert epochs(2, measured=False) == epochs(2, measured=True) != epochs(3, measured=True)


def test_a_loader_that_accelerate_prepared_keeps_its_order():
    from accelerate.data_loader import prepare_data_loader

    def epochs(measured):
        torch.manual_seed(0)
        model, loader = nn.Linear(2, 1), prepare_data_loader(DataLoader(DATA, 8, True), use_seedable_sampler=True)
        if measured:
            read(objective(loader, model=model))
        return [torch.cat([y for _, y in loader]).tolist() for _ in range(2)]

    assert epochs(measured=True) == epochs(measured=False)


def test_batches_with_every_target_masked_count_for_nothing():
    model, x, y = nn.Linear(2, 3), torch.randn(30, 2), torch.randint(3, (30,))
    y[:10] = -100
    loader = [(*batch, "a name") for batch in in_batches(x, y, 10)]
    reading = read(made := Objective(model, F.cross_entropy, loader, lambda m, b: (m(b[0]), b[1]), 20))
    found = made.curvature(made.params, reading).dense()
    assert reading.loss == pytest.approx(F.cross_entropy(model(x), y).item())
    torch.testing.assert_close(found, gauss_newton(model, x, y, F.cross_entropy).float())


class Marked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 2 * grad


class Unmarked(Marked):
    @staticmethod
    def backward(ctx, grad):
        return 2 * grad.detach()


class Sound(Marked):
    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Residual(nn.Module):
    def __init__(self, function, gain):
        super().__init__()
        self.branch, self.head, self.function, self.gain = nn.Linear(2, 2), nn.Linear(2, 1), function, gain

    def forward(self, x):
        return self.head(x + self.gain * self.function.apply(self.branch(x)))


@pytest.mark.parametrize(("function", "gain"), [(Marked, 1), (Marked, 0), (Unmarked, 1)])
def test_a_backward_pass_with_no_derivative_is_refused(function, gain):
    with pytest.raises(ValueError, match="differentiate the model twice"):
        objective(DataLoader(DATA, 10), model=Residual(function, gain))


def test_products_through_a_sound_custom_function_are_symmetric():
    made = objective(DataLoader(DATA, 10), model=Residual(Sound, 1))
    curvature = made.curvature(made.params, read(made))
    u, v = torch.randn(2, curvature.size)
    torch.testing.assert_close(u @ curvature.times(v), v @ curvature.times(u))


def test_a_layer_with_no_second_derivative_is_refused():
    with pytest.raises(ValueError, match="differentiate the model twice"):
        objective([(torch.randint(5, (4, 3)), torch.randn(4, 2))], 8, nn.EmbeddingBag(5, 2))


@pytest.mark.parametrize(
    ("served", "expected"), [("cpu:gloo", "cpu"), ("meta:nccl", "meta"), ("meta:nccl,cpu:gloo", "cpu")]
)
def test_sums_go_to_a_device_that_the_process_group_serves(monkeypatch, served, expected):
    """The meta device stands in for an accelerator."""

    def all_reduce(tensor):
        raise InterruptedError(tensor.device.type)

    monkeypatch.setattr(dist, "get_backend_config", lambda: served)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    with pytest.raises(InterruptedError, match=expected):
        ranks.total(torch.ones(1), torch.device("meta"))


@pytest.mark.parametrize("masked", [0, 2])
@pytest.mark.parametrize(("reduce", "size"), [(torch.mean, 16 * 5), (lambda each: each.sum(1).mean(), 16)])
def test_a_mean_that_counts_masked_targets_counts_a_wholly_masked_batch(masked, reduce, size):
    def loss_fn(output, target):
        return reduce(F.cross_entropy(output, target, reduction="none"))

    model, x, y = nn.Conv1d(2, 3, 1), torch.randn(16, 2, 5), torch.randint(3, (16, 5))
    y[4 * masked : 4 * masked + 4] = -100
    # A batch that is no tensor keeps them from being joined.
    loader = [(a, b, None) for a, b in in_batches(x, y, 4)]
    objective = Objective(model, loss_fn, loader, lambda model, batch: (model(batch[0]), batch[1]), size)
    assert (objective.mean_over, objective.observations) == ("terms", pytest.approx(12 * 5))
