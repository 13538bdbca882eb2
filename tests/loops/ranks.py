"""The cases that ``test_distributed`` runs on two gloo ranks. Each raises if its rank sees something wrong."""

import copy
import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import distributions, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.problems import WithLoss, assert_same_weights, batches, flat, recipe, train
from torchprior import (
    WEIGHTS,
    ElasticNetPrior,
    EvidenceTuner,
    GaussianPrior,
    GroupLaplacePrior,
    LaplacePrior,
    SparsityTuner,
    attach,
)
from torchprior.curvature import ranks
from torchprior.tuning import sensitivity

DATA = batches(20)


def network(seed=0):
    """Split over two ranks, its first layer has uneven shards and its second an empty one."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1), nn.Tanh(), nn.Linear(1, 3)).double()


def mine(data):
    return [(x.chunk(2)[dist.get_rank()], y.chunk(2)[dist.get_rank()]) for x, y in data]


def sharded(model, shape=(2,)):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(tensor):
    if not hasattr(tensor, "to_local"):
        return tensor.detach()
    if tensor.device_mesh.shape[-1] == 1:
        return tensor.to_local().detach()
    parts = [None, None]
    dist.all_gather_object(parts, tensor.to_local().detach())
    return torch.cat(parts)


def gathered(model):
    return torch.cat([whole(param).flatten() for param in model.parameters()])


def elastic(model):
    loc = model.state_dict()
    strength = {name: torch.linspace(0.005, 0.05, p.numel()).view(p.shape) for name, p in network().named_parameters()}
    return ElasticNetPrior(LaplacePrior(strength=strength, loc=loc), GaussianPrior(strength=0.01, loc=loc))


UNITS = torch.tensor([0, 1, 2, 2, 3])
LABELS = {"0.weight": UNITS[:, None], "0.bias": UNITS, "2.weight": UNITS, "2.bias": -1, "4.weight": -1, "4.bias": 4}
PRIORS = {
    "gaussian": lambda _: GaussianPrior(strength=0.05),
    "elastic": elastic,
    "rows": lambda _: GroupLaplacePrior(strength=0.1),
    "labels": lambda _: GroupLaplacePrior(strength=0.15, groups=LABELS),
    "student": lambda _: distributions.StudentT(3.0, 0.0, 0.5),
    "stack": lambda model: [GaussianPrior(strength=0.05, loc=model.state_dict()), GaussianPrior(strength=0.02)],
}
ADAM = partial(torch.optim.Adam, lr=0.05)
ENGINES = {
    "one process": (lambda model: model, ADAM),
    "DDP": (DistributedDataParallel, ADAM),
    "DDP with bucket views": (partial(DistributedDataParallel, gradient_as_bucket_view=True), ADAM),
    "ZeRO": (DistributedDataParallel, partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, lr=0.05)),
    "FSDP2": (sharded, ADAM),
    "FSDP2 replicas": (partial(sharded, shape=(2, 1)), ADAM),
}


def build(engine, prior, way, seed=0):
    wrap, make = ENGINES[engine]
    model = wrap(network(seed))
    optimizer, priors = make(model.parameters()), attach(model, PRIORS[prior](model), dataset_size=480)
    if way == "bind":
        priors.bind(optimizer)
    return model, optimizer, priors


def fit(model, optimizer, priors, data):
    for x, y in data:
        optimizer.zero_grad()
        (nn.functional.mse_loss(model(x), y) + priors.penalty()).backward()
        optimizer.step()


def equals_one_process(engine, prior, way):
    model, _, priors = ours = build(engine, prior, way)
    twin, _, reference = theirs = build("one process", prior, way)
    fit(*ours, mine(DATA))
    fit(*theirs, DATA)
    assert_same_weights(gathered(model), flat(twin))
    with torch.no_grad():
        model(DATA[0][0])  # FSDP2 now leaves gathered stand-ins in the root module.
    torch.testing.assert_close(priors.penalty(), reference.penalty())
    torch.testing.assert_close(priors.log_prob(), reference.log_prob())
    assert priors.sparsity() == reference.sparsity() and priors.summary() == reference.summary()
    assert (priors.sparsity() > 0) == (way == "bind" and prior in ("elastic", "rows", "labels"))
    assert all(torch.equal(whole(mask), reference.masks()[name]) for name, mask in priors.masks().items())


def resumes(engine, prior, folder):
    model, optimizer, priors = first = build(engine, prior, "bind")
    fit(*first, mine(DATA[:10]))
    new, new_optimizer, new_priors = second = build(engine, prior, "bind", seed=1)
    if engine == "FSDP2":
        dcp.save(priors.state_dict(), checkpoint_id=folder / prior)
        state = new_priors.state_dict()
        dcp.load(state, checkpoint_id=folder / prior)
    else:
        if dist.get_rank() == 0:
            torch.save(priors.state_dict(), folder / "priors.pt")
        dist.barrier()
        state = torch.load(folder / "priors.pt", weights_only=True)
    new_priors.load_state_dict(state)
    new.load_state_dict(model.state_dict())
    inner, new_inner = (getattr(each, "optim", each) for each in (optimizer, new_optimizer))
    new_inner.load_state_dict(copy.deepcopy(inner.state_dict()))
    fit(*first, mine(DATA[10:]))
    fit(*second, mine(DATA[10:]))
    assert torch.equal(gathered(new), gathered(model))


def loads_a_whole_state_into_shards(_):
    twin, _, reference = theirs = build("one process", "elastic", "bind", seed=1)
    fit(*theirs, DATA)
    model = network()
    model.load_state_dict(twin.state_dict())
    priors = attach(sharded(model), elastic(model))
    priors.load_state_dict(reference.state_dict())
    assert priors.sparsity() == reference.sparsity() > 0
    pulls = (each.state_dict()["parameters"]["0.weight"]["pull"] for each in (priors, reference))
    assert torch.equal(*map(whole, pulls))


def tensor_parallel(prior, way, _):
    """The norm's parameters are replicated, and each rank has a summand of their gradients."""

    def block():
        torch.manual_seed(0)
        return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)).double()

    plan = {"0": SequenceParallel(sequence_dim=0), "1": ColwiseParallel(input_layouts=Shard(0)), "3": RowwiseParallel()}
    models = parallelize_module(block(), init_device_mesh("cpu", (2,)), plan), block()
    parts = [(x, y) for (x, _), (_, y) in zip(mine(DATA), DATA, strict=True)]
    for model, data in zip(models, (parts, DATA), strict=True):
        optimizer, priors = torch.optim.SGD(model.parameters(), lr=0.1), attach(model, prior)
        if way == "bind":
            priors.bind(optimizer)
        fit(model, optimizer, priors, data)
    found = torch.cat([param.full_tensor().detach().flatten() for param in models[0].parameters()])
    assert_same_weights(found, flat(models[1]))


def trainer_under_fsdp2(folder):
    """The recipe in the docs gives the weights of the plain loop, and resumes."""
    import accelerate
    import transformers

    data = batches(20, dtype=torch.float32)
    rows = [{"x": x, "labels": y} for batch in data for x, y in zip(*batch, strict=True)]

    def toward_start(seed):
        return LaplacePrior(strength=0.05, loc=WithLoss(seed).state_dict())

    def run(seed, checkpoint):
        arguments = transformers.TrainingArguments(
            folder / "trainer",
            **{"use_cpu": True, "report_to": [], "disable_tqdm": True, "train_sampling_strategy": "sequential"},
            **{"learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0, "num_train_epochs": 1},
            **{"per_device_train_batch_size": 4, "save_steps": 12, "optim": "adamw_torch"},
        )
        callback = recipe("loops.md", "BindPriors", prior=toward_start(seed))()
        trainer = transformers.Trainer(WithLoss(seed), arguments, train_dataset=rows, callbacks=[callback])
        # accelerate offers FSDP only on accelerators, though its code for it runs on a CPU too.
        state, trainer.is_fsdp_enabled = trainer.accelerator.state, True
        state.distributed_type = accelerate.DistributedType.FSDP
        state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, sync_module_states=False)
        trainer.train(checkpoint)
        assert hasattr(trainer.model.net[0].weight, "to_local") and callback.priors.sparsity() > 0
        return gathered(trainer.model)

    twin = WithLoss(0)
    attach(twin, toward_start(0), on=WEIGHTS).bind(optimizer := ADAM(twin.parameters()))
    expected = train(twin.net, optimizer, data)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": 2}.items():
            patch.setenv(name, str(value))
        patch.setenv("LOCAL_WORLD_SIZE", "2")
        assert_same_weights(found := run(0, None), expected, 1e-5)
        assert torch.equal(run(1, str(folder / "trainer/checkpoint-12")), found)


def unused_parameters(_):
    model = network()
    model[1].spare = nn.Parameter(torch.ones(2).double())
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer, twin = ADAM(model.parameters()), network()
    attach(wrapped, GaussianPrior(strength=0.05)).bind(optimizer)
    train(wrapped, optimizer, mine(DATA))
    train(twin, ADAM(twin.parameters(), weight_decay=0.05), DATA)
    assert_same_weights(model[0].weight, twin[0].weight)
    assert model[1].spare.tolist() == [1, 1]


def tuners(_):
    def run(engine, data):
        found = []
        for prior in ("gaussian", "rows"):
            model, _, priors = parts = build(engine, prior, "bind")
            if prior == "gaussian":
                tuner = EvidenceTuner(priors, nn.MSELoss(), data, epochs=len(data))
            else:
                tuner = SparsityTuner(priors, 0.4, steps=len(data))
            for batch in data:
                fit(*parts, [batch])
                tuner.step()
            found.append((flat(model), tuner.history))
        return found

    found = run("DDP", mine(DATA))
    histories = [None, None]
    dist.all_gather_object(histories, [history for _, history in found])
    assert histories[0] == histories[1]
    with pytest.MonkeyPatch.context() as patch:  # The reference must not talk to the other rank.
        patch.setattr(ranks, "count", lambda: 1)
        expected = run("one process", DATA)
    assert_same_weights(found[0][0], expected[0][0], 0.01)  # Lanczos stops within a tolerance.
    assert found[0][1][-1]["strength"] == pytest.approx(expected[0][1][-1]["strength"], rel=0.01)
    assert_same_weights(found[1][0], expected[1][0], 1e-6)


@mock.patch.object(sensitivity, "ITERATIONS", 60)  # Conjugate gradients that stop early magnify rounding errors.
def cuts_as_one_process(engine, prior, folder):
    """A SparsityTuner gives the weights of one process, and resumes bit for bit from a distributed checkpoint."""

    def with_tuner(engine, seed=0):
        parts = build(engine, prior, "bind", seed)
        return *parts, SparsityTuner(parts[2], 0.4, steps=len(DATA))

    def go_on(parts, data):
        for batch in data:
            fit(*parts[:3], [batch])
            parts[3].step()
        return gathered(parts[0])

    expected = go_on(reference := with_tuner("one process"), DATA)
    for stop in (8, 17):
        first, second = with_tuner(engine), with_tuner(engine, seed=1)
        go_on(first, mine(DATA[:stop]))
        place = folder / f"{engine} {prior} {stop}"
        dcp.save({"priors": first[2], "tuner": first[3]}, checkpoint_id=place)
        dcp.load({"priors": second[2], "tuner": second[3]}, checkpoint_id=place)
        second[0].load_state_dict(first[0].state_dict())
        old, new = (getattr(parts[1], "optim", parts[1]) for parts in (first, second))
        new.load_state_dict(copy.deepcopy(old.state_dict()))
        assert_same_weights(found := go_on(first, mine(DATA[stop:])), expected)
        assert torch.equal(go_on(second, mine(DATA[stop:])), found) and first[3].history == second[3].history
        assert first[2].sparsity() == reference[2].sparsity() > 0


def a_pattern_is_cut_across_shards(_):
    found = []
    for wrap in (sharded, lambda model: model):
        model = wrap(network())
        SparsityTuner(attach(model, LaplacePrior(strength=1), on="0.weight"), "1:3", steps=10).finish()
        found.append(whole(model[0].weight))
    assert torch.equal(*found) and (found[0].view(5, 2, 3).count_nonzero(-1) == 1).all()


def ties_are_cut_exactly_across_shards(_):
    found = []
    for wrap in (sharded, lambda model: model):
        model = network()
        for param in model.parameters():
            param.data.fill_(0 if param.ndim > 1 else 1)
        priors = attach(wrap(model), LaplacePrior(strength=1))
        SparsityTuner(priors, 20 / 47, steps=9).finish()
        assert priors.sparsity() == pytest.approx(20 / 47)
        found.append(gathered(model))
    assert torch.equal(*found)


def probes_agree_across_ranks(_):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 50), nn.Tanh(), nn.Linear(50, 3)).double()
    priors = attach(DistributedDataParallel(model), GaussianPrior(1), on="0.*", dataset_size=480)
    priors.add(GaussianPrior(1), on="2.*")
    torch.manual_seed(dist.get_rank())
    tuner = EvidenceTuner(priors, nn.MSELoss(), DATA[:7] if dist.get_rank() else DATA[7:], epochs=1)
    tuner.step()
    histories = [None, None]
    dist.all_gather_object(histories, tuner.history)
    assert histories[0] == histories[1] != []


def a_classifier_s_bounds_agree_across_ranks(_):
    """The labels are random, so a row that one rank held out and the other fitted would show."""
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(200, 100), torch.randint(2, (200,)))
    for loader in (DataLoader(data, 50, sampler=DistributedSampler(data)), DataLoader(data, 50, shuffle=True)):
        model = DistributedDataParallel(nn.Sequential(nn.Linear(100, 30), nn.Tanh(), nn.Linear(30, 2)))
        priors = attach(model, GaussianPrior(1), dataset_size=200)
        tuner = EvidenceTuner(priors, nn.CrossEntropyLoss(), loader, epochs=1)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for x, y in list(loader) * 10:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        tuner.step()
        states = [None, None]
        dist.all_gather_object(states, tuner.state_dict())
        loss, guess = states[0]["names"][1]
        assert states[0] == states[1] and loss > 0.9 * guess


def evidence_from_a_sample_on_each_rank(_):
    torch.manual_seed(0)
    model, x = nn.Linear(400, 1, bias=False), torch.randn(1501, 400) * torch.arange(1, 401) ** -0.7
    data = TensorDataset(x, x[:, :1] + torch.randn(1501, 1))
    for loader in (DataLoader(data, 50, sampler=DistributedSampler(data)), DataLoader(data, 50)):
        priors = attach(DistributedDataParallel(model), GaussianPrior(1), dataset_size=1501, mse_noise=0.5)
        tuner = EvidenceTuner(priors, nn.MSELoss(), loader, epochs=1)
        strength = 2 * priors.penalty().item() / model.weight.square().sum().item()
        tuner.step()
        histories = [None, None]
        dist.all_gather_object(histories, tuner.history)
        values = torch.linalg.eigvalsh(2 * x.T @ x / 1501)
        expected = (values / (values + strength)).sum().item()
        assert histories[0] == histories[1]
        assert tuner.history[0]["effective_parameters"] == pytest.approx(expected, rel=0.3)


def refusals(_):
    with pytest.raises(ValueError, match="whole model on each rank"):
        EvidenceTuner(build("FSDP2", "gaussian", "bind")[2], nn.MSELoss(), DATA, epochs=1)
    with pytest.raises(RuntimeError, match="ranks hold different weights"):
        priors = build("one process", "gaussian", "bind", seed=dist.get_rank())[2]
        EvidenceTuner(priors, nn.MSELoss(), DATA, epochs=1).step()
    with pytest.raises(ValueError, match="cross the shards of '0.weight'"):
        attach(sharded(network()), GroupLaplacePrior(strength=1, dim=1), on=WEIGHTS)
    with pytest.raises(ValueError, match="does not reach across shards"):
        build("FSDP2", "labels", "bind")
    with pytest.raises(ValueError, match="other shards"):
        attach(sharded(network()), distributions.Normal(torch.zeros(5), 1), on="0.bias", dataset_size=9)
    early = attach(model := network(), GaussianPrior(strength=1))
    sharded(model)
    with pytest.raises(RuntimeError, match="replaced.*fully_shard"):
        early.penalty()
    for original in (False, True):
        early = attach(model := network(), GaussianPrior(strength=1), on="*.bias")
        wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=original)
        for use in (early.penalty, partial(attach, wrapped, GaussianPrior(strength=1))):
            with pytest.raises(ValueError, match="FSDP1"):
                use()


CASES = {
    f"{engine}, {prior}, {way}": lambda _, case=(engine, prior, way): equals_one_process(*case)
    for engine, prior, way in product(list(ENGINES)[1:], PRIORS, ["penalty", "bind"])
    if prior != "labels" or "FSDP2" not in engine
}
CASES |= {
    f"{engine} resumes, {prior}": partial(resumes, engine, prior)
    for engine, prior in product(["DDP", "ZeRO", "FSDP2"], ["elastic", "rows", "stack"])
}
CASES |= {
    f"tensor parallel, {prior!r}, {way}": partial(tensor_parallel, prior, way)
    for prior, way in product([GaussianPrior(strength=0.1), LaplacePrior(strength=0.05)], ["penalty", "bind"])
}
CASES |= {
    case.__name__: case
    for case in (
        loads_a_whole_state_into_shards,
        unused_parameters,
        tuners,
        probes_agree_across_ranks,
        a_classifier_s_bounds_agree_across_ranks,
        evidence_from_a_sample_on_each_rank,
        refusals,
    )
}
CASES |= {
    f"{engine} cuts, {prior}": partial(cuts_as_one_process, engine, prior)
    for engine, prior in product(["DDP", "ZeRO", "FSDP2", "FSDP2 replicas"], ["elastic", "rows"])
}
CASES |= {f"{engine} cuts, labels": partial(cuts_as_one_process, engine, "labels") for engine in ("DDP", "ZeRO")}
CASES["FSDP2 cuts a pattern"] = a_pattern_is_cut_across_shards
CASES["FSDP2 cuts ties"] = ties_are_cut_exactly_across_shards
CASES[trainer_under_fsdp2.__name__] = trainer_under_fsdp2

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=40))
    outcomes = {}
    for name, case in CASES.items():
        if not all(word in name for word in sys.argv[3:]):  # to run a few cases by hand
            continue
        try:
            case(folder)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()
