"""``SelectionTuner`` under DDP, as two gloo ranks on loopback. Each runs this file as a script."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.loops.launch import two_ranks
from tests.tuning.evidence_runs import network
from tests.tuning.selection_runs import INPUTS, Run, curved, sparse_data
from torchprior import attach


@pytest.mark.xdist_group("ranks")
def test_on_two_ranks(tmp_path, pytestconfig):
    assert two_ranks("tests.tuning.test_selection_ranks", tmp_path, pytestconfig.rootpath) == [0, 0]


def trained(problem, rows=slice(None), wrap=lambda model: model):
    (x, y), model = problem()
    priors = attach(model := wrap(model), INPUTS, on=next(model.parameters()), dataset_size=len(y))
    return Run(model, x[rows], y[rows], 200, priors=priors).train()


def linear():
    torch.manual_seed(0)
    return sparse_data(), nn.Linear(120, 1)


def deep():
    return curved_data, seeded_network()


def raw():
    (x, y), model = deep()
    model[0].bias = None
    return (x + 1, y / 20 + 3), model


def seeded_network(seed=0):
    torch.manual_seed(seed)
    return network(15, 12, 1)


def agrees_with_one_process(problem, alone, tolerance, rank):
    for rows in (slice(rank, None, 2), slice(None)):  # Each rank reads its own part of the data, or all of it.
        run = trained(problem, rows, DistributedDataParallel)
        dist.all_gather_object(both := [None, None], (run.tuner.history, run.weight.tolist()))
        assert both[0] == both[1] and run.kept == alone.kept == [0, 1, 2]
        scores = ([row["score"] for row in each.tuner.history[-1]["kept"]] for each in (run, alone))
        assert next(scores) == pytest.approx(next(scores), rel=tolerance)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    [curved_data] = curved().loader
    cases = [(linear, trained(linear), 1e-3), (deep, trained(deep), 0.25)]
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=40))
    for case in cases:
        agrees_with_one_process(*case, rank)
    (x, y), model = raw()
    Run(model, x[rank::2], y[rank::2], 9, priors=attach(model, INPUTS, on="0.weight", dataset_size=len(y)))
    dist.all_gather_object(both := [None, None], [param.tolist() for param in model.parameters()])
    assert both[0] == both[1] and (model(x) - y).square().mean() < 10 * y.var()
    with pytest.raises(RuntimeError, match="ranks hold different weights"):
        trained(lambda: (curved_data, seeded_network(rank)))
    with pytest.raises(ValueError, match="Pass dataset_size"):
        curved()
    dist.barrier()
    os._exit(0)  # Tearing down gloo beside a live DDP model sometimes aborts the process.
