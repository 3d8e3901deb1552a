"""Manifests: tables that give each image a label, and perhaps a split and a group."""

# This runs once per image, where strings are several times quicker than pathlib.
# ruff: noqa: PTH120

import collections
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pib_jax.data.dataset import Listing
from pib_jax.data.readers.columns import (
    Columns,
    find_columns,
    group_of_cell,
    named,
    sample,
    split_of_cell,
    truth,
)
from pib_jax.data.readers.delimited import Line, Table
from pib_jax.data.readers.inventory import UNLABELLED_TABLES, Inventory
from pib_jax.data.readers.paths import ImageIndex, PathFinder, path_parts
from pib_jax.data.readers.rows import NO_VALUE, Row, listing_of
from pib_jax.data.readers.tables import read_table
from pib_jax.data.readers.text import UNLABELLED, fold, tidy
from pib_jax.data.reading import NONE, Reading, collecting_remarks, remark
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError


class NoImagesError(UserError):
    """A table is about something else."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    table: Table
    columns: Columns
    split: str  # That which its name or its folder gives, or UNSPLIT.
    rows: list[Row]  # One for each line. The labels are empty if the table has no column for them.
    searched: bool  # Whether the images were found by their names, not by their paths.
    remarks: list[str]  # They matter only if the table is used.

    @property
    def group_name(self) -> str:
        return "" if self.columns.group is None else self.table.header[self.columns.group]

    def other_cells(self) -> dict[str, dict[str, str]]:
        """For `Inventory.cells`."""
        path, label, one_hot, split, group = self.columns
        pairs = list(zip(self.rows, self.table.lines, strict=True))
        return {
            name: {row.path: tidy(line.cell(column)) for row, line in pairs}
            for column, name in enumerate(self.table.header)
            if name and column not in {path, label, *one_hot, split, group, *self.table.pictures}
        }

    def no_label_column(self, reading: Reading) -> UserError:
        lacks = self.table.lacks(reading.label_column, "names the labels")
        return UserError(f"{lacks} Name the one with the labels as data.label_column.")

    def describe(self, root: Path) -> str:
        header, columns = self.table.header, self.columns
        roles = [
            f"{role}s in {header[column]!r}" if column < len(header) else f"{role}s"
            for role in ("path", "label", "split")
            if (column := getattr(columns, role)) is not None
        ]
        if columns.one_hot:
            roles.append(f"labels in {len(columns.one_hot)} columns of 0 and 1")
        if self.searched:
            places = dict.fromkeys(os.path.dirname(row.path) for row in self.rows)
            shown = ", ".join(f"{os.path.relpath(place, root)}/" for place in list(places)[:3])
            roles.append(f"images found by name in {shown}{', ...' * (len(places) > 3)}")
        split = "" if self.split == UNSPLIT or columns.split is not None else f" ({self.split})"
        return f"{os.path.relpath(self.table.path, root)}{split}: {', '.join(roles)}"


def open_manifest(path: Path, split: str, index: ImageIndex, reading: Reading) -> Manifest:
    with collecting_remarks() as remarks:
        direct = PathFinder(path.parent)

        def names_image(cell: str) -> bool:
            return bool(cell) and (bool(index.matches(cell)) or direct.finds(cell))

        table = read_table(path, reading, names_image)
        lines = [line for line in table.lines if not _is_comment(line, direct)]
        if not lines:
            raise NoImagesError(f"{path} has a header and no rows. Add one row per image.")
        table = dataclasses.replace(table, lines=lines)
        if not (columns := find_columns(table, reading, names_image, split)):
            lacks = table.lacks(reading.path_column, "names images")
            advice = "Start the file with the row path,label, or name" if table.top else "Name"
            raise NoImagesError(f"{lacks} {advice} the column as data.path_column.")
        search = _search(table, columns, split, direct, index)
        try:
            rows = [_row(table, columns, n, split, search or direct) for n in range(len(lines))]
        except UserError as error:
            counts = all(line.cell(columns.path).isdecimal() for line in lines)
            if counts and not (columns.labelled or named(table.header, "path", reading)):
                raise NoImagesError(error) from None  # Row numbers, which 0.jpg only resembles.
            raise
        kept = [n for n, row in enumerate(rows) if not index.folder.walk.excludes(row.path)]
        rows, table = (
            [rows[n] for n in kept],
            dataclasses.replace(table, lines=[lines[n] for n in kept]),
        )
    return Manifest(table, columns, split, rows, search is not None, remarks)


def _is_comment(line: Line, find: PathFinder) -> bool:
    return line.cell(0).startswith("# ") and not find.finds(line.cell(0))


def _search(
    table: Table, columns: Columns, split: str, direct: PathFinder, index: ImageIndex
) -> Callable[[str], str] | None:
    """Only for a table whose paths mostly lead nowhere. In any other, a file that is missing must
    not be replaced by its namesake from another folder."""
    tried = [line.cell(columns.path) for line in sample(table.lines)]
    if columns.path in table.pictures or 2 * sum(map(direct.finds, tried)) >= len(tried):
        return None
    if not any(map(index.matches, tried)):
        return None
    # The folders that all the paths begin with may be those of another machine.
    folders = [path_parts(cell)[:-1] for line in table.lines if (cell := line.cell(columns.path))]
    shared = len(os.path.commonprefix(folders))  # noqa: RUF071

    def find(written: str) -> str:
        paths = index.matches(written, len(path_parts(written)) - 1 - shared)
        if len(paths) > 1:  # A table without a split labels the training images.
            own = "train" if split == UNSPLIT else split
            paths = [path for path in paths if index.split_of(path) == own] or paths
        if len(paths) > 1:
            raise UserError(
                f"{table.path}: {written!r} could be {paths[0]} or {paths[1]}. Write the paths in "
                "full, or leave one of the two out with data.exclude."
            )
        return paths[0] if paths else direct(written)

    return find


def _row(table: Table, columns: Columns, n: int, split: str, find: Callable[[str], str]) -> Row:
    line, header = table.lines[n], table.header
    place = f"{table.path}, line {line.number}" if line.number else f"{table.path}, row {n + 1}"
    if len(line.cells) > max(len(header), 1 + (columns.split or 0)):
        raise UserError(
            f"{place}: {len(line.cells)} cells, where the first row has {len(header)}. Name every "
            f"column, and put a value that contains {table.delimiter!r} in double quotes."
        )
    if not (written := line.cell(columns.path)):
        raise UserError(f"{place}: the path is missing. Fill it in, or remove the row.")
    label = tidy(line.cell(columns.label))
    for column in columns.one_hot:
        if truth(line.cell(column)) is None:
            raise UserError(
                f"{place}: {header[column]!r} is {line.cell(column)!r}. If each column is a class, "
                "write 0 or 1; if not, name the one with the labels as data.label_column."
            )
    if marked := [tidy(header[column]) for column in columns.one_hot if truth(line.cell(column))]:
        label, *more = marked
        if more:
            raise UserError(
                f"{place}: both {label!r} and {more[0]!r} are marked, and several labels per image "
                "are not supported. To learn one column alone, name it as data.label_column."
            )
    if columns.split is not None:
        value = line.cell(columns.split)
        if not (named_split := split_of_cell(Line(0, header).cell(columns.split), value)):
            raise UserError(f"{place}: the split is {value!r}. Write train, val or test.")
        split = named_split
    embedded = header[columns.path] if columns.path in table.pictures else ""
    path, group = written if embedded else find(written), group_of_cell(line.cell(columns.group))
    return Row(path, label, split, table.path, line.number or None, group, embedded)


def listing_of_manifests(
    manifests: Sequence[Manifest],
    index: ImageIndex,
    reading: Reading,
    root: Path,
    in_folders: Sequence[Row] = (),
) -> Listing:
    """Several manifests are splits, or parts of one. Other splits may be `in_folders`."""
    inventory, rows = Inventory(["a table"]), []
    told = reading.split_column not in ("", NONE) and not reading.optional
    if told and not any(named(one.table.header, "split", reading) for one in manifests):
        raise UserError(
            f"{manifests[0].table.lacks(reading.split_column)} Correct data.split_column."
        )
    for manifest in manifests:
        if not manifest.columns.labelled:
            raise manifest.no_label_column(reading)
        rows += manifest.rows
        if manifest.split == "train" and not reading.split_column:
            _remark_on_test_folder(manifest, index)
    rows += in_folders
    rows = _without_placeholders(_split_by_folder(rows, index, reading, inventory), inventory)
    if not rows:
        raise UserError(f"{manifests[0].table.path} has no labelled image that is left to read.")
    for row in rows:
        if not row.label:
            raise UserError(f"{row.place}: the row has no label. Fill it in, or remove the row.")
    files = {row.file for row in rows}
    used = [manifest for manifest in manifests if manifest.table.path in files]
    if len(used) > 1:
        inventory.layout[0] = inventory.layout[0].replace("a table", f"{len(used)} tables")
    for manifest in used:
        inventory.tables.append(str(manifest.table.path))
        inventory.layout.append(manifest.describe(root))
        inventory.add_cells(manifest.other_cells())
        for sentence in manifest.remarks:
            remark(sentence)
    for split, folder in {row.split: row.file for row in in_folders}.items():
        inventory.layout.append(
            f"{os.path.relpath(folder, root)}/ ({split}): a folder for each class"
        )
    counts = collections.Counter((row.path, row.split) for row in rows)
    if repeated := [path for (path, _), count in counts.items() if count > 1]:
        remark(f"{len(repeated):,} image(s) have more than one row, such as {repeated[0]}.")
    grouped = (manifest.group_name for manifest in used if manifest.group_name)
    alone = len(manifests) == 1 and manifests[0].split == UNSPLIT
    return dataclasses.replace(
        listing_of(rows, "manifest", root),
        name=manifests[0].table.path.stem if alone else root.name,
        inventory=inventory,
        group_name=next(grouped, ""),
    )


def _remark_on_test_folder(one: Manifest, index: ImageIndex) -> None:
    if one.columns.split is None and not one.table.pictures:
        splits = [index.split_of(row.path) for row in one.rows]
        if {"train", "test"} <= set(splits):
            remark(
                f"{one.table.path} is named for training, so its {splits.count('test'):,} "
                "image(s) in a test folder are used for that. Rename it to keep them apart, "
                f"or set data.split_column={NONE}."
            )


def _split_by_folder(
    rows: list[Row], index: ImageIndex, reading: Reading, inventory: Inventory
) -> list[Row]:
    """A table without splits takes those of the folders that its images lie in."""
    if reading.split_column == NONE or any(row.split != UNSPLIT for row in rows):
        return rows
    splits = [index.split_of(row.path) or "" for row in rows]
    # With a class in the folder's name, as in test_tube, each folder has one label.
    trained = {row.label for row, split in zip(rows, splits, strict=True) if split == "train"}
    if len(set(splits) - {""}) < 2 or len(trained) < 2:
        return rows
    if not all(splits):
        remark(
            f"The splits' folders were not used, since {splits.count(''):,} image(s) lie in none, "
            f"such as {rows[splits.index('')].path}. Move those, or set data.split_column={NONE}."
        )
        return rows
    inventory.layout[0] += ", with the splits of the images' folders"
    return [row._replace(split=split) for row, split in zip(rows, splits, strict=True)]


def _without_placeholders(rows: list[Row], inventory: Inventory) -> list[Row]:
    """A competition withholds its test labels, and leaves the cells empty or writes -1."""
    tested = {row.label for row in rows if row.split == "test"}
    others = {row.label for row in rows if row.split != "test"}
    if len(tested) != 1 or tested <= others or not others:
        return rows
    (label,) = tested
    if not (NO_VALUE.fullmatch(label) or UNLABELLED.fullmatch(fold(label))):
        return rows
    for row in rows:
        if row.split == "test":
            marked = f", with {label!r} for a label" if label else ""
            inventory.reasons[row.path] = f"unlabelled image(s) that {row.file.name} lists{marked}"
            inventory.reasons[str(row.file)] = UNLABELLED_TABLES
    if any(row.column for row in rows if row.split == "test"):
        remark("The test images are unlabelled, and were left out.")
    return [row for row in rows if row.split != "test"]
