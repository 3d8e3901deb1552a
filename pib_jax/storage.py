"""Where pib_jax keeps its caches, and how it writes files that a kill must not tear."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pib_jax.errors import UserError


def cache_dir(name: str) -> Path:
    """A folder under `$PIB_CACHE_DIR` (default `~/.cache/pib_jax`). It may not exist yet."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PIB_CACHE_DIR") or home / "pib_jax").expanduser() / name


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a scratch file that replaces `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_writable(folder: Path) -> None:
    """Refuses a folder that can be neither written in nor made."""
    nearest = next(p for p in (folder.absolute(), *folder.absolute().parents) if p.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"Cannot write in {folder}: {nearest} is not a writable folder.")


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object in UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def check_format(path: Path, record: dict[str, Any], newest: int) -> None:
    """Refuses a stored record whose `format_version` this release does not know."""
    version = record.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so pib_jax did not write it.")
    if version > newest:
        raise UserError(
            f"{path} has format {version}, and this release reads up to {newest}. Upgrade pib_jax."
        )
