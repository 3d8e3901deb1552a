"""List every config key with its default."""

import argparse

from pib_jax.config.keys import KEYS, SUITE_KEYS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefix", nargs="?", default="", help="only keys that start with this")


def table(prefix: str = "") -> str:
    """In Markdown, as docs/config.md shows it."""
    lines = ["| Key | Default | Meaning | Values |", "| --- | --- | --- | --- |"]
    for name, key in (KEYS | SUITE_KEYS).items():
        if name.startswith(prefix):
            many = isinstance(key.default, tuple)
            default = ",".join(map(str, key.default)) if many else str(key.default)
            values = ", ".join(f"`{choice}`" for choice in key.choices) or key.limits
            lines.append(f"| `{name}` | {default and f'`{default}`'} | {key.help} | {values} |")
    return "\n".join(lines)


def run(args: argparse.Namespace) -> None:
    print(table(args.prefix))
