"""One-off costs: the import, the first step with and without the compiler's cache, and models with many tensors."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from torch import nn

import torchprior

FIRST_STEP = """
import sys, time, torch
start = time.perf_counter()
import torchprior
imported = time.perf_counter() - start
model = torch.nn.Linear(300, 300, device=sys.argv[2])
optimizer = torch.optim.SGD(model.parameters())
model(model.bias).sum().backward()
optimizer.step()
start = time.perf_counter()
torchprior.attach(model, getattr(torchprior, sys.argv[1])(strength=0.1)).bind(optimizer)
optimizer.step()
model.bias.tolist()  # This waits for the device.
print(f"import {imported:.3f} s, first step {time.perf_counter() - start:.2f} s")
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
device = parser.parse_args().device

for name in ("GaussianPrior", "LaplacePrior", "GroupLaplacePrior"):
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "cached"):
            print(f"{name}, {state}: ", end="", flush=True)
            caches = dict.fromkeys(["NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"], cache)
            subprocess.run([sys.executable, "-c", FIRST_STEP, name, device], env=os.environ | caches, check=True)

for count in (1000, 10_000):
    model, start = nn.ModuleList(nn.Linear(8, 8, device=device) for _ in range(count // 2)), time.perf_counter()
    priors = torchprior.attach(model, torchprior.LaplacePrior(strength=0.1))
    times = {"attach": time.perf_counter() - start}
    for method in (priors.summary, priors.sparsity, priors.state_dict):
        start = time.perf_counter()
        method()
        times[method.__name__] = time.perf_counter() - start
    print(f"{count:,} tensors:", ", ".join(f"{name} {seconds:.3f} s" for name, seconds in times.items()))
