"""Finds the images of a stored table again, and says how the data has changed if they are not."""

import collections
import dataclasses
import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pib_jax.data import cache
from pib_jax.data.checks.scan import scan_listing
from pib_jax.data.dataset import Dataset, Listing, SourceFiles
from pib_jax.data.readers.rows import TableImages
from pib_jax.data.readers.tree import Folder, Walk
from pib_jax.data.reading import COLUMN_KEYS, Reading
from pib_jax.data.splits import divisible
from pib_jax.data.table import FACTS, new_table, with_columns
from pib_jax.errors import UserError

_NAMED_CLASSES = 3  # How many of those that came or went a message names.


class DataChangedError(UserError):
    """The end of a sentence about how the data differs from a run's."""


def source_files(source: Path, listing: Listing) -> SourceFiles | None:
    """What shows later whether a reader would be given the same files."""
    if not listing.inventory:
        return None
    base, tables = source if source.is_dir() else source.parent, listing.inventory.tables
    root, *labels = (os.path.relpath(path, base) for path in (str(listing.root), *tables))
    return SourceFiles(root, labels, _digest_of_files(source, labels, listing.reading))


def _digest_of_files(source: Path, label_files: Sequence[str], reading: Reading) -> str:
    base, names = source.parent, [source.name]
    if source.is_dir():
        files = Folder(base := source, Walk(source, reading.exclude)).all_files()
        names = [path.removeprefix(str(source)) for path in files]
    columns = [getattr(reading, key) for key in COLUMN_KEYS]
    return cache.digest(repr([names, columns, [_sha256(base / f) for f in label_files]])).hex()


def _sha256(path: Path) -> str:
    def read() -> np.ndarray:
        with path.open("rb") as file:
            return np.array(hashlib.file_digest(file, "sha256").hexdigest())

    readable = path.is_file() and os.access(path, os.R_OK)
    return str(cache.cached(f"sha256|{cache.file_stamp(path)}", read)) if readable else ""


def from_table(stored: Dataset, source: Path, reading: Reading, workers: int) -> Dataset | None:
    """Straight from the table's paths, with no reader. None if any file is not as it was."""
    files = stored.files
    if not files or files.digest != _digest_of_files(source, files.label_files, reading):
        return None
    root = (source if source.is_dir() else source.parent) / files.root
    paths = [str(root / path) for path in stored.table["path"]]
    table = new_table(paths, column=stored.table["column"])
    about = stored.name, stored.classes, stored.variant, TableImages(table), table, root
    listing, scan = scan_listing(Listing(*about, reading=reading), workers)
    same = np.array_equal(scan.facts["digest"], stored.table["digest"])
    return _located(stored, listing, listing.table) if same else None


def from_listing(stored: Dataset, listing: Listing, workers: int) -> Dataset:
    """Finds each image by its digest, label and given split, among those that a reader lists."""
    require_classes(stored.classes, listing.classes)
    listing, _ = scan_listing(listing, workers)
    numbers = np.array([*map(stored.classes.index, listing.classes)])
    old, new = stored.table, with_columns(listing.table, label=numbers[listing.table["label"]])
    key = ["given_split", "digest", "label"]
    free: dict[object, collections.deque[int]] = collections.defaultdict(collections.deque)
    for index, row in enumerate(new[key].tolist()):
        free[row].append(index)
    found = np.array([free[row].popleft() if free[row] else -1 for row in old[key].tolist()])
    # Images may join those that were divided here, since the stored split leaves them out.
    fixed = [table[~divisible(table)] if stored.drawn else table for table in (old, new)]
    require_sizes(*(collections.Counter(table["given_split"].tolist()) for table in fixed))
    if len(lost := old["path"][found < 0]):
        require_present(lost.tolist(), listing.relative_paths(new))
        raise DataChangedError(f"some images or labels have been replaced, such as {lost[0]}")
    warn_of_added(len(new) - len(old))
    return _located(stored, listing, new[found])


def _located(stored: Dataset, listing: Listing, rows: np.ndarray) -> Dataset:
    where = {name: rows[name] for name in ("path", "record", "column", *(FACTS.names or ()))}
    table = with_columns(stored.table, **where)
    return dataclasses.replace(stored, images=listing.images, table=table, root=listing.root)


def require_classes(old: Sequence[str], new: Sequence[str]) -> None:
    changes = []
    for verb, names in (("has gained", set(new) - set(old)), ("has lost", set(old) - set(new))):
        if names:
            shown = ", ".join(map(repr, sorted(names)[:_NAMED_CLASSES]))
            more = f" and {len(names) - _NAMED_CLASSES} more" * (len(names) > _NAMED_CLASSES)
            changes.append(f"it {verb} the class{'es' * (len(names) > 1)} {shown}{more}")
    if changes:
        raise DataChangedError(", and ".join(changes))


def require_sizes(old: dict[str, int], new: dict[str, int]) -> None:
    changes = [
        f"its {split} split has {new.get(split, 0):,} images, and had {old.get(split, 0):,}"
        for split in old | new
        if old.get(split) != new.get(split)
    ]
    if changes:
        raise DataChangedError("; ".join(changes))


def require_present(wanted: Sequence[str], present: Sequence[str]) -> None:
    if gone := set(wanted) - set(present):
        raise DataChangedError(
            f"{len(gone):,} image(s) are gone or unreadable, such as {min(gone)}"
        )


def warn_of_added(count: int) -> None:
    if count:
        logging.getLogger(__name__).warning(
            "Left out %d image(s) that are not in the run's split. To use them, train in a new "
            "--workdir.",
            count,
        )
