"""Runs a C function on torch's own OpenMP threads.

A second pool would fight torch's, whose threads spin for a while after each op.
"""

import ctypes
from functools import cache
from typing import Any

import torch

GRAIN = 32768  # Below this many elements one thread is faster. It is torch's own threshold.


@cache
def _gomp_parallel() -> Any:
    # A symbol looked up through a library's handle is found in the libraries that it is linked to.
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is not None:
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        function.restype = None
    return function


def available() -> int:
    return torch.get_num_threads() if _gomp_parallel() else 1


def run(kernel: Any, job: int, threads: int) -> None:
    """Call a Numba ``cfunc`` with the address ``job`` on up to ``threads`` of the available threads, and wait."""
    _gomp_parallel()(kernel.address, job, threads, 0)
