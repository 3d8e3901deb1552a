"""A table's header and rows as text, from CSV, JSON, JSON Lines or Parquet."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pib_jax.data.images import IMAGE_SUFFIXES
from pib_jax.data.readers import columns
from pib_jax.data.readers.delimited import Line, Table, as_text, lines_of, top_lines
from pib_jax.data.readers.parquet import read_parquet
from pib_jax.data.readers.text import bare_name, read_text
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError

_MOST_COLUMNS = 10_000


def is_json_table(path: Path) -> bool:
    """A JSON table is a list of records. VPT's splits are one object."""
    return re.match(r"\s*\[\s*\{", read_text(path)) is not None


def read_table(path: Path, reading: Reading, names_image: Callable[[str], bool]) -> Table:
    """`names_image` tells a row from a title or a header, if the columns have unknown names."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return read_parquet(path)
    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path} is empty.")
    if suffix in (".json", ".jsonl"):
        return _json_table(path, text, by_line=suffix == ".jsonl")
    tops = top_lines(path, text)
    delimiter, top, header = (
        _named_header(tops, reading) or _no_header(tops) or _header_above_images(tops, names_image)
    )
    keys = list(map(bare_name, header))
    lines = [
        line
        for line in lines_of(path, text, delimiter)
        if line.number > top
        and (len(line.cells) != len(keys) or list(map(bare_name, line.cells)) != keys)
    ]
    return Table(path, header, lines, top, delimiter)


def has_header(path: Path, reading: Reading) -> bool:
    return _named_header(top_lines(path, read_text(path)), reading) is not None


Header = tuple[str, int, list[str]]
"""The delimiter, the header's line, and the columns' names."""


def _named_header(tops: dict[str, list[Line]], reading: Reading) -> Header | None:
    for delimiter, lines in tops.items():
        for line in lines:
            if all(columns.named(line.cells, role, reading) for role in ("path", "label")):
                return delimiter, line.number, line.cells
    return None


def _no_header(tops: dict[str, list[Line]]) -> Header | None:
    """Accepts bare rows if they leave no doubt: an image, one label, and perhaps a split."""
    for delimiter, lines in tops.items():
        if lines:
            cells = enumerate(lines[0].cells)
            images = [i for i, cell in cells if cell.lower().endswith(IMAGE_SUFFIXES)]
            if len(images) == 1 and (header := _bare_header(lines, images[0])):
                return delimiter, 0, header
    return None


def _bare_header(lines: list[Line], image: int) -> list[str] | None:
    width = len(lines[0].cells)
    split = columns.column_of_splits(lines, {image}) if width == 3 else None
    header = ["path" if i == image else "split" if i == split else "label" for i in range(width)]
    return header if header.count("label") == 1 else None


def _header_above_images(tops: dict[str, list[Line]], names_image: Callable[[str], bool]) -> Header:
    """The row above the first that names an image; or, if none does, the widest row."""
    found = []
    for delimiter, lines in tops.items():
        for index, line in enumerate(lines):
            if images := [i for i, cell in enumerate(line.cells) if names_image(cell)]:
                above = [other for other in lines[:index] if not other.cells[0].startswith("# ")]
                if above:
                    found.append((delimiter, above[-1].number, above[-1].cells))
                else:
                    bare = len(images) == 1 and _bare_header(lines[index:], images[0])
                    numbers = [f"column {i + 1}" for i in range(len(line.cells))]
                    found.append((delimiter, line.number - 1, bare or numbers))
                break
    widest = [(d, line.number, line.cells) for d, lines in tops.items() for line in lines[:1]]
    return max(found or widest or [(",", 1, [])], key=lambda header: len(header[2]))


def _json_table(path: Path, text: str, by_line: bool) -> Table:
    records = list(_json_records(path, text, by_line))
    header = list(dict.fromkeys(name for _, record in records for name in record))
    if len(header) > _MOST_COLUMNS:
        raise UserError(f"{path} has over {_MOST_COLUMNS:,} columns, so it is no list of images.")
    lines = [Line(n, [as_text(record.get(name)) for name in header]) for n, record in records]
    return Table(path, header, lines)


def _json_records(path: Path, text: str, by_line: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    pieces = enumerate(text.split("\n"), 1) if by_line else [(0, text)]
    for number, piece in pieces:
        place = f"{path}, line {number}" if number else path
        try:
            value = json.loads(piece) if piece.strip() else []
        except (ValueError, RecursionError) as error:
            raise UserError(f"{place} is not valid JSON: {error}.") from None
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise UserError(f"{place} must hold an object for each image.")
            yield from ((number, flat) for flat in _without_nesting(place, record))


def _without_nesting(place: object, task: dict[str, Any]) -> Sequence[dict[str, Any]]:
    """Label Studio's full form, as its short form would give it: a record for each opinion."""
    if not (isinstance(task.get("data"), dict) and "annotations" in task):
        return [task]
    try:
        opinions = [
            [label for part in note["result"] for label in part["value"].get("choices", ())]
            for note in task["annotations"]
            if not note.get("was_cancelled")
        ]
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{place}: its annotations are not in Label Studio's form.") from None
    distinct = {str(labels): labels for labels in opinions}.values()
    return [task["data"] | {"choice": labels} for labels in distinct or [[]]]
