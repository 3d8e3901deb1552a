"""Writes files for the user without losing one of theirs, and knows those files again.

pib_jax notes the digest of each file that it writes in a hidden `.pib_jax.json` in the output's
folder, beside an empty `.pib_jax.lock`. So it never overwrites your work:

- A file that is still as pib_jax wrote it, or is empty, is replaced.
- If a file that you asked for by name is yours or was edited, the command stops before its work.
- Any other such file stays, and the new one goes beside it, as in `paper.new.tex`.
- A file of pib_jax's that has no record, as after `cp out/* elsewhere`, is first moved to
  `kept_by_pib_jax/`.

Pages and tables name no folder of the machine that made them. The exceptions are the tables of
`predict`, `check` and `suggest`, whose paths must lead to the images.
"""

import contextlib
import enum
import hashlib
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from pib_jax import storage
from pib_jax.errors import UserError

logger = logging.getLogger(__name__)

RECORD, RECORD_FORMAT = ".pib_jax.json", 1
KEPT = "kept_by_pib_jax"
GENERATOR = '<meta name="generator" content="pib_jax">'
HEAT_MAPS, FIGURES = "heat_maps/[0-9][0-9][0-9].png", "figures/[0-9]*-*.[cp][dns][fgv]"
_LOCK = ".pib_jax.lock"
_DEEPEST = 4  # Levels of folders that hold nothing but outputs.

# The header of `pib check`'s table, however a spreadsheet has saved it again.
_CHECKED = rb"\W*path\W+label\W+split\W+group\W+left_out\W+root\b"
# A file may have no record, as after `cp folder/* elsewhere`. It is then known by its start, or by
# the file that it goes with: that one's name and a mark in it lead to the others.
_START = re.compile(
    rb".{,80}" + GENERATOR.encode() + rb"|(\xef\xbb\xbf)?(path|group),label,confidence\b"
    rb'|\{\s*"format_version": \d+,\s*"(machine|forecast)"|' + _CHECKED,
    re.DOTALL,
)
_SETS = {
    ("explanations.html", GENERATOR): f"explanations.html explanations.csv {HEAT_MAPS}",
    ("to_label.html", GENERATOR): "to_label.html to_label.csv labelled.csv",
    ("comparison.html", GENERATOR): "comparison.html changes.csv",
    ("report.html", GENERATOR): "report.html",
    ("suspects.csv", "path,label,suggested,"): "suspects.csv duplicates.csv",
    ("layers.csv", "run,layer,"): "layers.csv reference.csv robustness.csv thirds.csv thirds.tex "
    + FIGURES,
    ("model.json", '"pib_jax":'): "model.json model.onnx model.int8.onnx model.stablehlo "
    "classify.py trained.safetensors reference.png reference_input.npy reference_output.npy",
    ("suite.json", '"format_version":'): "results.csv search.csv summary.csv table.md table.tex "
    "paper.tex figures/*.png figures/*.pdf",
}
# A run's and a suite's state is ours too, but no output takes its place.
_STORED = {
    ("suite.json", '"format_version":'): "suite.json runs jobs extensions",
    ("inputs.json", '"format_version":'): "inputs.json config.json result.json images.parquet "
    "metrics.jsonl checkpoints probe.json probe.safetensors start.safetensors features.npz "
    "parent.safetensors thresholds.json failure.json extensions tensorboard wandb",
}
_SIGNS = {RECORD, KEPT, *(name for name, _ in _SETS | _STORED)}
_BELOW = "heat_maps", "figures"  # Their files are in the record of the folder above.


class _State(enum.Enum):
    FREE = enum.auto()  # Absent, empty, or as pib_jax wrote it.
    UNRECORDED = enum.auto()  # Ours, and nothing tells whether it was edited.
    EDITED = "was edited after pib_jax wrote it"
    FOREIGN = "exists, and pib_jax did not write it"


def check(folder: Path, *patterns: str) -> None:
    """Before long work: refuses if a file in `folder` that these globs match is the user's."""
    storage.check_writable(folder)
    for pattern in patterns:
        storage.check_writable((folder / pattern).parent)
        for path in sorted(folder.glob(pattern)):
            check_file(path, folder)


def check_file(path: Path, folder: Path | None = None) -> None:
    """The same for one file. `folder` has the record, if that is not the file's own folder."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file, or choose another output.")
    if _is_stream(path):
        return
    real, folder = _place(path, folder)
    storage.check_writable(real.parent)
    if (state := _state(real, folder)) in (_State.EDITED, _State.FOREIGN):
        raise UserError(f"{path} {state.value}. Move or delete it, or choose another output.")


def write(path: Path, content: str | bytes, folder: Path | None = None) -> None:
    """All or nothing. A file name's bytes that are not UTF-8 are written as escapes."""
    with text_file(path, folder) as file:
        if isinstance(content, str):
            file.write(content)
        else:
            file.buffer.write(content)


@contextlib.contextmanager
def text_file(path: Path, folder: Path | None = None) -> Iterator[TextIO]:
    """For a long table. It is put in place if the block ends without an error."""
    with contextlib.ExitStack() as stack:
        target = path
        if not (stream := _is_stream(path)):
            scratch = storage.scratch_folder(_place(path, folder)[0].parent)
            target = stack.enter_context(scratch) / storage.UNFINISHED
        with target.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        if not stream:
            put(target, path, folder)


def put(scratch: Path, path: Path, folder: Path | None = None) -> None:
    """Moves a finished file to `path`. If the user's file is there, ours goes beside it."""
    path, folder = _place(path, folder)
    digest = _digest(scratch)
    with _locked(folder):
        wanted = path
        while (state := _state(path, folder)) in (_State.EDITED, _State.FOREIGN):
            path = path.with_stem(f"{path.stem}.new")
        if path != wanted:
            logger.warning("%s is your own, so it stays. The new one is %s.", wanted, path.name)
        files = {name: one for name, one in _recorded(folder).items() if (folder / name).exists()}
        if state is _State.UNRECORDED and _digest(path) != digest:
            _set_aside(path, folder)
        # The record comes first and has both digests, so a kill leaves a file that it knows.
        before = [_digest(path)] if path.is_file() else []
        files[path.relative_to(folder).as_posix()] = sorted({digest, *before})
        _record(folder, files)
        scratch.replace(path)


def remove(folder: Path, *patterns: str) -> None:
    """What an earlier command left, and the new output lacks. The user's files stay."""
    for path in [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]:
        with _locked(folder):
            if (state := _state(path, folder)) is _State.UNRECORDED:
                _record(folder, _recorded(folder))  # The others may be known only by this one.
                _set_aside(path, folder)
            elif state is _State.FREE:
                path.unlink(missing_ok=True)


def own_entries(folder: Path) -> set[str]:
    """The names in `folder` that are pib_jax's output: files, and folders with nothing else.

    A table that stands alone, such as one of predictions, is the user's once it has been edited.
    That of `pib check` stays ours, or else it would hide every image that came after it.
    """
    entries, own = _listed(folder)
    return {one.name for one in entries if one.name in own or _holds_only_ours(one, _DEEPEST)}


def _holds_only_ours(entry: os.DirEntry[str], depth: int) -> bool:
    with contextlib.suppress(OSError):
        if depth and entry.is_dir():
            entries, own = _listed(entry.path)
            visible = [one for one in entries if not one.name.startswith(".")]
            ours = (one.name in own or _holds_only_ours(one, depth - 1) for one in visible)
            return bool(visible) and all(ours)
    return False


def _listed(folder: str | Path) -> tuple[list[os.DirEntry[str]], set[str]]:
    """A folder's entries, and the names that are ours. Most folders show no sign of any."""
    try:
        with os.scandir(folder) as found:
            entries = list(found)
    except OSError:
        return [], set()
    suspect = os.fspath(folder).endswith(_BELOW) or any(one.name in _SIGNS for one in entries)
    own = _own_names(Path(folder)) if suspect else set()
    return entries, own | {one.name for one in entries if _is_from_check(one)}


def _is_from_check(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith("images") and entry.name.endswith(".csv") and entry.is_file():
        with contextlib.suppress(OSError), Path(entry.path).open("rb") as file:
            return bool(re.match(_CHECKED, file.read(200).replace(b"\0", b"")))  # Also UTF-16.
    return False


def _own_names(folder: Path) -> set[str]:
    folder = Path(os.path.normpath(folder.absolute()))
    own = {KEPT, *_by_marks(folder, _STORED)}
    patterns = " ".join(["*.html README.md", *_SETS.values()]).split()
    for root in (folder, *[folder.parent] * (folder.name in _BELOW)):
        for name, digests in _recorded(root).items():
            with contextlib.suppress(OSError):
                here = (path := root / name).parent == folder and path.is_file()
                if here and (any(map(path.match, patterns)) or _digest(path) in digests):
                    own.add(path.name)
    return own


def _state(path: Path, folder: Path) -> _State:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return _State.FREE
    if not (path.is_file() and os.access(path, os.R_OK)):
        return _State.FOREIGN
    if digests := _recorded(folder).get(path.relative_to(folder).as_posix()):
        return _State.FREE if _digest(path) in digests else _State.EDITED
    with path.open("rb") as file:
        ours = digests is not None or _START.match(file.read(200))
    return _State.UNRECORDED if ours else _State.FOREIGN


def _recorded(folder: Path) -> dict[str, list[str]]:
    """The digests that each of our files may have. With no sound record, few are known."""
    import msgspec

    failures = UserError, msgspec.ValidationError
    with contextlib.suppress(*failures):
        if (record := storage.read_json(folder / RECORD)).get("format_version") == RECORD_FORMAT:
            return msgspec.convert(record.get("files"), dict[str, list[str]])
    files: dict[str, list[str]] = {name: [] for name in _by_marks(folder, _SETS)}
    if "model.json" in files:
        with contextlib.suppress(*failures):
            pages = storage.read_json(folder / "model.json").get("pages")
            files |= {name: [one] for name, one in msgspec.convert(pages, dict[str, str]).items()}
    return files


def _record(folder: Path, files: dict[str, list[str]]) -> None:
    with contextlib.suppress(PermissionError):  # It is another user's, as in /tmp.
        storage.write_json(folder / RECORD, {"format_version": RECORD_FORMAT, "files": files})


def _by_marks(folder: Path, sets: dict[tuple[str, str], str]) -> Iterator[str]:
    for (name, mark), patterns in sets.items():
        with contextlib.suppress(OSError):
            if (folder / name).is_file() and mark.encode() in (folder / name).read_bytes():
                for pattern in patterns.split():
                    yield from (one.relative_to(folder).as_posix() for one in folder.glob(pattern))


def _set_aside(path: Path, folder: Path) -> None:
    kept, real = folder / KEPT, folder.resolve()
    if (folder / "model.json").exists():  # An export is passed on whole, so nothing may stay in it.
        kept = real.parent / KEPT / real.name
    first = kept / path.relative_to(folder)
    others = (first.with_stem(f"{first.stem}.{number}") for number in itertools.count(2))
    if not kept.exists():
        logger.warning("Earlier output that may have been edited is moved to %s.", kept)
    first.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, next(one for one in itertools.chain([first], others) if not one.exists()))


def _place(path: Path, folder: Path | None) -> tuple[Path, Path]:
    """The file to write, and the folder of its record. A link is written through."""
    if path.is_symlink():
        return (real := Path(os.path.realpath(path))), real.parent
    return path, folder or path.parent


def _is_stream(path: Path) -> bool:
    """A pipe or a device cannot be replaced. Nor can /dev/stdout, even if it leads to a file."""
    special = path.parent.as_posix() in ("/dev", "/dev/fd", "/proc/self/fd")
    return path.exists() and not path.is_dir() and (special or not path.is_file())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(PermissionError):  # It is another user's, as in /tmp.
            stack.enter_context(FileLock(folder / _LOCK))
        yield


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
