"""DDP, ZeRO and FSDP2 as two gloo ranks on loopback. One pair of processes runs all the cases in ``ranks``."""

import json
import os
import subprocess
import sys

import pytest

from tests.loops.ranks import CASES

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.loops.ranks"]
    ranks = [subprocess.Popen([*command, rank, folder], env=environment, cwd=pytestconfig.rootpath) for rank in "01"]
    try:
        for process in ranks:
            process.wait(timeout=400)
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(outcomes, case):
    for rank in outcomes:
        assert rank.get(case) == "passed", rank.get(case, "An earlier case hung or crashed.")
