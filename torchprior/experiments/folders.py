"""A run's folder: never an earlier run's, and never holding half a file."""

import io
import json
import os
from collections.abc import Callable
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


class WriteError(UserError):
    """A file could not be written, as on a full disk. Any earlier one of that name is still whole."""


def write(path: Path, save: Callable[[IO[bytes]], Any]) -> None:
    """Have ``save`` fill a file, which takes the place of ``path`` only once it is whole."""
    contents = io.BytesIO()  # Given the file itself, torch.save would hide the cause of a failure.
    save(contents)
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(contents.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write(path, lambda file: file.write(text.encode()))


def write_json(path: Path, results: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **results}, indent=1))
