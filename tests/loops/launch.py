"""Runs a module as two gloo ranks on loopback."""

import os
import subprocess
import sys


def two_ranks(module, folder, root):
    """Give each its rank and ``folder`` as arguments, and return their exit codes."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, "-m", module, rank, folder], env=environment, cwd=root) for rank in "01"]
    try:
        return [process.wait(timeout=400) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
