"""A posterior on two gloo ranks on loopback. Each runs this file as a script."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from tests.continual.cases import DATA, FORMS, attached, error, in_form, learned, precision
from tests.loops.launch import two_ranks
from tests.problems import assert_same_weights, mlp, train
from torchprior import GaussianPrior, posterior


@pytest.mark.xdist_group("ranks")
def test_on_two_ranks(tmp_path, pytestconfig):
    assert two_ranks("tests.continual.test_ranks", tmp_path, pytestconfig.rootpath) == [0, 0]


def agrees_with_one_process(form, alone, rank):
    unequal_parts = DATA[3:] if rank else DATA[:3]
    for data in (DATA, unequal_parts):
        with in_form(form):
            found = posterior(attached(DistributedDataParallel(mlp()), GaussianPrior(0.7)), F.mse_loss, data)
        own = precision(mlp(), found)
        dist.all_gather(both := [torch.empty_like(own) for _ in range(2)], own)
        assert torch.equal(*both)
        assert error(own, precision(mlp(), alone)) < (1e-12 if form == "dense" else 0.5)
    results = []
    halves = [(x.chunk(2)[rank], y.chunk(2)[rank]) for x, y in DATA]
    for model, data in [(DistributedDataParallel(mlp(seed=1)), halves), (mlp(seed=1), DATA)]:
        optimizer = torch.optim.SGD(model.parameters(), 0.2)
        with attached(model, found, dataset_size=5).bind(optimizer):  # So few new data make it stiff.
            results.append(train(model, optimizer, data))
    assert_same_weights(*results)


def refusals(prior, rank):
    with pytest.raises(RuntimeError, match="ranks hold different weights"):
        learned("dense", model=mlp(seed=rank))
    sharded = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="sharded. Use DDP"):
        learned("dense", model=sharded)
    with pytest.raises(ValueError, match="sharded. Use DDP, or attach its diagonal"):
        attached(sharded, prior)
    assert attached(sharded, GaussianPrior(scale=prior.stddev(), loc=mlp(seed=1).state_dict())).penalty() > 0


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    references = {form: learned(form) for form in FORMS}
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=40))
    for form, reference in references.items():
        agrees_with_one_process(form, reference, rank)
    refusals(references["dense"], rank)
    dist.barrier()
    os._exit(0)  # Tearing down gloo beside a live DDP model sometimes aborts the process.
