"""Reads the command line, and finds the module of its command.

`pib` and `python -m pib_jax.main` are the same program. Without a command, it trains. Flags are
spelt with underscores, and hyphens work in their place.

Results go to standard output, and progress and errors to standard error. The exit status is 0 on
success, 2 for a mistake in the input, and 1 for any other failure.

Every path must be local. A URL such as `gs://bucket/run` is refused before any work starts, so copy
the files or mount the bucket. An `--output` file may also be a pipe, `/dev/stdout` or a symbolic
link.
"""

import argparse
import re
import sys
import textwrap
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
    "check": check,
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "explain": explain,
    "threshold": threshold,
    "export": export,
    "suggest": suggest,
    "compare": compare,
    "refit": refit,
    "prepare": prepare,
    "suite": suite,
    "diagnose": diagnose,
    "import": imports,
    "speed": speed,
    "keys": keys,
}
_NOT_PATHS = ("config", "coordinator")  # --config=folder:/photos only looks like a URL.


class _Paragraphs(argparse.HelpFormatter):
    """Wraps each paragraph of a description by itself."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n\n".join(textwrap.fill(part, width) for part in text.split("\n\n"))


def build() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pib",
        description=pib_jax.__doc__.splitlines()[0],
        epilog="Without a command it trains: try `pib --config=demo`. See `pib COMMAND --help`.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pib_jax {pib_jax.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        about = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=about.splitlines()[0],
            description=about,
            formatter_class=_Paragraphs,
            allow_abbrev=False,
        )
        command.register("type", Path, _filled_path)
        module.add_arguments(command)
        command.add_argument(
            "--extension",
            action="append",
            type=Path,
            metavar="FILE",
            help="a Python file of yours that adds a method, regulariser or backbone",
        )
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    parser, argv = build(), _with_underscores(argv)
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
        hint = "Put a path with spaces in quotes. " * (not rest[0].startswith("-"))
        raise UserError(f"Unexpected argument {rest[0]!r}. {hint}See `pib {args.command} --help`.")
    return args


def _with_underscores(argv: list[str]) -> list[str]:
    """`--dry-run` means `--dry_run`. A flag's value, and all that follows `--`, stay as typed."""
    end, name = [*argv, "--"].index("--"), re.compile(r"(?<=^--)[\w.-]+(?==|$)")
    flags = [name.sub(lambda found: found[0].replace("-", "_"), word) for word in argv[:end]]
    return flags + argv[end:]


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
