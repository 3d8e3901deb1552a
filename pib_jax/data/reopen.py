"""Finds the images of a stored table again, and says how the data has changed if they are not."""

import collections
import dataclasses
import enum
import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from pib_jax.data import cache
from pib_jax.data.checks.scan import scan_listing
from pib_jax.data.dataset import Dataset, Listing, SourceFiles
from pib_jax.data.images import IMAGE_SUFFIXES
from pib_jax.data.readers.inventory import UNUSED_TABLES
from pib_jax.data.readers.rows import TableImages
from pib_jax.data.readers.text import class_key
from pib_jax.data.readers.tree import Folder, Walk
from pib_jax.data.readers.unlabelled import says_no_label
from pib_jax.data.reading import COLUMN_KEYS, Reading
from pib_jax.data.splits import divisible
from pib_jax.data.table import FACTS, new_table, with_columns
from pib_jax.errors import UserError

_NAMED_CLASSES = 3  # How many of those that came or went a message names.


class DataChangedError(UserError):
    """How the data differs from a run's."""


class Growth(enum.Enum):
    """What the data may have gained, and still count as a stored run's."""

    NONE = enum.auto()  # To train: the run must be the one that this data would give.
    UNSPLIT = enum.auto()  # Images beside those that the run divided itself.
    ANY = enum.auto()  # To use the run's own images, whatever else is there.

    def admit(self, added: Sequence[str]) -> None:
        if len(added) and self is Growth.NONE:
            raise DataChangedError(f"it has gained {len(added):,} image(s), such as {min(added)}")
        if len(added):
            logging.getLogger(__name__).warning(
                "Left out %d image(s) that came after the run. It keeps its own split.", len(added)
            )


def source_files(source: Path, listing: Listing) -> SourceFiles | None:
    """What shows later whether a reader would be given the same files."""
    if not (inventory := listing.inventory):
        return None
    base = source if source.is_dir() else source.parent
    tables = *inventory.tables, *inventory.left_out.get(UNUSED_TABLES, ())
    root, *labels = (os.path.relpath(path, base) for path in (str(listing.root), *tables))
    groups = f"{_digest_of_groups(listing)} {_digest_of_group_file(listing.reading)}"
    unlisted = {folder: len(images) for folder, images in _unlisted(listing).items()}
    digest = _digest_of_files(source, labels, listing.reading)
    return SourceFiles(root, labels, digest, groups, unlisted if source.is_dir() else None)


def _unlisted(listing: Listing) -> dict[str, list[str]]:
    """By folder, the images that no table lists, unless the folder says that they have no label."""
    found = collections.defaultdict(list)
    if listing.inventory and listing.variant != "folders":
        for path in itertools.chain(*listing.inventory.losses().values()):
            folder = Path(path.removeprefix(f"{listing.root}{os.sep}")).parent
            if path.lower().endswith(IMAGE_SUFFIXES) and not any(map(says_no_label, folder.parts)):
                found[ascii(folder.as_posix())].append(path)
    return found


def digest_of_listing(listing: Listing, workers: int) -> str:
    """Of the images, their labels, their given splits and their groups, in any order."""
    table = scan_listing(listing, workers)[0].table
    labels = listing.answers(table)
    rows = sorted(zip(table[["digest", "given_split"]].tolist(), labels, strict=True))
    return cache.digest(repr(rows) + _digest_of_groups(listing)).hex()


def _digest_of_group_file(reading: Reading) -> str:
    """Empty if there is none, or it is gone."""
    return _sha256(Path(reading.group)) if reading.group.lower().endswith(".csv") else ""


def _digest_of_groups(listing: Listing) -> str:
    """Of the sets of images that share a given group or a cell, whatever those are called."""
    paths, cells = listing.table["path"], listing.inventory.cells if listing.inventory else {}
    columns = [listing.table["given_group"].tolist()]
    columns += ([*map(one.get, paths)] for one in cells.values())
    names, sets = listing.relative_paths(listing.table), set()
    for column in columns:
        sharing = collections.defaultdict(set)
        for name, value in zip(names, column, strict=True):
            if value not in ("", None):
                sharing[value].add(name)
        sets |= {tuple(sorted(same)) for same in sharing.values() if 1 < len(same) < len(names)}
    return cache.digest(repr(sorted(sets))).hex()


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


def find(
    stored: Dataset,
    source: Path,
    reading: Reading,
    read: Callable[[], Listing],
    workers: int,
    growth: Growth,
    skips_unreadable: bool = False,
    as_known: Callable[[Listing, np.ndarray], Listing] = lambda listing, _: listing,
) -> Dataset:
    """The stored table with its images. While no file has changed, no reader is asked.

    With `skips_unreadable`, an image may have been repaired, which no file's name shows.
    `as_known` gives scanned images the digests that the run knows them by.
    """

    def scan(listing: Listing) -> Listing:
        return as_known(scan_listing(listing, workers)[0], stored.table["digest"])

    files, by_folder = stored.files, stored.variant == "folders"
    untouched = files and files.digest == _digest_of_files(source, files.label_files, reading)
    # Otherwise another table of the same images, with other labels, would pass for the run's.
    trust_paths = untouched or by_folder or growth is Growth.ANY
    in_place = _by_paths(stored, source, reading, scan) if trust_paths else None
    regrouped = files and files.groups and not files.groups.endswith(_digest_of_group_file(reading))
    if in_place and untouched and not ((skips_unreadable or regrouped) and growth is Growth.NONE):
        return in_place
    if in_place and growth is Growth.ANY:
        _check_beside(stored, read)
        return in_place
    listing = scan(listed := read())
    if in_place and by_folder and listing.variant == "folders":
        # Today's reader may leave out, or name otherwise, what the run's own took.
        dataset, is_added = in_place, _at_new_paths(stored, listing)
    else:
        dataset, is_added = _by_digests(stored, listing)
    if is_added.any() and growth is not Growth.ANY:
        _require_only_unsplit(stored, listing, listing.table[is_added])
    growth.admit(listing.relative_paths(listing.table[is_added]))
    if growth is Growth.NONE:
        _require_groups(dataset, listed)
        _require_listed(stored, listed)
    return dataset


def _by_paths(
    stored: Dataset, source: Path, reading: Reading, scan: Callable[[Listing], Listing]
) -> Dataset | None:
    """None unless each image is in its place, and as it was."""
    if not stored.files:
        return None
    listing = scan(at_stored_paths(stored, source, reading))
    same = np.array_equal(listing.table["digest"], stored.table["digest"])
    return _located(stored, listing, listing.table) if same else None


def at_stored_paths(stored: Dataset, source: Path, reading: Reading) -> Listing:
    """Whatever now lies where the table has its images."""
    root = Path()
    if stored.files:
        root = (source if source.is_dir() else source.parent) / stored.files.root
    paths = [str(root / path) for path in stored.table["path"]]
    table = new_table(paths, column=stored.table["column"], label=stored.table["label"])
    about = stored.name, stored.classes, stored.variant, TableImages(table), table, root
    return Listing(*about, reading=reading)


def _check_beside(stored: Dataset, read: Callable[[], Listing]) -> None:
    """Of images that are in their places: says what came since, and refuses other labels."""
    try:
        listing = read()
    except UserError:
        if stored.variant != "folders":  # There, an image's path is its label.
            raise
        return
    if not stored.variant == listing.variant == "folders":
        old, new = (map(class_key, one.answers(one.table)) for one in (stored, listing))
        labels = dict(zip(stored.table["path"], old, strict=True))
        for path, label in zip(listing.relative_paths(listing.table), new, strict=True):
            if labels.get(path, label) != label:
                raise DataChangedError(f"some labels have been replaced, such as {path}")
    Growth.ANY.admit(listing.table["path"][_at_new_paths(stored, listing)].tolist())


def _at_new_paths(stored: Dataset, listing: Listing) -> np.ndarray:
    known = set(stored.table["path"])
    return np.array([name not in known for name in listing.relative_paths(listing.table)], bool)


def _by_digests(stored: Dataset, listing: Listing) -> tuple[Dataset, np.ndarray]:
    """Finds each image by its digest, label and given split. Also marks the listing's others."""
    known = {name: number for number, name in enumerate(stored.classes)}
    if known.keys() - set(listing.classes) and not stored.outputs:
        require_classes(stored.classes, listing.classes)
    numbers = np.array([known.get(name, -1) for name in listing.classes])
    old, new = stored.table, with_columns(listing.table, label=numbers[listing.table["label"]])
    key = ["given_split", "digest", "answer" if stored.outputs else "label"]
    free: dict[object, collections.deque[int]] = collections.defaultdict(collections.deque)
    for index, row in enumerate(new[key].tolist()):
        free[row].append(index)
    found = np.array([free[row].popleft() if free[row] else -1 for row in old[key].tolist()])
    if len(lost := old["path"][found < 0]):
        require_sizes(_given_sizes(old, stored), _given_sizes(new, stored))
        require_present(lost.tolist(), listing.relative_paths(new))
        raise DataChangedError(f"some images or labels have been replaced, such as {lost[0]}")
    return _located(stored, listing, new[found]), ~np.isin(np.arange(len(new)), found)


def _given_sizes(table: np.ndarray, stored: Dataset) -> collections.Counter[str]:
    """Of the splits that the source fixed, and the run did not divide."""
    fixed = ~divisible(table) if stored.drawn else slice(None)
    return collections.Counter(table["given_split"][fixed].tolist())


def _require_only_unsplit(stored: Dataset, listing: Listing, added: np.ndarray) -> None:
    gained = {listing.classes[label] for label in np.unique(added["label"])}
    require_classes(stored.names, [*stored.names, *(listing.outputs or gained)])
    before = _given_sizes(stored.table, stored)
    require_sizes(before, before + _given_sizes(added, stored))


def _require_groups(dataset: Dataset, listing: Listing) -> None:
    """Without a digest of the groups, it still shows if one now joins what the run kept apart."""
    kept, first = dict(dataset.table[["path", "group"]].tolist()), dict[object, int]()
    same = all(
        first.setdefault(group, kept[path]) == kept[path]
        for path, group in listing.table[["path", "given_group"]].tolist()
        if group != "" and path in kept
    )
    digest = dataset.files.groups if dataset.files else ""
    if not (digest.startswith(_digest_of_groups(listing)) if digest else same):
        raise DataChangedError("its groups have changed")


def _require_listed(stored: Dataset, listing: Listing) -> None:
    """A new run would leave these images out too, so this is no `DataChangedError`."""
    if not stored.files or (before := stored.files.unlisted) is None:
        return
    for folder, images in _unlisted(listing).items():
        if (count := len(images) - before.get(folder, 0)) > 0:
            raise UserError(
                f"Since this run began, {Path(images[0]).parent} has gained {count:,} image(s) "
                "that no table lists. List them, or leave them out with data.exclude, and "
                "train in a new --workdir; or move them elsewhere."
            )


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
