"""Lists the data of a run without `images.parquet`, led by the layout and classes that it stored.

`first` is for release 1, which knew fewer layouts, columns and formats.
"""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pib_jax.data import reopen
from pib_jax.data.dataset import Listing
from pib_jax.data.images import is_common_image
from pib_jax.data.readers import column_names, columns, group_columns, layouts, text
from pib_jax.data.readers.folder_tables import FolderTables
from pib_jax.data.readers.given_groups import with_given_groups
from pib_jax.data.readers.inventory import WORKBOOK_SUFFIXES, Inventory
from pib_jax.data.readers.paths import PathFinder
from pib_jax.data.readers.rows import Row, listing_of, numbered_listing
from pib_jax.data.readers.tables import read_tables
from pib_jax.data.readers.tree import Folder, Walk, entries, is_litter
from pib_jax.data.reading import Reading
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError
from pib_jax.store.result import Inputs

_LEAST_GROUPS = 4
_UNREAD = tuple(f"*{suffix}" for suffix in (*WORKBOOK_SUFFIXES, ".xml"))


def read(
    source: Path, known: Inputs, drawn: Collection[str], how: Reading, first: bool
) -> Listing | None:
    """None if the run's layout is one that today's readers take as it did."""
    name, variant = known["data"]["name"], known["data"]["variant"]
    if variant == "manifest" and first and source.is_file():
        return _manifests({UNSPLIT: source}, name, source.parent)
    # Those releases left nothing out unasked, and read neither workbooks nor annotation files.
    literal = dataclasses.replace(how, exclude=(*how.exclude, "!*", *_UNREAD))
    if variant == "manifest" and not first:
        return _grouped(layouts.read_as_listed(source, literal), how)
    if not source.is_dir() or variant not in ("folders", "manifest"):
        return None
    root = Folder(source, Walk(source, literal.exclude))
    while len(root.folders) == 1 and not text.split_name(root.folders[0].name):
        if variant == "manifest" and _manifest_files(root, name):
            break
        (root,) = root.folders
    if variant == "manifest":
        files = _manifest_files(root, name)
        return _manifests(files, name, root.path) if files else None
    unsplit = len({path.partition(os.sep)[0] for path in drawn}) > 1
    parents = {UNSPLIT: root} if unsplit else _split_folders(root, first)
    if not parents:
        return None
    rows = list(_class_folders(parents, known["classes"], first))
    reopen.require_classes(known["classes"], [row.label for row in rows])
    numbers = {name: number for number, name in enumerate(known["classes"])}
    listing = numbered_listing(rows, numbers, known["classes"], variant, root.path)
    listing = dataclasses.replace(listing, name=name, inventory=Inventory(), reading=how)
    with contextlib.suppress(UserError):  # A table beside the folders may give their groups.
        listing = FolderTables(root, how).complete(listing)
    return _grouped(listing, how)


def _grouped(listing: Listing, how: Reading) -> Listing:
    """A column that was found unasked gave way to the next, or to none, if it had few values."""
    listing, table = dataclasses.replace(listing, reading=how), listing.table
    if listing.group_name and listing.inventory and not how.group:
        others = {
            name: [group_columns.group_of_cell(cells.get(path, "")) for path in table["path"]]
            for name, cells in listing.inventory.cells.items()
            if group_columns.GROUP_NAMES.fullmatch(text.bare_name(name))
        }
        for name, groups in ({listing.group_name: table["given_group"]} | others).items():
            keys = [group or row for row, group in enumerate(groups)]
            if (
                any(groups)
                and group_columns.most_groups(table["label"].tolist(), keys) >= _LEAST_GROUPS
            ):
                return listing.with_given_groups(groups, name)
        return listing.with_given_groups("", "")
    return with_given_groups(listing)


def _split_folders(root: Folder, first: bool) -> dict[str, Folder]:
    wordy = {} if first else {text.split_in_name(f.name): f for f in root.folders}
    named = wordy | {text.split_name(folder.name): folder for folder in root.folders}
    return {split: folder for split, folder in named.items() if split}


def _class_folders(parents: dict[str, Folder], classes: list[str], first: bool) -> Iterator[Row]:
    match = text.ClassMatcher(classes)
    for split, parent in parents.items():
        while len(parent.folders) == 1 and match(parent.folders[0].name) is None:
            (parent,) = parent.folders
        folders = {text.tidy(folder.name): folder for folder in parent.folders}
        for name in text.natural_order(folders):
            folder, label = folders[name], name if (n := match(name)) is None else classes[n]
            for path in _common_images(folder.path, ()) if first else folder.images():
                yield Row(path, label, split, folder.path, None)


def _common_images(folder: Path, route: tuple[Path, ...]) -> Iterator[str]:
    """It followed any link that did not lead back into the class's own folder."""
    if (real := folder.resolve()) not in route:
        for entry in (entry for entry in entries(folder) if not is_litter(entry.name)):
            if Path(entry.path).is_dir():
                yield from _common_images(Path(entry.path), (*route, real))
            elif (entry.is_symlink() or entry.is_file()) and is_common_image(entry.path):
                yield entry.path


def _manifest_files(root: Folder, name: str) -> dict[str, Path]:
    suffixes = (".csv", ".tsv")
    if "train" in (files := text.split_files(root.files, *suffixes)):
        return files
    named = [p for p in map(Path, root.files) if p.stem == name and p.suffix.lower() in suffixes]
    return {UNSPLIT: named[0]} if named else {}


def _manifests(files: dict[str, Path], name: str, root: Path) -> Listing:
    rows, find = [], PathFinder(root)
    for split, file in files.items():
        table = read_tables(file, Reading(), find.finds)[0]
        lines = [n for n in table.lines if find.finds(n.cell(0)) or n.cell(0)[:2] != "# "]
        path, label, part = (
            next(iter(column_names.named(table.header, role, Reading())), None)
            for role in ("path", "label", "split")
        )
        if part is None and lines:
            part = columns.column_of_splits(lines, {path, label})
        for line in lines:
            own = text.split_name(line.cell(part)) or split
            rows.append(
                Row(find(line.cell(path)), text.tidy(line.cell(label)), own, file, line.number)
            )
    inventory = Inventory(tables=list(map(str, files.values())))
    return dataclasses.replace(listing_of(rows, "manifest", root), name=name, inventory=inventory)
