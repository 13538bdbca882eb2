"""The example data sets, split and standardised with training statistics only."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchprior.experiments import UserError
from torchprior.experiments.config import MAX_VALUES, Data

LINE_SIZES = 100, 1000  # training examples by default, and held-out ones


class Split(NamedTuple):
    x: Tensor
    y: Tensor
    test_x: Tensor
    test_y: Tensor
    statistics: dict[str, list[float] | float]  # what was subtracted and divided by
    names: list[str]  # of the inputs

    @property
    def regression(self) -> bool:
        return self.y.is_floating_point()


def load(data: Data, seed: int, dtype: torch.dtype, device: torch.device) -> Split:
    generator = torch.Generator().manual_seed(seed)
    test, names = None, None
    if data.name == "line":
        size = data.train_size or LINE_SIZES[0]
        x, y = _line(data, size + LINE_SIZES[1], generator)
        names = [f"x{number}" for number in range(1, len(data.beta) + 1)]
    elif data.name in ("diabetes", "digits"):
        from sklearn import datasets

        found = datasets.load_diabetes(scaled=False) if data.name == "diabetes" else datasets.load_digits()
        x, y, names = torch.tensor(found.data), torch.tensor(found.target), list(found.feature_names)
        size = data.train_size or round(0.8 * len(x))
    else:
        (x, y), test = _images(data, train=True), _images(data, train=False)
        size = data.train_size or len(x)
    if size > (most := len(x) - (test is None)):
        raise UserError(f"data.train_size is {size:,}, but {data.name} has at most {most:,} examples to train on.")
    order = torch.randperm(len(x), generator=generator)
    test_x, test_y = test or (x[order[size:]], y[order[size:]])
    x, y, test_x = x[order[:size]].to(dtype), y[order[:size]], test_x.to(dtype)
    # Some pixels hardly ever vary, so images get one mean and one spread for all of them.
    columns = 0 if y.is_floating_point() else None
    x, test_x, statistics = _standardise(x, test_x, columns, "input")
    if y.is_floating_point():
        y, test_y, more = _standardise(y[:, None].to(dtype), test_y[:, None].to(dtype), 0, "target")
        statistics |= more
    names = names or [f"pixel_{row}_{column}" for row in range(28) for column in range(28)]
    return Split(x.to(device), y.to(device), test_x.to(device), test_y.to(device), statistics, names)


def _standardise(train: Tensor, test: Tensor, dim: int | None, name: str) -> tuple[Tensor, Tensor, dict]:
    spread, mean = torch.std_mean(train, dim, correction=0)
    spread = torch.where(spread > 0, spread, 1)
    statistics = {f"{name}_mean": mean.tolist(), f"{name}_std": spread.tolist()}
    return (train - mean) / spread, (test - mean) / spread, statistics


def _line(data: Data, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    if not 0 < size * len(data.beta) <= MAX_VALUES:
        raise UserError(f"The line needs from 1 to {MAX_VALUES:,} input values: examples times entries of data.beta.")
    x = torch.randn(size, len(data.beta), generator=generator).double()
    return x, x @ torch.tensor(data.beta, dtype=x.dtype) + data.noise * torch.randn(size, generator=generator)


def _images(data: Data, train: bool) -> tuple[Tensor, Tensor]:
    try:
        from torchvision import datasets
    except ImportError:
        raise UserError(
            f"{data.name} needs torchvision. In the project's folder, run: pip install '.[vision]'"
        ) from None
    kind, folder = (datasets.MNIST if data.name == "mnist" else datasets.FashionMNIST, Path(data.folder).expanduser())
    try:
        images = kind(folder, train=train, download=True)
    except Exception as error:  # torchvision reports a failed download or a damaged file in many ways.
        raise UserError(
            f"Could not download or read {data.name} ({error}). Check the connection, or put its four unzipped idx "
            f"files in {folder / kind.__name__ / 'raw'}."
        ) from None
    return images.data.flatten(1), images.targets
