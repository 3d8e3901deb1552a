"""Which paths pib_jax takes, where it keeps its caches, and how it writes files safely."""

import contextlib
import json
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from pib_jax.errors import UserError

Record = TypeVar("Record")

# pathlib turns gs://bucket into gs:/bucket, so one slash counts. One letter is a Windows drive.
_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+):[/\\]{1,2}(?P<rest>.*)", re.DOTALL)
_LONGEST_NAME = 255  # Of a file or folder: in bytes on Linux, and in characters elsewhere.
_SCRATCH, _SCRATCH_LOCK, UNFINISHED = ".partial-", ".lock", "unfinished"


def refuse_url(path: str | os.PathLike[str], what: str = "") -> None:
    """A URL would otherwise become a local folder named `gs:`. `what` says where it was given."""
    if url := _URL.fullmatch(os.fspath(path)):
        raise UserError(
            f"{what}{': ' if what else ''}{url['scheme']}://{url['rest']} is a URL, and pib_jax "
            "takes only local paths. Copy the files, or mount the bucket (as with gcsfuse), and "
            "give the local path."
        )


def local_path(path: str | os.PathLike[str], what: str = "") -> Path:
    """A path that the user gave, with its `~` expanded. A URL is refused."""
    refuse_url(path, what)
    for name in Path(path).parts:
        if len(os.fsencode(name) if sys.platform == "linux" else name) > _LONGEST_NAME:
            raise UserError(f"The name {name[:40]}... is over {_LONGEST_NAME} bytes. Shorten it.")
    return Path(os.path.expanduser(path))  # noqa: PTH111, as pathlib's raises with no such home.


def moved_along(path: str, before: str | Path, now: Path) -> str:
    """A folder has gone from `before` to `now`. If `path` went with it, this is its new place."""
    exists = os.path.exists  # Unlike pathlib's, it never raises.
    if not (Path(path).is_absolute() and Path(before).is_absolute()) or exists(path):
        return path
    beside = os.path.normpath(now.absolute() / os.path.relpath(path, before))
    return beside if exists(beside) else path


def require_plain_path(folder: Path, read_only: bool = False) -> None:
    """For a folder that holds checkpoints: Orbax takes some paths for others, or for patterns."""
    path = os.fsencode(folder.resolve().as_posix())
    shown = path.decode(errors="backslashreplace")
    if path.decode(errors="ignore").encode() != path:
        fault = "is not UTF-8"
    elif found := re.search(
        r"\\|(gs|s3):/|\.__lock/" + r"|\[[^/]+\]" * (not read_only), f"{shown}/"
    ):
        fault = f"has {found[0].rstrip('/')} in it"
    else:
        return
    remedy = "Move the run to another folder" if read_only else "Choose another --workdir"
    raise UserError(f"The path {shown} {fault}, so checkpoints cannot be kept there. {remedy}.")


def cache_dir(name: str) -> Path:
    """A folder under `$PIB_CACHE_DIR` (default `~/.cache/pib_jax`). It may not exist yet."""
    root = (
        os.environ.get("PIB_CACHE_DIR")
        or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/pib_jax"
    )
    if (path := local_path(root, "The cache")).parts[:1] == ("~",):
        raise UserError(
            "This user has no home folder. Set PIB_CACHE_DIR to a folder for the cache."
        )
    return path / name


@contextlib.contextmanager
def scratch_folder(parent: Path, names: Collection[str] = ()) -> Iterator[Path]:
    """A folder in `parent` for files of these names, until they are whole.

    It is locked while in use, so that a later call can tell and remove what a killed process left.
    """
    from filelock import FileLock

    for old in parent.glob(f"{_SCRATCH}*/"):
        with contextlib.suppress(OSError):  # Which includes a lock that is held.
            held = {file.name for file in old.iterdir()} - {_SCRATCH_LOCK}
            # A folder that is new and empty may be just about to be locked.
            if held <= {*names, UNFINISHED} and (held or time.time() - old.stat().st_mtime > 60):
                with FileLock(old / _SCRATCH_LOCK, timeout=0):
                    shutil.rmtree(old, ignore_errors=True)
    scratch = parent / _scratch_name()
    try:
        with FileLock(scratch / _SCRATCH_LOCK):  # It makes the folders.
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a scratch file that replaces `path` only if the block ends without an error."""
    with scratch_folder(path.parent) as scratch:
        yield scratch / UNFINISHED
        (scratch / UNFINISHED).replace(path)


def _scratch_name() -> str:
    return _SCRATCH + uuid.uuid4().hex[:8]


def check_writable(folder: Path) -> None:
    """Refuses a folder that can be neither written in nor made."""
    nearest = next(p for p in (folder.absolute(), *folder.absolute().parents) if p.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"Cannot write in {folder}: {nearest} is not a writable folder.")


def write_text(path: Path, text: str) -> None:
    """All or nothing. A file name's bytes that are not UTF-8 are written as escapes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(_scratch_name())  # It lives for an instant, so it needs no lock.
    try:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object in UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_record(path: Path, kind: type[Record], newest: int, remedy: str) -> Record:
    check_format(path, record := read_json(path), newest)
    return typed(path, record, kind, remedy)


def typed(path: Path, record: dict[str, Any], kind: type[Record], remedy: str) -> Record:
    """Refuses a record of ours that lacks the fields of the TypedDict `kind`."""
    import msgspec

    try:
        msgspec.convert(record, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}") from None
    return cast(Record, record)


def check_format(path: Path, record: dict[str, Any], newest: int) -> None:
    """Refuses a stored record whose `format_version` this release does not know."""
    version = record.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so pib_jax did not write it.")
    if version > newest:
        raise UserError(
            f"{path} has format {version}, and this release reads up to {newest}. Upgrade pib_jax."
        )
