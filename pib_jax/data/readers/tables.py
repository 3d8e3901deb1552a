"""A file's tables as text: from CSV, a workbook, JSON, Parquet or an annotation file.

A table is a CSV, TSV, JSON Lines, JSON or Parquet file, a workbook, or a `.txt` file with a header.
Text may be up to 256 MB. Parquet has no limit, and any images in it are copied once to
`$PIB_CACHE_DIR/parquet`.

- The encoding is UTF-8, UTF-16 or UTF-32, or Windows-1252 if the labels are plain Western European
  words. Any other is refused, since a few short names do not show which it is.
- The delimiter is a comma, semicolon, tab or `|`, or spaces that align the columns. Quotes may be
  double, single or curly. A spreadsheet's apostrophe, as in `'007`, is dropped.
- Workbooks are `.xlsx`, `.xlsm`, `.xlsb`, `.xls` or `.ods`; only the first and the last are tested.
  All visible sheets that list images are joined, and sheets with names such as `Training set` or
  `test` are splits. A formula gives its saved value. A cell that is merged downwards counts for
  each row, except in `.ods`.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pib_jax.data.readers import annotations, headers, workbooks
from pib_jax.data.readers.delimited import (
    SPACES,
    TITLE_ROWS,
    Line,
    Table,
    as_text,
    lines_of,
    place_in,
    resplit,
    top_lines,
)
from pib_jax.data.readers.parquet import read_parquet
from pib_jax.data.readers.text import bare_name, decode_file
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError

_MOST_COLUMNS = 10_000
# A spreadsheet that took a whole row for one cell saves it in quotes.
_ONE_CELL = re.compile(r'"(?=.*[,;\t])(?:[^"]|"")*"')


def is_json_table(path: Path) -> bool:
    """A JSON table is a list of records, or COCO's object of lists. VPT's maps paths to labels."""
    text = decode_file(path).text
    coco = (re.search(rf'"{key}"\s*:\s*\[\s*\{{', text) for key in ("images", "categories"))
    return re.match(r"\s*\[\s*\{", text) is not None or all(coco)


def has_header(path: Path, reading: Reading) -> bool:
    return headers.named_header(top_lines(path, decode_file(path).text), reading) is not None


def read_tables(path: Path, reading: Reading, names_image: Callable[[str], bool]) -> list[Table]:
    """Only a workbook has more than one."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return [read_parquet(path)]
    if suffix == ".xml":
        return [annotations.read_cvat(path)]
    if workbooks.is_workbook(path):
        tables = []
        for sheet, lines in workbooks.read_sheets(path).items():
            _, top, header = headers.find_header({"": lines[:TITLE_ROWS]}, reading, names_image)
            tables.append(Table(path, header, _below(header, top, lines), top, sheet=sheet))
        return tables
    text, guessed = decode_file(path)
    if not text.strip():
        raise UserError(f"{path} is empty.")
    if suffix in (".json", ".jsonl"):
        return [_json_table(path, text, guessed)]
    if all(_ONE_CELL.fullmatch(line) for line in text.split("\n") if line):
        text = re.sub(r'(?m)^"|"$', "", text).replace('""', '"')
    tops = top_lines(path, text)
    delimiter, top, header = headers.find_header(tops, reading, names_image)
    # Spaces part columns only where nothing else does, since names may hold them.
    if len(header) < 2 and not any(names_image(line.cells[0]) for line in tops[delimiter]):
        spaced = headers.find_header(top_lines(path, text, SPACES), reading, names_image)
        delimiter, top, header = spaced
    rows = (resplit(path, row, len(header), names_image) for row in lines_of(path, text, delimiter))
    return [Table(path, header, _below(header, top, rows), top, delimiter, guessed=guessed)]


def _below(header: list[str], top: int, lines: Iterable[Line]) -> list[Line]:
    """Without repeats of the header."""
    keys = list(map(bare_name, header))
    return [
        line
        for line in lines
        if line.number > top
        and (len(line.cells) != len(keys) or list(map(bare_name, line.cells)) != keys)
    ]


def _json_table(path: Path, text: str, guessed: bool) -> Table:
    pieces = enumerate(text.split("\n"), 1) if path.suffix.lower() == ".jsonl" else [(0, text)]
    values = [(number, _parse(path, number, piece)) for number, piece in pieces]
    if annotations.is_coco(values[0][1]):
        return dataclasses.replace(annotations.read_coco(path, values[0][1]), guessed=guessed)
    records = [(n, record) for n, value in values for record in _records(path, n, value)]
    header = list(dict.fromkeys(name for _, record in records for name in record))
    if len(header) > _MOST_COLUMNS:
        raise UserError(
            f"{path} has over {_MOST_COLUMNS:,} columns, so it is not a list of images."
        )
    lines = [Line(n, [as_text(record.get(name)) for name in header]) for n, record in records]
    return Table(path, header, lines, guessed=guessed)


def _parse(path: Path, number: int, text: str) -> Any:
    try:
        return json.loads(text) if text.strip() else []
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place_in(path, number)} is not valid JSON: {error}.") from None


def _records(path: Path, number: int, value: Any) -> Iterator[dict[str, Any]]:
    for record in value if isinstance(value, list) else [value]:
        if not isinstance(record, dict):
            raise UserError(f"{place_in(path, number)} must hold an object for each image.")
        yield from annotations.without_nesting(place_in(path, number), record)
