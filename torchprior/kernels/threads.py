"""Runs a C function on torch's own OpenMP threads.

A second pool would fight torch's, whose threads spin for a while after each op.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

GRAIN = 32768  # Below this many elements one thread is faster. It is torch's own threshold.


@cache
def _gomp_parallel() -> Callable[..., None] | None:
    # A symbol looked up through a library's handle is found in the libraries that it is linked to.
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is not None:
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        function.restype = None
    return function


def threads_for(size: int) -> int:
    return torch.get_num_threads() if size >= GRAIN and _gomp_parallel() else 1


def run(kernel: Any, job: int, threads: int) -> None:
    """Call a Numba ``cfunc`` with the address ``job`` on up to ``threads`` threads, and wait for them."""
    if threads > 1 and (parallel := _gomp_parallel()):
        parallel(kernel.address, job, threads, 0)
    else:
        kernel.ctypes(job)
