"""A run's folder: never an earlier run's, and never holding half a file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any

from torchprior.experiments import UserError

FORMAT = 1  # of checkpoints and JSON results


def check_free(out: Path | None) -> None:
    if out is not None and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is in use, and a run never overwrites another. Choose a new --out.")


def create(out: Path | None, name: str) -> Path:
    check_free(out)
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        return out
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        try:
            (folder := Path("runs", f"{name}-{number:03}")).mkdir()
            break
        except FileExistsError:
            continue
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of ``path`` only once it is whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, results: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format": FORMAT, **results}, indent=1).encode())
