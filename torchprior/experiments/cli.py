"""The ``torchprior`` command."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

import torchprior
from torchprior.experiments import UserError, config_file, suggestion

_COMMANDS = {
    "compare": "Show that weight decay is a Gaussian prior, and that a bound Laplace prior is the lasso.",
    "train": "Train an example model under the priors in a TOML file.",
}
_OPTIONS = ("--set", "--device", "--out", "--resume", "--help", "--version")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if found := re.search(r"invalid choice: '(.*?)'", message):
            message = f"There is no command {found[1]!r}. {suggestion(found[1], _COMMANDS)}"
        elif found := re.search(r"unrecognized arguments: (-[^\s=]+)", message):
            hint = "It is for another command." if found[1] in _OPTIONS else suggestion(found[1], _OPTIONS)
            message = f"{found[1]} is not an option here. {hint}"
        elif found := re.search(r"unrecognized arguments: (\S+=\S+)", message):
            message = f"Each override needs its own --set, as in --set {found[1]}."
        else:
            message = f"{message}. See {self.prog} --help."
        raise UserError(message)


def _parser() -> _Parser:
    parser = _Parser(prog="torchprior", description=torchprior.__doc__)
    parser.add_argument("--version", action="version", version=f"torchprior {torchprior.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{compare,train}")
    for name, description in _COMMANDS.items():
        command = commands.add_parser(name, help=description, description=description)
        command.add_argument("config", nargs="?", type=Path, metavar="CONFIG", help="a TOML file")
        command.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="override a key, as in training.lr=0.1"
        )
        command.add_argument("--device", default="cpu", help="cpu (the default), cuda, cuda:1, ...")
        command.add_argument("--out", type=Path, help="a new folder for the results (default: a new one in runs/)")
        if name == "train":
            command.add_argument(
                "--resume", nargs="?", const="", metavar="FOLDER", help="go on with the run in FOLDER, or in --out"
            )
    return parser


def _device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name.lower()).item()
    except Exception as error:  # Each missing back end fails in its own way.
        reason = str(error).splitlines()[0].split(". ")[0][:100]
        raise UserError(f"Cannot use --device {name} ({reason}). Try --device cpu.") from None
    return torch.device(name.lower())


def _run(args: argparse.Namespace) -> None:
    if args.set and args.config is None:
        raise UserError("--set changes a CONFIG, and none was given.")
    config = None if args.config is None else config_file.read(args.config, args.set)
    device = _device(args.device)
    from torchprior.experiments import compare, train  # They take a second to import.

    if args.command == "compare":
        compare.run(config, args.out, device)
    elif args.resume is not None:
        if len(named := {Path(folder) for folder in (args.resume, args.out) if folder}) != 1:
            raise UserError("--resume needs the one folder of the run, as in --resume runs/mlp-gaussian-001.")
        train.resume(named.pop(), config, device)
    elif config is None:
        raise UserError("train needs a CONFIG, such as configs/mlp-gaussian.toml, or --resume FOLDER.")
    else:
        train.start(config, args.config.stem, args.out, device)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _run(_parser().parse_args(arguments))
    except (UserError, OSError) as error:
        print("torchprior: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"torchprior: interrupted. {interrupt}".strip(), file=sys.stderr)
        return 130
    return 0
