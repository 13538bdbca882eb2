"""Reads configs from TOML and ``--set``, checks them against their dataclasses, and writes them back."""

import dataclasses
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from torchprior.experiments import UserError, suggestion
from torchprior.experiments.config import Config

MAX_LIST = 1000
_NAMES = {int: "a whole number", float: "a number", str: "text in quotes"}
_RIVALS = {"scale": "strength", "gaussian_scale": "gaussian_strength"}
_RIVALS |= {second: first for first, second in _RIVALS.items()}


def read(path: Path, overrides: Sequence[str] = ()) -> Config:
    try:
        return parse(path.read_text(encoding="utf-8-sig"), path, overrides)
    except FileNotFoundError:
        nearby = sorted(map(str, {*path.parent.glob("*.toml"), *Path("configs").glob("*.toml")}))
        raise UserError(f"There is no file {path}. {suggestion(str(path), nearby) if nearby else ''}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None


def parse(text: str, path: Path, overrides: Sequence[str] = ()) -> Config:
    try:
        table = _loaded(text, str(path))
    except tomllib.TOMLDecodeError as error:
        # The line is shown in ASCII, so that curly quotes and odd spaces stand out.
        found = re.search(r"at line (\d+)", str(error))
        line = " in " + ascii(text.split("\n")[int(found[1]) - 1][:80]) if found else ""
        raise UserError(
            f'{path} is not valid TOML: {error}{line}. Write numbers as 0.5, and text in straight quotes, as "a/b".'
        ) from None
    if not table:
        raise UserError(f"{path} is empty. A config names at least its [data].")
    table.setdefault("data", {})
    if isinstance(table.get("priors"), dict):  # [priors] for [[priors]]
        table["priors"] = [table["priors"]]
    for override in overrides:
        _override(table, override)
    return _convert(table, Config, "")


def _loaded(text: str, source: str) -> Any:
    try:
        table = _lowered(tomllib.loads(text))
        json.dumps(table, default=str)  # This fails on a number that is too long to show in a message.
    except tomllib.TOMLDecodeError:
        raise
    except (ValueError, RecursionError):
        raise UserError(f"{source} has a number with thousands of digits, or as many brackets. Shorten it.") from None
    return table


def _lowered(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_lowered, value))
    if not isinstance(value, dict):
        return value
    table: dict[str, Any] = {}
    for key, item in value.items():
        if key.lower() in table:
            raise UserError(f"{key!r} is given twice, in different letter cases. Keep one.")
        table[key.lower()] = _lowered(item)
    return table


def _override(table: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (equals and key and text):
        raise UserError(f"--set takes key=value, such as training.lr=0.1, got {override!r}.")
    try:
        value = _loaded(f"value = {text}", f"--set {key}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # The shell has removed the quotes.
    *path, last = key.lower().split(".")
    if path[:1] == ["priors"]:
        priors = table.setdefault("priors", [{}])
        count = len(priors) if isinstance(priors, list) else 0
        index = "0" if path == ["priors"] and count == 1 else ".".join(path[1:])
        if index not in map(str, range(count)):
            raise UserError(f"The config has {count} priors. Number them from 0, as in priors.0.{last}.")
        table, path = {"the prior": priors[int(index)]}, ["the prior"]
    for part in path:
        table = table.setdefault(part, {})
        if not isinstance(table, dict):
            raise UserError(f"Cannot set {key}, because {part} is not a table.")
    table.pop(_RIVALS.get(last, ""), None)
    table[last] = value


def _convert(value: Any, kind: Any, key: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Union:
        return _convert(value, arguments[0], key)
    if origin is Annotated:
        number, (low, high) = _convert(value, arguments[0], key), arguments[1]
        if not low <= number <= high:
            raise UserError(f"{key} must be from {low:,.10g} to {high:,.10g}, got {value}.")
        return number
    if origin is Literal:
        name = _convert(value, str, key).strip().lower().replace("_", "-")
        if name not in arguments:
            raise UserError(f"{key} cannot be {value!r}. {suggestion(name, arguments)}")
        return name
    if origin is list:
        if not isinstance(value, list):
            raise UserError(f"{key} must be a list in square brackets, got {value!r}.")
        if len(value) > MAX_LIST:
            raise UserError(f"{key} has {len(value):,} entries, and the limit is {MAX_LIST:,}.")
        return [_convert(item, arguments[0], f"{key}.{index}") for index, item in enumerate(value)]
    if dataclasses.is_dataclass(kind):
        return _table(value, kind, key)
    if type(value) is kind or (kind is float and type(value) is int):
        return float(value) if kind is float and abs(value) < 1e300 else value
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    raise UserError(f"{key} must be {_NAMES[kind]}, got {value!r}.")


def _table(value: Any, kind: Any, key: str) -> Any:
    if not isinstance(value, dict):
        raise UserError(f"{key} must be a table of keys under a heading, got {value!r}.")
    fields, prefix = {field.name: field for field in dataclasses.fields(kind)}, f"{key}." if key else ""
    for name in value:
        if name not in fields:
            misplaced = [known for known in _keys(Config, "") if known.rpartition(".")[2] == name]
            hint = f"Did you mean {misplaced[0]!r}?" if misplaced else suggestion(name, fields)
            raise UserError(f"Unknown key {prefix + name!r}. {hint}")
    for name, field in fields.items():
        if name not in value and field.default is field.default_factory:
            raise UserError(f"{prefix}{name} is missing. {suggestion('', get_args(field.type))}")
    return kind(**{name: _convert(item, fields[name].type, prefix + name) for name, item in value.items()})


def _keys(kind: Any, prefix: str) -> Iterator[str]:
    kind = get_args(kind)[0] if get_origin(kind) is list else kind
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield prefix + field.name
        yield from _keys(field.type, f"{prefix}{field.name}.")


def as_toml(config: Config) -> str:
    """Return the config with every default filled in."""
    table = dataclasses.asdict(config)
    sections = [("", {"seed": table.pop("seed")}), *(("\n[[priors]]", prior) for prior in table.pop("priors"))]
    lines = []
    for heading, keys in [*sections, *((f"\n[{name}]", keys) for name, keys in table.items())]:
        lines += [heading, *(f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in keys.items() if v is not None)]
    return "\n".join(lines[1:]) + "\n"
