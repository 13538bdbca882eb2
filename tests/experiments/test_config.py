from pathlib import Path

import pytest

from torchprior.experiments import config_file

CLEAN = """seed = 1
[data]
name = "fashion-mnist"
folder = "Données"
[training]
epochs = 100
lr = 1.0
[[priors]]
kind = "group-laplace"
strength = 2.0
"""


def read(tmp_path, text, *overrides):
    (tmp_path / "config.toml").write_bytes(text.encode())
    return config_file.read(tmp_path / "config.toml", overrides)


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("[training]", "[Training]").replace("lr", "LR").replace("fashion-mnist", "Fashion_MNIST"),
        CLEAN.replace("1.0", "1").replace("100", "1e2"),
        CLEAN.replace("[[priors]]", "[priors]").rstrip(),
    ],
)
def test_configs_as_people_save_them(tmp_path, variant):
    config = read(tmp_path, variant)
    assert config == read(tmp_path, CLEAN) and config.data.folder == "Données"
    assert config_file.as_toml(config) == config_file.as_toml(read(tmp_path, CLEAN))


def test_the_resolved_config_reads_back(tmp_path):
    config = read(tmp_path, CLEAN, r"data.folder=C:\new\table", "model.hidden=[3, 4]", "priors.scale=1e-7")
    assert read(tmp_path, config_file.as_toml(config)) == config
    assert (config.data.folder, config.model.hidden) == (r"C:\new\table", [3, 4])
    assert (config.priors[0].scale, config.priors[0].strength) == (1e-7, None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.epocs=3", "Unknown key 'training.epocs'. Did you mean 'epochs'?"),
        ("lr=0.1", "Did you mean 'training.lr'?"),
        ("prior.scale=1", "Did you mean 'priors'?"),
        ("training.epochs=2.5", "training.epochs must be a whole number, got 2.5"),
        ("training.epochs=true", "must be a whole number"),
        ("training.lr=0,1", "training.lr must be a number, got '0,1'"),
        ("training.lr=nan", "training.lr must be from"),
        ("training.epochs=1e12", "must be from 1 to 100,000"),
        ("training.lr", "--set takes key=value"),
        ("training=3", "must be a table"),
        ("data.name.x=3", "name is not a table"),
        ("model.hidden=100", "list in square brackets"),
        ("model.hidden=[10000, 10000]", "the limit is 50,000,000"),
        ("model.hidden=[0]", "model.hidden.0 must be from 1"),
        ("data.name=digit", "Did you mean 'digits'?"),
        ("data.train_size=5000", "at most 1,796"),
        ("data.name=diabetes data.train_size=50", "needs training.mse_noise"),
        ("data.name=line data.beta=[]", "data.beta"),
        ("training.epochs=100000 training.batch_size=1", "the limit is 10,000,000"),
        ("training.mse_noise=1", "has classes"),
        ("training.weight_decay=0.1", "regularised twice"),
        ("training.weight_decay=0.1 training.apply=penalty", "regularises twice"),
        ("priors.1.scale=1", "has 1 priors"),
        ("priors.0.scale=-1", "priors.0.scale must be from"),
        ("priors.dim=1", "dim is for group-laplace"),
        ("priors.kind=elastic-net", "gaussian_scale"),
        ("priors.on=*.wieght", "Did you mean '*.weight'?"),
        ("priors=[{scale=1}]", "priors.0.kind is missing"),
        ("priors=[3] priors.scale=1", "not a table"),
        ("tuner.kind=sparsity", "go together"),
        ("tuner.kind=sparsity tuner.target=0.9", "needs a sparse prior"),
        ("tuner.kind=evidence priors=[]", "no prior to tune"),
    ],
)
def test_bad_values_give_one_line_and_no_folder(cli, configs, override, message):
    parts = [override] if ", " in override else override.split()
    cli("train", configs / "mlp-gaussian.toml", *(f"--set={part}" for part in parts), fails=message)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace('"', "”").encode(), "straight quotes"),
        (CLEAN.replace("1.0", "1,0").encode(), "line 7"),
        (b"seed = 1\nSeed = 2", "given twice"),
        (b"# nothing", "is empty"),
        (b"seed = 1", "data.name is missing. Choose from diabetes"),
        ("seed =\xa01".encode(), r"in 'seed =\xa01'"),
    ],
)
def test_bad_files(cli, content, message):
    Path("bad.toml").write_bytes(content)
    cli("train", "bad.toml", fails=message)


@pytest.mark.parametrize(
    "value", ["9" * 5000, "0x" + "f" * 5000, "[" * 5000 + "]" * 5000], ids=["digits", "hex", "deep"]
)
def test_a_value_of_absurd_length_gets_a_message(cli, configs, value):
    cli("train", configs / "line.toml", "--set", f"seed={value}", fails="--set seed has a number with thousands")
    Path("long.toml").write_text(f"seed = {value}")
    cli("train", "long.toml", fails="long.toml has a number with thousands")
