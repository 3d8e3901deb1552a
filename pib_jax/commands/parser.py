"""Reads the command line, and finds the module of its command."""

import argparse
import sys
from pathlib import Path

import pib_jax
from pib_jax.commands import (
    check,
    compare,
    diagnose,
    evaluate,
    explain,
    export,
    imports,
    keys,
    predict,
    prepare,
    refit,
    speed,
    suggest,
    suite,
    threshold,
    train,
)
from pib_jax.errors import UserError, unknown_choice
from pib_jax.storage import local_path, refuse_url

COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "explain": explain,
    "threshold": threshold,
    "suggest": suggest,
    "compare": compare,
    "refit": refit,
    "export": export,
    "import": imports,
    "diagnose": diagnose,
    "suite": suite,
    "prepare": prepare,
    "check": check,
    "speed": speed,
    "keys": keys,
}
_NOT_PATHS = ("config", "coordinator")  # --config=folder:/photos only looks like a URL.


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="pib",
        description=pib_jax.__doc__.splitlines()[0],
        epilog="Without a command it trains: try `pib --config=demo`. See `pib COMMAND --help`.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pib_jax {pib_jax.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        about = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.register("type", Path, _filled_path)
        module.add_arguments(command)
        command.add_argument(
            "--extension",
            action="append",
            type=Path,
            metavar="FILE",
            help="a Python file of yours that adds a method, regulariser or backbone",
        )
    if not argv:
        parser.print_help(sys.stderr)
        raise SystemExit(2)
    if not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise unknown_choice("command", argv[0], COMMANDS)
    if argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"):
        argv = ["train", *argv]
    args, rest = parser.parse_known_args(argv)
    for name, value in vars(args).items():
        if name not in _NOT_PATHS:
            setattr(args, name, _local(value))
    if hasattr(args, "overrides"):
        args.overrides = rest
    elif rest:
        raise UserError(f"Unexpected argument {rest[0]!r}. See `pib {args.command} --help`.")
    return args


def _filled_path(text: str) -> Path:
    """An unset shell variable leaves an empty path, which would mean the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty; for the current folder, give '.'")
    return Path(text)


def _local(value: object) -> object:
    """Refuses a URL, and expands the ~ of --output=~/model, which a shell leaves alone."""
    if isinstance(value, list):
        return [_local(part) for part in value]
    if isinstance(value, str):
        refuse_url(value)
    return local_path(value) if isinstance(value, Path) else value
