"""Each feature from start to end on a GPU, against a closed form or the same run on the CPU."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
from sklearn.linear_model import Lasso
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, mse_loss

import torchprior
from tests.problems import flat
from torchprior import WEIGHTS, GaussianPrior, GroupLaplacePrior, LaplacePrior, attach
from torchprior.experiments.cli import main

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["moved", "by default", "torch ops"])
def on_gpu(request, monkeypatch):
    """Return the context in which to run: tensors get to the GPU by ``to``, and perhaps also by default."""
    monkeypatch.setenv("TORCHPRIOR_BACKEND", "eager" if request.param == "torch ops" else "triton")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.device("cuda") if request.param == "by default" else nullcontext()


def moved(*items):
    return [copy.deepcopy(item).to("cuda") for item in items]


def train(model, optimizer, x, y, steps, after=lambda: None, loss_fn=mse_loss):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
        after()


def regression(rows=200, inputs=20):
    x = torch.randn(rows, inputs)
    return x, x[:, [3]] - 2 * x[:, [7]] + 0.3 * torch.randn(rows, 1)


def network():
    return nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))


def test_the_lasso_matches_scikit_learn(on_gpu):
    x, y = regression()
    expected = torch.tensor(Lasso(alpha=0.05, fit_intercept=False, tol=1e-8).fit(x, y[:, 0]).coef_).float()
    model, x, y = moved(nn.Linear(20, 1, bias=False), x, y)
    with on_gpu:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        attach(model, LaplacePrior(strength=0.1)).bind(optimizer)
        train(model, optimizer, x, y, 300)
    torch.testing.assert_close(model.weight[0].cpu(), expected, atol=1e-4, rtol=0)
    assert torch.equal(model.weight[0].cpu() == 0, expected == 0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [GaussianPrior, LaplacePrior, GroupLaplacePrior])
def test_a_grad_scaler_changes_nothing_and_an_overflow_skips_the_step(on_gpu, kind, fused):
    start, x, y = moved(network(), *regression())

    def run(scaled):
        model, scaler = copy.deepcopy(start), torch.amp.GradScaler("cuda", enabled=scaled)
        optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, fused=fused)
        attach(model, kind(strength=0.05)).bind(optimizer)
        for step in range(40):
            if step == 5 and not scaled:
                continue
            optimizer.zero_grad()
            scaler.scale(mse_loss(model(x), y) * (torch.inf if step == 5 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return flat(model)

    with on_gpu:
        torch.testing.assert_close(run(True), run(False))


@pytest.mark.parametrize("kind", [GaussianPrior, LaplacePrior, GroupLaplacePrior])
def test_a_cuda_graph_replays_the_penalty(on_gpu, kind):
    [model] = moved(network())
    with on_gpu:
        priors, graph = attach(model, kind(strength=0.1)), torch.cuda.CUDAGraph()

        def evaluate():
            penalty = priors.penalty()
            return [penalty.detach(), *torch.autograd.grad(penalty, list(model.parameters()))]

        evaluate()
        with torch.cuda.graph(graph):
            replayed = evaluate()
        for param in model.parameters():
            param.detach().normal_()
        expected = evaluate()
        graph.replay()
    torch.testing.assert_close(replayed, expected)


@pytest.mark.parametrize("build", [network, lambda: nn.Linear(20, 1)])
def test_evidence_tuner_ends_as_on_the_cpu(on_gpu, build):
    def run(model, x, y):
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        priors = attach(model, GaussianPrior(scale=1.0), dataset_size=len(x))
        priors.bind(optimizer)
        tuner = torchprior.EvidenceTuner(priors, mse_loss, [(x, y)], epochs=300)
        train(model, optimizer, x, y, 300, tuner.step)
        return [tuner.history[-1]["mse_noise"], *tuner.history[-1]["scale"].values()]

    given = build(), *regression()
    copies = moved(*given)
    with on_gpu:
        found = run(*copies)
    assert found == pytest.approx(run(*given), rel=0.25)  # The probes differ.


@pytest.mark.parametrize("is_linear", [True, False])
def test_selection_tuner_finds_the_inputs(on_gpu, is_linear):
    model = nn.Sequential(nn.Linear(20, 1)) if is_linear else network()
    model, x, y = moved(model, *regression())
    with on_gpu:
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        priors = attach(model, GroupLaplacePrior(strength=1.0, dim=1), on="0.weight")
        priors.bind(optimizer)
        tuner = torchprior.SelectionTuner(priors, mse_loss, [(x, y)], epochs=400)
        train(model, optimizer, x, y, 400, tuner.step)
    assert model[0].weight.any(0).nonzero().flatten().tolist() == [3, 7]


@pytest.mark.parametrize(("target", "zeros"), [(0.75, 0.75), ("2:4", 0.5)])
def test_sparsity_tuner_resumes_on_the_gpu_from_a_cpu_run(on_gpu, target, zeros):
    def set_up(model):
        optimizer, priors = (
            torch.optim.Adam(model.parameters(), 0.01),
            attach(model, LaplacePrior(strength=1e-4), on=WEIGHTS),
        )
        priors.bind(optimizer)
        return model, optimizer, priors, torchprior.SparsityTuner(priors, target, steps=150)

    x, y = regression()
    parts, file = set_up(network()), io.BytesIO()
    train(*parts[:2], x, y, 40, parts[3].step)
    torch.save([part.state_dict() for part in parts], file)
    model, x, y = moved(network(), x, y)
    with on_gpu:
        parts = set_up(model)
        for part, state in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
            part.load_state_dict(state)
        train(*parts[:2], x, y, 110, parts[3].step)
        assert parts[2].sparsity() == pytest.approx(zeros, abs=0.002) and "Runs on" in parts[2].summary()
    assert mse_loss(model(x), y) < 0.15


def test_a_convolutional_network_shrinks(on_gpu):
    blocks = [[nn.Conv2d(n, 32, 3), nn.BatchNorm2d(32), nn.ReLU()] for n in (3, 32)]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))
    model, x, y = moved(model, torch.randn(32, 3, 8, 8), torch.randint(4, [32]))
    fresh = copy.deepcopy(model)
    with on_gpu:
        channels, optimizer = torchprior.Channels(model, x[:1]), torch.optim.Adam(model.parameters(), 0.01)
        priors = attach(model, GroupLaplacePrior(strength=1e-4, groups=channels), on=channels)
        priors.bind(optimizer)
        tuner = torchprior.SparsityTuner(priors, 0.75, steps=60, counting="flops")
        train(model, optimizer, x, y, 60, tuner.step, cross_entropy)
        small = torchprior.shrink(model.eval(), x[:1])
        again = torchprior.load_shrunk(fresh, small.state_dict()).eval()
    assert len(flat(small)) < 0.35 * len(flat(model))
    torch.testing.assert_close([small(x), again(x)], 2 * [model(x)], atol=1e-4, rtol=1e-4)


def test_shrink_is_not_misled_by_tensor_float_32():
    """By default a GPU rounds a convolution's inputs to 10 bits."""
    layers = [nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Flatten(), nn.Linear(4096, 64)]
    model, x = moved(nn.Sequential(*layers), torch.randn(32, 64, 8, 8))
    model[0].weight.data[:21] = model[2].weight.data[:13] = 0
    small = torchprior.shrink(model, x)
    assert (small[0].out_channels, small[2].out_channels) == (43, 51)
    torch.testing.assert_close(small.double()(x.double()), model.double()(x.double()), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("build", [network, lambda: nn.Linear(20, 1)])
def test_a_posterior_pulls_as_on_the_cpu(on_gpu, build):
    def run(model, x, y):
        first = attach(model, GaussianPrior(scale=1.0), dataset_size=len(x), mse_noise=0.3)
        prior = torchprior.load_posterior(torchprior.posterior(first, mse_loss, [(x, y)]).state_dict())
        priors = attach(model, prior, dataset_size=len(x), mse_noise=0.3)
        priors.bind(optimizer := torch.optim.Adam(model.parameters(), 0.001))
        train(model, optimizer, x, -y, 20)
        return priors.penalty().item()

    given = build(), *regression()
    copies = moved(*given)
    with on_gpu:
        found = run(*copies)
    assert found == pytest.approx(run(*given), rel=0.1)


@pytest.mark.parametrize("wrap", [fully_shard, nn.parallel.DistributedDataParallel])
def test_one_nccl_rank_trains_as_the_plain_model_does(wrap, tmp_path):
    def run(model, x, y):
        optimizer, priors = (
            torch.optim.SGD(model.parameters(), 0.01),
            attach(model, LaplacePrior(strength=1e-3), on=WEIGHTS),
        )
        priors.bind(optimizer)
        train(model, optimizer, x, y, 40, torchprior.SparsityTuner(priors, 0.5, steps=40).step)
        return priors.sparsity(), priors.penalty().item()

    model, x, y = moved(network(), *regression())
    expected = run(copy.deepcopy(model), x, y)
    torch.distributed.init_process_group(init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert run(wrap(model), x, y) == pytest.approx(expected, rel=1e-3)
    finally:
        torch.distributed.destroy_process_group()


def test_the_command_line_trains_on_the_gpu(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    for name in ("line-selection", "mlp-evidence", "mlp-group-laplace", "mlp-shrink", "mlp-sparsity"):
        config = request.config.rootpath / "configs" / f"{name}.toml"
        assert main(["train", str(config), "--device", "cuda", "--set", "training.epochs=12"]) == 0
