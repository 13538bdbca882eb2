import pytest

from torchprior.experiments.cli import main


@pytest.fixture
def configs(pytestconfig):
    return pytestconfig.rootpath / "configs"


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the command line in an empty folder. With ``fails``, expect one line of error that holds that text."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=None):
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        if fails is None:
            assert (status, err) == (0, "")
        else:
            assert status != 0 and err.count("\n") == 1 and fails in err, err
        return out

    return run
