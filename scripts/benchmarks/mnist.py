"""MNIST, and the networks and training loop that the benchmarks share."""

import argparse
import gzip
import math
import multiprocessing
import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn


@cache
def load(folder):
    """Return (train images, labels, test images, labels) from the four gzipped idx files, with pixels in [0, 1]."""
    parts = []
    for split in ("train", "t10k"):
        images, labels = (
            np.frombuffer(gzip.decompress(Path(folder, f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8)
            for name in ("images-idx3", "labels-idx1")
        )
        parts += [torch.tensor(images[16:]).view(-1, 784) / 255, torch.tensor(labels[8:]).long()]
    return parts


def lenet():
    return nn.Sequential(nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10))


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 5, stride=2, padding=2), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *block(1, 8), *block(8, 16), nn.Flatten(), nn.Linear(784, 10))


def steps(x, epochs, batch):
    return epochs * math.ceil(len(x) / batch)


def fit(model, optimizer, x, y, *, epochs, batch, seed, loss_fn=None, after_step=None, after_epoch=None):
    """Train with a cosine schedule, in a batch order that depends on the seed alone."""
    loss_fn = loss_fn or nn.functional.cross_entropy
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps(x, epochs, batch))
    order = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        for rows in torch.randperm(len(x), generator=order).split(batch):
            optimizer.zero_grad()
            loss_fn(model(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
            if after_step:
                after_step()
        if after_epoch:
            after_epoch()
    return model.eval()


@torch.no_grad()
def error_and_loss(model, x, y):
    output = torch.cat([model(part) for part in x.split(2000)])
    return 100 * (output.argmax(1) != y).float().mean().item(), nn.functional.cross_entropy(output, y).item()


def arguments(description, files):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=f"a folder with {files}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    return parser.parse_args()


def in_parallel(function, jobs, workers):
    """Map over jobs in processes of one thread each, so that a job's processor time is its own."""
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers' NumPy, whose idle threads would count
    context = multiprocessing.get_context("spawn")
    with context.Pool(workers, _one_thread) as pool:
        yield from pool.imap(function, jobs)


def _one_thread():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Weight decay drives dead units to denormals, which are slow.
