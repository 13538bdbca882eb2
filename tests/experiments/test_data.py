import json
import struct
from pathlib import Path

import pytest
import torch

from torchprior.experiments import data
from torchprior.experiments.config import Data


def load(**settings):
    return data.load(Data(**settings), 0, torch.float64, torch.device("cpu"))


@pytest.mark.parametrize("name", ["diabetes", "digits", "line"])
def test_only_the_training_part_is_standardised_exactly(name):
    split = load(name=name, train_size=40)
    assert len(split.x) == 40 and split.x.mean().abs() < 1e-12 and split.x.std(correction=0).item() == pytest.approx(1)
    assert 1e-4 < split.test_x.mean().abs() < 1
    assert not (split.x[:, None] == split.test_x).all(-1).any()


def test_the_line_has_its_slopes_and_noise():
    split = load(name="line", train_size=20_000, beta=[2.0, -1.0], noise=0.5)
    x, y = split.x * torch.tensor(split.statistics["input_std"]), split.y * split.statistics["target_std"][0]
    slopes = torch.linalg.lstsq(x, y).solution
    assert slopes.flatten().tolist() == pytest.approx([2, -1], abs=0.02)
    assert (y - x @ slopes).std().item() == pytest.approx(0.5, abs=0.01)


def write_idx(folder):
    """Write tiny files in which the label is the row that is bright."""
    folder.mkdir(parents=True)
    for part, count in (("train", 40), ("t10k", 10)):
        labels = torch.arange(count, dtype=torch.uint8) % 10
        images = 200 * torch.eye(28, dtype=torch.uint8)[labels.long(), :, None].repeat(1, 1, 28)
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + values.ndim}i", 0x800 + values.ndim, *values.shape)
            (folder / f"{part}-{name}-ubyte").write_bytes(header + values.numpy().tobytes())


@pytest.mark.parametrize(("name", "folder"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_image_data_from_idx_files(cli, configs, name, folder):
    write_idx(Path("data", folder, "raw"))
    settings = [f"--set=data.name={name}", "--set=training.epochs=60", "--set=tuner.target=0.5"]
    cli("train", configs / "mnist-sparsity.toml", *settings, "--out", "run")
    assert json.loads(Path("run/metrics.json").read_text())["final"]["test_accuracy"] == 1


def test_a_failed_download_and_a_damaged_file(cli, configs, monkeypatch, tmp_path):
    from torchvision.datasets import MNIST

    monkeypatch.setattr(MNIST, "mirrors", [(tmp_path / "nowhere").as_uri() + "/"])
    cli("train", configs / "mnist-sparsity.toml", fails="Could not download or read mnist")
    write_idx(Path("other/MNIST/raw"))
    Path("other/MNIST/raw/train-images-idx3-ubyte").write_bytes(b"<html>")
    cli("train", configs / "mnist-sparsity.toml", "--set=data.folder=other", fails="other/MNIST/raw")
