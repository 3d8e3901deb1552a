"""Manifests: tables that give each image a label, and perhaps a split and a group."""

# This runs once per image, where strings are several times quicker than pathlib.
# ruff: noqa: PTH120

import dataclasses
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from pib_jax.data.readers import labelling
from pib_jax.data.readers.annotations import NoImagesError
from pib_jax.data.readers.column_cells import sample
from pib_jax.data.readers.column_names import named
from pib_jax.data.readers.columns import Columns, find_columns, split_of_cell
from pib_jax.data.readers.delimited import Line, Table, place_in
from pib_jax.data.readers.headers import has_image_suffix
from pib_jax.data.readers.paths import ImageIndex, PathFinder, path_parts
from pib_jax.data.readers.rows import Row
from pib_jax.data.readers.table_rows import NO_LABEL, read_row, without_totals
from pib_jax.data.readers.tables import read_tables
from pib_jax.data.readers.text import fold, split_in_name, tidy
from pib_jax.data.readers.unlabelled import says_no_label
from pib_jax.data.reading import Reading, collecting_remarks
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError


class LabelsError(UserError):
    """A mistake in a table that gives labels."""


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

    @property
    def marked_names(self) -> tuple[str, ...]:
        """The labels that have a column each, if an image may have any number of them."""
        several = self.columns.one_hot if self.columns.meanings else ()
        return tuple(tidy(self.table.header[column]) for column in several)

    @property
    def labelled_rows(self) -> list[Row]:
        return [row for row in self.rows if self.columns.labelled and row.label != NO_LABEL]

    def for_training(self) -> "Manifest":
        if self.split != UNSPLIT:
            return self
        rows = [row._replace(split="train") if row.split == UNSPLIT else row for row in self.rows]
        return dataclasses.replace(self, split="train", rows=rows)

    def other_cells(self) -> dict[str, dict[str, str]]:
        """For `Inventory.cells`."""
        path, label, one_hot, split, group, _ = self.columns
        ours = labelling.COLUMNS if self.table.is_from_suggest else ()
        pairs = list(zip(self.rows, self.table.lines, strict=True))
        return {
            name: {row.path: tidy(line.cell(column)) for row, line in pairs}
            for column, name in enumerate(self.table.header)
            if name not in ("", *ours)
            and column not in {path, label, *one_hot, split, group, *self.table.pictures}
        }

    def no_label_column(self, reading: Reading) -> UserError:
        lacks = self.table.lacks(reading.label_column, "names the labels")
        return UserError(
            f"{lacks} Name the one with the labels as data.label_column; or, for a column of 0 and "
            "1 for each label, set data.target=multilabel."
        )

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
        name = place_in(Path(os.path.relpath(self.table.path, root)), 0, self.table.sheet)
        return f"{name}{split}: {', '.join(roles)}"


def open_manifests(path: Path, split: str, index: ImageIndex, reading: Reading) -> list[Manifest]:
    """A file's table; or those sheets of a workbook that list images, and have labels if any do."""
    direct = PathFinder(path.parent)

    def names_image(cell: str) -> bool:
        return bool(cell) and (direct.finds(cell) or bool(index.matches(cell)))

    found, unrelated = [], []
    for table in (tables := read_tables(path, reading, names_image)):
        own = split_in_name(table.sheet) if len(tables) > 1 else None
        try:
            found.append(_manifest(table, own or split, direct, index, reading, names_image))
        except NoImagesError as error:
            unrelated.append(error)
        except UserError as error:
            if named(table.header, "label", reading):
                raise LabelsError(error) from None
            raise
    if not found:
        raise unrelated[0]
    _refuse_lost_sheets(found, reading)
    return [one for one in found if one.columns.labelled] or found


def _refuse_lost_sheets(sheets: list[Manifest], reading: Reading) -> None:
    """A sheet may go unused if it repeats images, or lists some that are meant to have no label."""
    used = [one for same in by_split(m for m in sheets if m.columns.labelled) for one in same]
    if not used and len(sheets) > 1 and all(len(one.table.header) == 1 for one in sheets):
        raise UserError(
            f"{sheets[0].table.path} has only lists of images. If each sheet is a class, give each "
            "a column `label` with the class's name."
        )
    listed = {row.path for one in used for row in one.rows}
    for one in sheets if used else ():
        new = [row.path not in listed for row in one.rows]
        if one.columns.labelled and any(new):
            raise LabelsError(
                f"{one.table.at(0)} has no split, and other sheets have. Put train, val or test in "
                "its name, or hide it."
            )
        withheld = one.split == "test" or says_no_label(one.table.sheet)
        if new and all(new) and len(one.table.header) > 1 and not withheld:
            lacks = one.table.lacks(reading.label_column, "names the labels")
            raise LabelsError(f"{lacks} Give it the other sheets' header, or hide it.")


def by_split(manifests: Iterable[Manifest]) -> list[list[Manifest]]:
    """One without a split is left out beside one for training, and beside others is for that."""
    found: dict[str, list[Manifest]] = {}
    for manifest in manifests:
        found.setdefault(manifest.split, []).append(manifest)
    if "train" in found:
        found.pop(UNSPLIT, None)
    return [[m.for_training() if len(found) > 1 else m for m in same] for same in found.values()]


def _manifest(
    table: Table,
    split: str,
    direct: PathFinder,
    index: ImageIndex,
    reading: Reading,
    names_image: Callable[[str], bool],
) -> Manifest:
    if table.is_from_check and "root" in table.header and table.lines:
        # Its paths start from the data's folder, unless it has been moved there.
        root = table.path.parent / table.lines[0].cell(table.header.index("root"))
        if not any(direct.finds(line.cell(0)) for line in sample(table.lines)):
            direct = PathFinder(Path(os.path.realpath(root)))
    table = table.with_lines([line for line in table.lines if not _is_comment(line, direct)])
    with collecting_remarks():
        columns = _columns(table, reading, names_image, split)
    with collecting_remarks() as remarks:
        # Totals may have hidden what a column is.
        table = table.with_lines(without_totals(table, columns, names_image))
        columns, lines = _columns(table, reading, names_image, split), table.lines
        search = _search(table, columns, split, direct, index)
        try:
            find = search or (lambda line: direct(line.cell(columns.path)))
            rows = [read_row(table, columns, n, split, find) for n in range(len(lines))]
        except UserError as error:
            counts = all(line.cell(columns.path).isdecimal() for line in lines)
            if counts and not (columns.labelled or named(table.header, "path", reading)):
                raise NoImagesError(error) from None  # Row numbers, which 0.jpg only resembles.
            raise (LabelsError if columns.labelled else UserError)(error) from None
    kept = [n for n, row in enumerate(rows) if not index.folder.walk.excludes(row.path)]
    table, rows = table.with_lines([lines[n] for n in kept]), [rows[n] for n in kept]
    return Manifest(table, columns, split, rows, search is not None, remarks)


def _columns(
    table: Table, reading: Reading, names_image: Callable[[str], bool], split: str
) -> Columns:
    if not table.lines:
        raise NoImagesError(f"{table.at(0)} has a header and no rows. Add one row per image.")
    if not (columns := find_columns(table, reading, names_image, split)):
        lacks = table.lacks(reading.path_column, "names images")
        advice = "Start the file with the row path,label, or name" if table.top else "Name"
        raise NoImagesError(f"{lacks} {advice} the column as data.path_column.")
    return columns


def _is_comment(line: Line, find: PathFinder) -> bool:
    start = "#" if len(line.cells) == 1 and not has_image_suffix(line.cell(0)) else "# "
    return line.cell(0).startswith(start) and not find.finds(line.cell(0))


def _search(
    table: Table, columns: Columns, split: str, direct: PathFinder, index: ImageIndex
) -> Callable[[Line], str] | None:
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

    def find(line: Line) -> str:
        written = line.cell(columns.path)
        paths = index.matches(written, len(path_parts(written)) - 1 - shared)
        if len(paths) > 1:
            paths = [path for path in paths if path not in index.masks] or paths
        if len(paths) > 1:  # Another cell of the row may name the folder.
            roles = (columns.path, columns.label, *columns.one_hot)
            cells = {fold(cell) for i, cell in enumerate(line.cells) if cell and i not in roles}
            paths = [path for path in paths if cells & index.folders_of(path)] or paths
        if len(paths) > 1:  # A table without a split labels the training images.
            own: str | None = "train" if split == UNSPLIT else split
            if columns.split is not None:
                header = Line(0, table.header).cell(columns.split)
                own = split_of_cell(header, line.cell(columns.split))
            paths = [path for path in paths if index.split_of(path) == own] or paths
        if len(paths) > 1:
            raise UserError(
                f"{table.path}: {written!r} could be {paths[0]} or {paths[1]}. Write the paths in "
                "full, or leave one of the two out with data.exclude."
            )
        return paths[0] if paths else direct(written)

    return find
