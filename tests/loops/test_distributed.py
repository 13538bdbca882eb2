"""DDP, ZeRO and FSDP2 as two gloo ranks on loopback. One pair of processes runs all the cases in ``ranks``."""

import json

import pytest

from tests.loops.launch import two_ranks
from tests.loops.ranks import CASES

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    two_ranks("tests.loops.ranks", folder, pytestconfig.rootpath)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(outcomes, case):
    for rank in outcomes:
        assert rank.get(case) == "passed", rank.get(case, "An earlier case hung or crashed.")
