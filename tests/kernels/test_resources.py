"""Memory, threads, caches and launches."""

import gc
import os
import subprocess
import sys
import threading
import tracemalloc
from functools import cache
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from tests.problems import Idle
from torchprior import GaussianPrior, GroupLaplacePrior, LaplacePrior, attach
from torchprior.kernels import pieces
from torchprior.optim.rollback import INTERVAL

PRIORS = [GaussianPrior(strength=0.1), LaplacePrior(strength=0.1), GroupLaplacePrior(strength=0.1)]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def stepper(prior, shapes, device="cpu"):
    model = nn.ParameterList(torch.randn(shape, device=device) for shape in shapes)
    optimizer, priors = Idle(model.parameters(), {}), attach(model, prior, dataset_size=10)
    priors.bind(optimizer)
    for param in model:
        param.grad = torch.zeros_like(param)

    def step():
        torch.autograd.graph.increment_version([param.grad for param in model])
        optimizer.step()

    return model, step


def allocations(run):
    gc.collect()  # What earlier tests have left must not be freed during the count.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as found:
        run()
    return [event.nbytes() for event in found.profiler.kineto_results.events() if event.name() == "[memory]"]


@pytest.mark.parametrize(("prior", "kept"), list(zip(PRIORS, [0, 5, 5], strict=True)), ids=repr)
def test_a_step_allocates_no_tensor_and_the_state_is_small(prior, kept):
    _, step = stepper(prior, [(500, 2000)])
    assert sum(allocations(step)) <= kept * 10**6 + 500 * 4 + 200  # and a number per group, and the table
    assert not allocations(step)
    tracemalloc.start()
    step()
    assert tracemalloc.get_traced_memory()[1] < 10_000
    tracemalloc.stop()


@pytest.mark.parametrize("prior", PRIORS, ids=repr)
def test_torch_ops_make_no_model_sized_temporary(monkeypatch, prior):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", "eager")
    _, step = stepper(prior, [(500, 2000)])
    step()
    assert max(allocations(step), default=0) <= 4 * pieces.ROUND["cpu"]


@pytest.mark.parametrize("prior", PRIORS, ids=repr)
def test_in_torch_ops_a_penaltys_gradients_are_freed_as_they_are_added(monkeypatch, prior):
    def gradients():
        model.zero_grad()
        priors = attach(model, prior)
        (2 * priors.penalty()).backward()
        return priors, [priors.penalty(), *(param.grad.clone() for param in model)]

    model = nn.ParameterList(torch.randn(shape) for shape in [(600, 1000), (7, 3)] * 10)
    _, compiled = gradients()
    monkeypatch.setenv("TORCHPRIOR_BACKEND", "eager")
    priors, found = gradients()
    torch.testing.assert_close(found, compiled)
    assert max(accumulate(allocations(lambda: priors.penalty().backward()))) < 3 * model[0].nbytes


@pytest.mark.parametrize("prior", [*PRIORS[:2], torch.distributions.Cauchy(0, 1)], ids=repr)
def test_torch_ops_cover_many_tensors_at_once(monkeypatch, prior):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", "eager")

    def count(tensors):
        calls = []

        class Counter(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                calls.append(not func.is_view)
                return func(*args, **kwargs or {})

        _, step = stepper(prior, [(3, 3)] * tensors)
        step()
        with Counter():
            step()
        return sum(calls)

    assert count(200) == count(5)


def test_tensor_values_layouts_and_float64_stay_compiled():
    model = nn.Conv2d(3, 4, 2).double().to(memory_format=torch.channels_last)
    priors = attach(model, LaplacePrior(strength=torch.rand(1), loc=model.state_dict()))
    priors.penalty()
    assert [type(job.batch).__name__ for job in priors._penalty._plan.jobs] == ["NumbaBatch"]


def test_kernels_bump_the_version_of_what_they_write():
    model, step = stepper(PRIORS[1], [(3, 3)])
    before = model[0]._version, model[0].grad._version
    step()
    assert model[0]._version > before[0] and model[0].grad._version > before[1] + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradient_memory_is_reused_only_once_it_is_free(dtype):
    model = nn.ParameterList([torch.randn(1100, 1000, dtype=dtype).T])
    priors = attach(model, GaussianPrior(strength=1))

    def gradient(factor):
        return torch.autograd.grad(factor * priors.penalty(), model[0])[0]

    view = gradient(2)[3:5].detach()
    second = gradient(3)
    address = second.data_ptr()
    assert torch.equal(view, 2 * model[0][3:5]) and torch.equal(second, 3 * model[0])
    del second
    assert gradient(4).data_ptr() == address


def test_penalty_from_several_threads():
    priors = attach(nn.ParameterList([torch.randn(300, 300)]), PRIORS[1])
    expected, found = priors.penalty().item(), []
    threads = [threading.Thread(target=lambda: found.extend(priors.penalty().item() for _ in range(200))) for _ in "ab"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert found == pytest.approx([expected] * 400)


def run(code, **environment):
    environment = {name: value for name, value in (os.environ | environment).items() if value is not None}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


PENALTY = """
import os, torch, torchprior
model = torch.nn.ParameterList([torch.ones(1000, 1000)])
priors = torchprior.attach(model, torchprior.GaussianPrior(strength=2))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kernels_use_torchs_threads_and_survive_a_fork():
    code = """
def threads(): return len(os.listdir("/proc/self/task"))
priors.penalty()
for count in (1, 3):
    torch.set_num_threads(count)
    model[0].detach().mul(1)
    before = threads()
    print(priors.penalty().item(), threads() - before)
class Data(list):
    def __getitem__(self, index): return priors.penalty().item()
print(*(x.item() for x in torch.utils.data.DataLoader(Data([0, 0]), num_workers=1, multiprocessing_context="fork")))
print(priors.penalty().item())
"""
    assert list(map(float, run(PENALTY + code))) == [1e6, 0, 1e6, 0, 1e6, 1e6, 1e6]


def test_no_writable_cache_and_no_compiler():
    # This locator declines every file that is not a notebook cell, as all locators do on a read-only system.
    environment = {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator", "PATH": ""}
    assert run(PENALTY + "print(priors.penalty().item())", **environment) == ["1000000.0"]


@pytest.mark.parametrize(("suffix", "kept"), [("nbi", 0), ("nbc", 0), ("nbc", 100)])
def test_a_damaged_cache_is_written_anew(monkeypatch, tmp_path, suffix, kept):
    from torchprior.kernels import cpu

    def penalty():
        monkeypatch.setattr(cpu, "_kernel", cache(cpu._kernel.__wrapped__))  # as in a new process
        return attach(nn.ParameterList([torch.ones(3)]), GaussianPrior(strength=2)).penalty()

    monkeypatch.setattr(cpu.numba.config, "CACHE_DIR", str(tmp_path))
    penalty()
    [path] = tmp_path.glob(f"**/*.{suffix}")
    path.write_bytes(path.read_bytes()[:kept])
    assert penalty() == 3 and path.stat().st_size > kept


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", "numpy")
    with pytest.raises(ValueError, match="'eager', 'triton' or unset"):
        attach(nn.Linear(1, 1), PRIORS[0]).penalty()


def test_the_triton_kernels_move_128_bits_at_a_time(tmp_path):
    """Each op has as many wide loads and stores as a thread's share of its floating-point tensors fills."""
    pytest.importorskip("triton")
    code = r"""
import re, torch
from torchprior.kernels import batch, cuda

for architecture, dtype in [(80, torch.float32), (90, torch.bfloat16)]:
    for grouped, op in [(False, op) for op in batch.Op] + [(True, batch.Op.STEER)]:
        ptx = cuda.Kind(dtype, grouped, False).compile(op, architecture).asm["ptx"]
        print(*(len(re.findall(access + r"\.global\S*(?:v4\.\w32|v2\.\w64)", ptx)) for access in ("ld", "st")))
"""
    counts = iter(map(int, run(code, TRITON_INTERPRET=None, TRITON_CACHE_DIR=str(tmp_path))))
    for real in (4, 2):
        w = loc = grad = real  # bytes
        l1 = l2 = pull = 4
        for read, written in [
            (w + loc + l1 + l2, 0),
            (w + loc + l1 + l2, grad),
            (w + loc + l2 + grad, grad),
            (w + loc + l1 + l2 + grad + pull, grad + pull),
            (w + loc + l1, w),
            (2 * (w + grad + pull), grad + pull),
        ]:
            assert (next(counts), next(counts)) == (8 * read // 16, 8 * written // 16)  # 8 weights for each thread


@needs_gpu
@pytest.mark.parametrize("back_end", ["triton", "eager"])
@pytest.mark.parametrize("prior", [*PRIORS, GroupLaplacePrior(strength=0.1, groups=torch.arange(30) // 4)])
def test_a_gpu_step_does_not_wait_for_the_device(monkeypatch, back_end, prior):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", back_end)
    model, step = stepper(prior, [(30, 30)] * 20, "cuda")
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(INTERVAL):
            model[0].grad = torch.ones_like(model[0])  # at another address
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        step()


@needs_gpu
@pytest.mark.parametrize(("prior", "launches"), [(PRIORS[0], 1), (PRIORS[1], 2), (PRIORS[2], 2)], ids=repr)
def test_triton_launches_once_before_and_once_after(monkeypatch, prior, launches):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", "triton")
    _, step = stepper(prior, [(30, 30)] * 300, "cuda")
    step()
    with profile(activities=[ProfilerActivity.CUDA]) as found:
        step()
        torch.cuda.synchronize()
    assert sum(event.name == "_kernel" for event in found.events()) == launches
