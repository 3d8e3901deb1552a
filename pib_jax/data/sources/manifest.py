"""CSV manifests of `path`, `label` and optionally `split`, as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pib_jax.data.dataset import UNSPLIT, Listing
from pib_jax.data.images import IMAGE_SUFFIXES
from pib_jax.data.sources.paths import PathFinder
from pib_jax.data.sources.rows import Row, listing_of
from pib_jax.data.sources.text import fold, read_text, split_name, tidy
from pib_jax.errors import UserError

SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50  # How far down the header may be.
# Headers without case, spaces or punctuation. An earlier group wins over a later one.
_HEADERS = {
    "path": (
        "path",
        "paths filepath filepaths imagepath imgpath relativepath",
        "file filename filenames fname image images img imagefile imagename imagefilename",
    ),
    "label": (
        "label",
        "labels class classes classname classlabel labelname category target",
        "classid labelid categoryid classindex species",
    ),
    "split": ("split", "splits subset partition"),
}


class _Line(NamedTuple):
    number: int
    cells: list[str]  # Stripped, and without empty ones at the end.


def read_manifest(path: Path) -> Listing:
    return listing_of(manifest_rows(path), path.stem, "manifest", path.parent)


def read_split_manifests(files: dict[str, Path], folder: Path) -> Listing:
    """One manifest per split, such as `train.csv` and `test.csv`."""
    rows = [row for split, path in files.items() for row in manifest_rows(path, split)]
    return listing_of(rows, folder.name, "manifest", folder)


def has_header(path: Path) -> bool:
    return _find_header(path, read_text(path)) is not None


def manifest_rows(path: Path, default_split: str = UNSPLIT) -> list[Row]:
    text = read_text(path)
    headed = _find_header(path, text)
    delimiter, top, columns = headed or _without_header(path, text)
    lines = [
        line
        for line in _lines(path, text, delimiter)
        if line.number >= top.number and not (headed and _same_header(line, top))
    ]
    find = PathFinder(path.parent)
    lines = [line for line in lines if not _is_comment(line, find)]
    if not lines:
        raise UserError(f"{path} has a header and no rows. Add one row per image.")
    split_column = columns.get("split", _column_of_splits(lines, set(columns.values())))
    if split_column is not None and not any(_cell(line, split_column) for line in lines):
        split_column = None

    rows = []
    for line in lines:
        place = f"{path}, line {line.number}"
        if len(line.cells) > max(len(top.cells), 1 + (split_column or 0)):
            raise UserError(
                f"{place}: {len(line.cells)} cells, where line {top.number} has {len(top.cells)}. "
                f"Name every column, and put a value that contains {delimiter!r} in double quotes."
            )
        written, label = _cell(line, columns["path"]), tidy(_cell(line, columns["label"]))
        if not written:
            raise UserError(f"{place}: the path is missing. Fill it in, or remove the row.")
        split = default_split if split_column is None else split_name(_cell(line, split_column))
        if not label and len(line.cells) == 1:
            raise UserError(
                f"{place}: {written!r} has no label. Add one after {delimiter!r}, or remove it."
            )
        if split is None:
            value = _cell(line, split_column or 0)
            raise UserError(f"{place}: the split is {value!r}. Write train, val or test.")
        rows.append(Row(find(written), label, split, path, line.number))
    return rows


def _lines(path: Path, text: str, delimiter: str, *, checked: bool = True) -> Iterator[_Line]:
    """The rows that are not empty."""
    physical = io.StringIO(text).readlines()
    reader = csv.reader(physical, delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for row in reader:
            # A stray quote swallows the rows below it, and only strict parsing notices.
            if checked and reader.line_num > start + 1:
                spanned = physical[start : reader.line_num]
                list(csv.reader(spanned, delimiter=delimiter, skipinitialspace=True, strict=True))
            cells = [_unwrap(cell.strip()) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Line(start + 1, cells)
            start = reader.line_num
    except csv.Error:
        if checked:
            raise UserError(
                f"{path}, line {start + 1}: a double quote is not closed. Close or remove it."
            ) from None


def _unwrap(cell: str) -> str:
    """`="007"` is how exports keep a spreadsheet from reading text as a number."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _cell(line: _Line, column: int) -> str:
    return line.cells[column] if column < len(line.cells) else ""


def _header_key(cell: str) -> str:
    return re.sub(r"[\W_]", "", fold(cell))


def _same_header(line: _Line, header: _Line) -> bool:
    if len(line.cells) != len(header.cells):
        return False
    pairs = zip(line.cells, header.cells, strict=True)
    return all(_header_key(cell) == _header_key(name) for cell, name in pairs)


def _is_comment(line: _Line, find: PathFinder) -> bool:
    first = line.cells[0]
    return first.startswith("# ") and not Path(find(first)).is_file()


def _top_lines(path: Path, text: str) -> Iterator[tuple[str, list[_Line]]]:
    for delimiter in _DELIMITERS:
        lines = _lines(path, text[:200_000], delimiter, checked=False)
        yield delimiter, list(itertools.islice(lines, _TITLE_ROWS))


def _find_header(path: Path, text: str) -> tuple[str, _Line, dict[str, int]] | None:
    """The delimiter, the header, and the column of each role."""
    for delimiter, lines in _top_lines(path, text):
        for line in lines:
            keys = [_header_key(cell) for cell in line.cells]
            found = {role: _candidates(keys, groups) for role, groups in _HEADERS.items()}
            if not (found["path"] and found["label"]):
                continue
            for role, columns in found.items():
                if len(columns) > 1:
                    names = " and ".join(repr(line.cells[column]) for column in columns)
                    raise UserError(
                        f"{path}, line {line.number}: the columns {names} could each be the "
                        f"{role}. Name exactly one column {role!r}."
                    )
            roles = {role: columns[0] for role, columns in found.items() if columns}
            return delimiter, line, roles
    return None


def _candidates(keys: list[str], groups: tuple[str, ...]) -> list[int]:
    matches = ([i for i, key in enumerate(keys) if key in group.split()] for group in groups)
    return next(filter(None, matches), [])


def _without_header(path: Path, text: str) -> tuple[str, _Line, dict[str, int]]:
    """Accepts bare rows if they leave no doubt: an image, one label, and perhaps a split."""
    widest = _Line(1, [])
    for delimiter, lines in _top_lines(path, text):
        first = next((line for line in lines if len(line.cells) > 1), None)
        if first is None:
            continue
        widest = max(widest, first, key=lambda line: len(line.cells))
        images = [i for i, cell in enumerate(first.cells) if cell.lower().endswith(IMAGE_SUFFIXES)]
        others = [i for i in range(len(first.cells)) if i not in images]
        if len(others) == 2:
            others = [i for i in others if i != _column_of_splits(lines, set(images))]
        if len(images) == len(others) == 1 and first is lines[0]:
            return delimiter, first, {"path": images[0], "label": others[0]}
    if not text.strip():
        raise UserError(f"{path} is empty.")
    found = ", ".join(repr(cell[:40]) for cell in widest.cells[:8])
    raise UserError(
        f"{path}, line {widest.number}: no header names a path and a label column"
        f"{f' (found {found})' if found else ''}. Start the file with the row: path,label"
    )


def _column_of_splits(lines: list[_Line], taken: set[int]) -> int | None:
    """The first other column that holds only split names, whatever its header says."""
    for column in range(max(len(line.cells) for line in lines)):
        values = {_cell(line, column) for line in lines} - {""}
        if column not in taken and values and all(map(split_name, values)):
            return column
    return None
