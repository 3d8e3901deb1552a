"""Tells how a user's folder or file is laid out, reads it, and accounts for every file."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pib_jax.data.accounts import TABLE_SUFFIXES, UNLABELLED_TABLES, UNUSED_TABLES, Account
from pib_jax.data.dataset import UNSPLIT, Listing
from pib_jax.data.images import is_image_file
from pib_jax.data.reading import COLUMN_KEYS, FOLDERS, Reading, collecting_remarks, remark
from pib_jax.data.sources import first_edition, folders, lists, packed, tables, tfds
from pib_jax.data.sources.manifest import (
    Manifest,
    NoImagesError,
    listing_of_manifests,
    open_manifest,
)
from pib_jax.data.sources.paths import ImageIndex, PathFinder
from pib_jax.data.sources.text import (
    class_key,
    names_no_class,
    split_files,
    split_in_name,
    split_name,
    words_of,
)
from pib_jax.data.sources.vpt_json import read_vpt_json
from pib_jax.data.tree import Folder, Walk
from pib_jax.errors import UserError

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".rar", ".7z")
_DEEPEST_TABLE = 2  # As in default/train/0000.parquet.


def read_path(path: Path, reading: Reading) -> Listing:
    is_folder = path.is_dir()
    # A table in labels/ has its images in a folder beside that one.
    apart = (
        not is_folder and names_no_class([path.parent.name]) and not split_in_name(path.parent.name)
    )
    place = path if is_folder else path.parent
    if apart and not Folder(place).has_images():
        place = place.parent
    root = Folder(place, Walk(place, reading.exclude))
    with collecting_remarks() as remarks:
        if not is_folder:
            listing = _read_file(path, root, reading)
        elif reading.first_edition:
            listing = first_edition.read_folder(path, reading)
        else:
            listing = _read_folder(root, reading)
    if reading.first_edition:
        return dataclasses.replace(listing, account=None)
    if listing.variant != "manifest":
        reading.refuse_unused(f"{path}, where no table gives the labels", *COLUMN_KEYS)
    if listing.variant not in ("manifest", "folders"):
        reading.refuse_unused(f"{path}, which is neither class folders nor a table", "exclude")
    if listing.account:
        images = [s.name(i) for s in listing.splits.values() for i in range(len(s))]
        # A table's own folder may hold anything, so only those of its images are accounted for.
        places = () if is_folder else dict.fromkeys(map(os.path.dirname, images))
        theirs = (Folder(Path(place), root.walk) for place in places if Path(place).is_dir())
        listing.account.settle([root] if is_folder else theirs, images, whole=is_folder)
        listing.account.remarks += remarks
    return listing


def _read_file(path: Path, root: Folder, reading: Reading) -> Listing:
    name = path.name.lower()
    if name.endswith(packed.SUFFIX):
        return packed.read_packed(path)
    if name.endswith(_ARCHIVES):
        raise UserError(f"{path} is an archive. Unpack it, and give the folder.")
    if is_image_file(path):
        raise UserError(f"{path} is one image. Give a folder of class folders, or a CSV manifest.")
    files = {UNSPLIT: path}
    if name.endswith(".json") and not tables.is_json_table(path):
        return _with_lists(read_vpt_json(files, path.parent), files)
    if name.endswith((".txt", ".lst", ".list")) and not tables.has_header(path, reading):
        return _with_lists(lists.read_lists(files, path.parent), files)
    index = ImageIndex(root)
    manifest = open_manifest(path, UNSPLIT, index, reading)
    return listing_of_manifests([manifest], path.stem, index, reading, path.parent)


def _with_lists(listing: Listing, files: dict[str, Path]) -> Listing:
    used = list(map(str, files.values()))
    names = PathFinder(Path(used[0]).parent)("classes.txt")
    used += [names] * (listing.variant != "vpt-json" and Path(names).is_file())
    how = f"lists of paths and labels: {', '.join(Path(path).name for path in used)}"
    return dataclasses.replace(listing, account=Account([how], used))


def _read_folder(root: Folder, reading: Reading) -> Listing:
    if tfds.is_build(root.path):
        return tfds.read_any(root.path, root.path.parent.name)
    has_classes = len(root.folders) > 1
    mappings = split_files(root.path, (".json",))
    # A lone test.txt beside class folders is more likely a note than a split.
    for read, files in (
        (lists.read_lists, lists.find_lists(root.path)),
        (read_vpt_json, {s: p for s, p in mappings.items() if not tables.is_json_table(p)}),
    ):
        files = {split: path for split, path in files.items() if str(path) in root.files}
        if reading.label_column != FOLDERS and ("train" in files or (files and not has_classes)):
            return _with_lists(read(files, root.path), files)

    found = _Tables(root, reading)
    if not found.chosen and len(root.folders) == 1 and _only_wraps(root.folders[0]):
        listing = _read_folder(root.folders[0], reading)
    elif found.chosen:
        name = found.chosen[0].table.path.stem if found.one_table else root.name
        listing = listing_of_manifests(found.chosen, name, found.index, reading, root.path)
    else:
        splits = folders.split_folders(root)
        for folder in (root, *splits.values()):
            folders.refuse_dangling_links(folder)
        found.refuse_unless_classes(splits)
        listing = folders.read_folders(root, splits)
    if listing.account:
        listing.account.reasons = found.reasons | listing.account.reasons
    return listing


def _only_wraps(folder: Folder) -> bool:
    has_table = any(path.lower().endswith(TABLE_SUFFIXES) for path in folder.files)
    return folders.is_wrapper(folder) or (has_table and not split_name(folder.name))


class _Tables:
    """The tables of a folder: those that give the labels, and why each other one does not."""

    def __init__(self, root: Folder, reading: Reading) -> None:
        self.root, self.reading, self.index = root, reading, ImageIndex(root)
        self.reasons: dict[str, str] = {}
        self._doubts: list[UserError] = []  # Of tables that may hold the labels.
        self._faulty = False  # Whether one of those could not be read.
        self._strangers: list[UserError] = []  # Of tables that name no images.
        self.chosen: list[Manifest] = []
        if reading.label_column != FOLDERS:
            self.chosen = self._choose([root]) or self._choose(list(_table_folders(root)))
        for doubt in self._doubts if self.chosen else ():
            remark(f"A table was not used. {doubt}")

    @property
    def one_table(self) -> bool:
        return len(self.chosen) == 1 and self.chosen[0].split == UNSPLIT

    def refuse_unless_classes(self, splits: dict[str, Folder]) -> None:
        """A table that could not be used stops the run, unless the folders will do."""
        main = splits.get("train") or next(iter(splits.values()))
        names = [folder.name for folder in main.folders if folder.has_images()]
        if len(names) < 2 and (problems := self._doubts + self._strangers):
            raise problems[0]
        told = (self.reading.label_column or self.reading.path_column) and not self.reading.optional
        if told and (problems := self._doubts + self._strangers):
            raise problems[0]
        storage = self._faulty and any(names_no_class([name]) for name in names)
        for doubt in self._doubts:
            if storage or names_no_class(names):
                raise UserError(
                    f"{doubt} If the folders are the classes, set data.label_column={FOLDERS}."
                )
            remark(f"Reading class folders, not the table. {doubt}")

    def _choose(self, places: Sequence[Folder]) -> list[Manifest]:
        paths = (Path(f) for place in places for f in place.files)
        opened = (self._open(path) for path in paths if path.suffix.lower() in TABLE_SUFFIXES)
        by_split: dict[str, list[Manifest]] = {}
        for manifest in filter(None, opened):
            by_split.setdefault(manifest.split, []).append(manifest)
        if "train" in by_split:
            by_split.pop(UNSPLIT, None)
        chosen = [manifest for same in by_split.values() for manifest in self._one_of(same)]
        if UNSPLIT in by_split and len(by_split) > 1:  # Beside a test table, it is for training.
            chosen = [_for_training(manifest) for manifest in chosen]
        if chosen and not self.reading.label_column and self._folders_say_the_same(chosen):
            return []
        return chosen

    def _open(self, path: Path) -> Manifest | None:
        relative = path.relative_to(self.root.path)
        splits = map(split_in_name, (path.stem, *relative.parts[-2::-1]))
        split = next(filter(None, splits), UNSPLIT)
        if {"submission", "predictions"} & set(words_of(path.stem)):
            return None
        try:
            with collecting_remarks():
                if path.suffix.lower() == ".json" and not tables.is_json_table(path):
                    return None
            manifest = open_manifest(path, split, self.index, self.reading)
        except UserError as error:
            if split_name(path.stem) or path.suffix.lower() == ".parquet":
                raise
            stranger = isinstance(error, NoImagesError)
            (self._strangers if stranger else self._doubts).append(error)
            self._faulty |= not stranger
            return None
        if manifest.columns.labelled:
            return manifest
        self.reasons[str(path)] = UNLABELLED_TABLES
        if split == "test":
            reason = f"unlabelled image(s) that {path.name} lists"
            self.reasons |= dict.fromkeys((row.path for row in manifest.rows), reason)
        elif len(manifest.table.header) > 1:
            self.reasons[str(path)] = UNUSED_TABLES
            self._doubts.append(manifest.no_label_column(self.reading))
        return None

    def _one_of(self, same: list[Manifest]) -> list[Manifest]:
        """Of the tables of one split: the plainly named one, or all if they are numbered parts."""
        plain = [manifest for manifest in same if split_name(manifest.table.path.stem)]
        paths = [manifest.table.path for manifest in same]
        numbered = all(path.suffix.lower() == ".parquet" for path in paths)
        if len(same) == 1 or (numbered and len({path.parent for path in paths}) == 1):
            return same
        if len(plain) == 1:
            return plain
        if not self.reading.label_column and all(self._folders_say_the_same([m]) for m in same):
            return []
        raise UserError(
            f"{self.root.path} has several manifests, such as {paths[0]} and {paths[1]}. Give one "
            "of them, or leave the others out with data.exclude."
        )

    def _folders_say_the_same(self, chosen: list[Manifest]) -> bool:
        """Then the folders are read, since they may hold images that the table lacks. A table
        that adds something, such as splits or groups, is read itself."""
        if len(self.root.folders) < 2 or any(
            split_name(one.table.path.stem) or one.columns.group is not None for one in chosen
        ):
            return False
        rows = [row for manifest in chosen for row in manifest.rows]
        prefix = f"{self.root.path}{os.sep}"
        agree = [
            class_key(row.label) in map(class_key, Path(row.path.removeprefix(prefix)).parts[:-1])
            for row in rows
        ]
        names = {class_key(folder.name) for folder in self.root.folders}
        if not any(agree) and not names & {class_key(row.label) for row in rows}:
            return False
        if any(
            one.columns.split is not None for one in chosen
        ) and UNSPLIT in folders.split_folders(self.root):
            return False
        for one in chosen:
            self.reasons[str(one.table.path)] = (
                f"{UNUSED_TABLES}, since the folders name the classes"
            )
        if not all(agree):
            remark(
                f"The folders were read, and {rows[agree.index(False)].place} disagrees with them, "
                f"as {agree.count(False):,} row(s) do. To use the table, set data.label_column."
            )
        return True


def _for_training(manifest: Manifest) -> Manifest:
    if manifest.split != UNSPLIT:
        return manifest
    rows = [row._replace(split="train") if row.split == UNSPLIT else row for row in manifest.rows]
    return dataclasses.replace(manifest, split="train", rows=rows)


def _table_folders(folder: Folder, depth: int = 1) -> Iterator[Folder]:
    """The splits' folders, and those without images. A table in a class's folder is a note."""
    for child in folder.folders:
        if split_in_name(child.name) or not child.has_images():
            yield child
            if depth < _DEEPEST_TABLE:
                yield from _table_folders(child, depth + 1)
