"""Every code block in the docs runs, and what the docs list is complete."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest

import torchprior
from torchprior.experiments import config_file
from torchprior.experiments.cli import main
from torchprior.experiments.config import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def run_command(words):
    """Commands that install, or that need the benchmark data, are only checked to name something real."""
    if words[0] == "torchprior":
        assert main(words[1:]) == 0
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    else:
        assert (ROOT / words[{"python": 1, "pip": 2}[words[0]]].partition("[")[0]).exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    for name, value in ONE_RANK.items() if page.name == "distributed.md" else ():
        monkeypatch.setenv(name, value)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "docs"}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S):
        assert language in ("python", "sh", "toml", "text")
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "toml":
            Path("docs.toml").write_text(code)
            run_command(["torchprior", "train", "docs.toml", "--set", "training.epochs=1"])
        elif language == "sh":
            for line in code.splitlines():
                run_command(shlex.split(line, comments=True))
    assert all((page.parent / target).exists() for target in re.findall(r"\]\((?!http)([^)#]+)", text))


def test_the_docs_list_every_page_name_and_config_key():
    readme, api, cli = (
        path.read_text(encoding="utf-8") for path in (PAGES[0], ROOT / "docs/api.md", ROOT / "docs/cli.md")
    )
    assert all(f"docs/{page.name}" in readme for page in PAGES[1:])
    assert all(f"`{name}" in api for name in [*torchprior.__all__, *vars(torchprior.Priors)] if name[0] != "_")
    assert all(f"`{key}`" in cli for key in config_file._keys(Config, "") if "." in key)


def test_imports_point_down_the_map_of_the_code():
    table = re.findall(r"^\| (`[a-z_/`, ]+`) \|", (ROOT / "docs/code.md").read_text().split("##")[0], re.M)
    order = re.findall(r"\w+", " ".join(table))
    for path in (ROOT / "torchprior").glob("**/*.py"):
        part = path.relative_to(ROOT / "torchprior").parts[0].removesuffix(".py")
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
        used = {name.split(".")[1] for name in names if name.startswith("torchprior.")} - {part}
        if part != "__init__":
            allowed = [] if part == "experiments" else order[order.index(part) :]
            assert used <= set(allowed), path
