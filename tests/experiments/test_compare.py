import json
import re
from pathlib import Path

from torchprior import GaussianPrior


def comparisons(folder):
    saved = json.loads(Path(folder, "compare.json").read_text())
    return saved["passed"], [{(w["optimizer"], w["name"]): w for w in c["ways"]} for c in saved["comparisons"]]


def test_the_built_in_comparison(cli):
    printed = cli("compare")
    assert "Gaussian(scale=0.15) = weight_decay 2.178" in printed and "selected" in printed
    assert printed.count("The coefficients of Adam, bind:") == 2
    sums = re.findall(r"\) = ([\d */^().]+) = ([\d.]+)", printed)
    assert len(sums) == 3 and all(f"{eval(terms.replace('^', '**')):.4g}" == total for terms, total in sums)
    passed, (linear, network, lasso) = comparisons("runs/compare-001")
    assert passed and Path("runs/compare-001/compare.png").stat().st_size > 10_000
    for ways in (linear, network):
        assert ways["AdamW", "weight_decay"]["difference"] > 0.01
        for optimizer in ("SGD", "Adam"):
            assert max(ways[optimizer, name]["difference"] for name in ("bind", "penalty()")) < 1e-8
            assert ways[optimizer, "bind"]["held_out_loss"] < 0.9 * ways[optimizer, "no prior"]["held_out_loss"]
    assert linear["-", "closed-form MAP"]["difference"] < 1e-6 and lasso["Adam", "bind"]["difference"] < 1e-6
    assert (
        lasso["Adam", "bind"]["zeros"]
        == lasso["-", "scikit-learn"]["zeros"]
        > lasso["Adam", "L1 in the loss"]["zeros"]
        == 0
    )


def test_a_sparse_network_from_a_config(cli, configs):
    cli("compare", configs / "mlp-laplace.toml", "--set", "training.epochs=10", "--out", "out")
    _, [ways] = comparisons("out")
    assert ways["Adam", "bind"]["zeros"] > 1000 > ways["Adam", "L1 in the loss"]["zeros"]


def test_a_broken_equivalence_fails(cli, configs, monkeypatch):
    command = "compare", configs / "linear-gaussian.toml", "--set", "training.epochs=5", "--out"
    cli(*command, "good")
    original = GaussianPrior._resolved
    monkeypatch.setattr(GaussianPrior, "_resolved", lambda *arguments: (1.001 * original(*arguments)[0], 0.0))
    assert "FAILED" in cli(*command, "bad", fails="An equivalence failed")
    assert not comparisons("bad")[0]
