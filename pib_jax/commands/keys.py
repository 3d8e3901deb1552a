"""List the config keys with their defaults, the common ones first."""

import argparse
from collections.abc import Iterable

from pib_jax.config.keys import COMMON, KEYS, SUITE_KEYS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefix", nargs="?", default="", help="only keys that start with this")


def table(names: Iterable[str]) -> str:
    """In Markdown."""
    lines = ["| Key | Default | Meaning | Values |", "| --- | --- | --- | --- |"]
    for name in names:
        key = KEYS.get(name) or SUITE_KEYS[name]
        many = isinstance(key.default, tuple)
        default = ",".join(map(str, key.default)) if many else str(key.default)
        values = ", ".join(f"`{choice}`" for choice in key.choices) or key.limits
        lines.append(f"| `{name}` | {default and f'`{default}`'} | {key.help} | {values} |")
    return "\n".join(lines)


def run(args: argparse.Namespace) -> None:
    names = dict.fromkeys([*COMMON, *KEYS, *SUITE_KEYS])
    print(table(name for name in names if name.startswith(args.prefix)))
