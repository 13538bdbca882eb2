import runpy

import pytest


@pytest.fixture
def run(pytestconfig):
    return lambda name: runpy.run_path(str(pytestconfig.rootpath / "scripts" / name))


def test_linear(run):
    assert run("linear.py")["difference"] < 1e-5


def test_mlp(run):
    assert run("mlp.py")["difference"] < 1e-10


def test_lasso(run):
    assert run("lasso.py")["kept"] == [4, 17, 30]


def test_sparse_mlp(run):
    found = run("sparse_mlp.py")
    assert found["priors"].sparsity() == pytest.approx(0.9) and found["accuracy"] > 0.94


def test_finetune(run):
    try:
        results = run("finetune.py")["results"]
    except OSError as error:
        pytest.skip(f"The pretrained model could not be downloaded: {error}")
    assert results[10.0][0] < results[0.0][0] / 3 and results[10.0][1] > 0.9


def test_one_weight(run):
    assert run("one_weight.py")["modes"] == pytest.approx([0.5 / 2, 0], abs=1e-6)  # ridge, and the soft threshold


def test_smaller_cnn(run):
    found = run("smaller_cnn.py")
    assert found["small"][3].weight.numel() < found["model"][3].weight.numel() / 3 and found["accuracy"] > 0.96
