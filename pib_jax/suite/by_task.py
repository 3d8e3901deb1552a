"""`suite.by_task`: a table with a row for each task and a column for each setting.

The table is a CSV file or a workbook. A key's column has its full name or its last part. An empty
cell sets nothing, a column `notes` is ignored, and every task needs one row. Inside an arm, the
table applies to that arm; otherwise to every arm without one of its own. The suite stores the
values, and refuses a later table that changes them.
"""

import re
from pathlib import Path
from typing import Any

from pib_jax.config.build import full_name
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.data.benchmarks.tasks import TASKS, canonical_source
from pib_jax.data.readers import workbooks
from pib_jax.data.readers.delimited import Line, lines_of, place_in, top_lines
from pib_jax.data.readers.text import bare_name, decode_file
from pib_jax.errors import UserError
from pib_jax.storage import local_path
from pib_jax.suite import names

Rows = dict[str, Settings]
"""By the task's name, as the table spells it."""

_NOTES = ("note", "notes", "remark", "remarks", "comment", "comments")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")


def read(name: str) -> Rows:
    """An empty cell sets nothing."""
    if not (path := local_path(name)).is_file():
        raise UserError(f"suite.by_task: there is no file {path}.")
    header, *lines = _from_header(path)
    titles, rows = [*map(bare_name, header.cells)], Rows()
    keys = {
        at: full_name(re.sub(r"[\s-]+", "_", title.lower()))
        for at, title in enumerate(header.cells)
        if title and titles[at] not in ("task", *_NOTES)
    }
    if not (keys and lines) or len({*keys.values()}) < len(keys):
        raise UserError(f"{path} needs a row for each task, and one column for each setting.")
    for line in (line for line in lines if line.cells != header.cells):
        place, task = place_in(path, line.number), line.cell(titles.index("task"))
        if not task or task in rows:
            raise UserError(f"{place} names {f'{task} again' if task else 'no task'}.")
        if any(cell and not header.cell(at) for at, cell in enumerate(line.cells)):
            raise UserError(f"{place} has a cell under no heading. Put a list in double quotes.")
        rows[task] = {k: _value(k, line.cell(at), place) for at, k in keys.items() if line.cell(at)}
    return rows


def _from_header(path: Path) -> list[Line]:
    def is_header(line: Line) -> bool:
        return len(line.cells) > 1 and "task" in map(bare_name, line.cells)

    if workbooks.is_workbook(path):
        tables = [*workbooks.read_sheets(path).values()]
    else:
        text = decode_file(path).text
        delimiters = [d for d, top in top_lines(path, text).items() if any(map(is_header, top))]
        tables = [[*lines_of(path, text, delimiter)] for delimiter in delimiters[:1]]
    found = [table for table in tables if any(map(is_header, table))]
    if len(found) != 1:
        raise UserError(f"{path} must hold one table, with a heading `task` and one for each key.")
    return found[0][[*map(is_header, found[0])].index(True) :]


def _value(key: str, cell: str, place: str) -> Any:
    default = KEYS[key].default
    sample = default[0] if isinstance(default, tuple) and default else default
    if (KEYS[key].item or type(sample)) is float and _DECIMAL_COMMA.fullmatch(cell):
        raise UserError(f"{place}: write {cell} with a decimal point, or as a list in brackets.")
    try:
        return KEYS[key].check(key, cell)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def columns_of(rows: Rows) -> list[str]:
    return [*dict.fromkeys(key for row in rows.values() for key in row)]


def row_for(rows: Rows, task: str, source: str) -> Settings:
    """A benchmark's task may go without the benchmark's name, or be written as in a paper."""
    benchmark, _, short = source.partition("/") if source in TASKS else ("", "", task)
    spellings = {*map(bare_name, (task, source, short, names.TASKS.get(short, short)))}
    found = [
        name
        for name in rows
        if bare_name(name) in spellings
        or source in (canonical_source(name), canonical_source(f"{benchmark}/{name}"))
    ]
    found = [task] if task in found and not benchmark else found
    if len(found) != 1:
        raise UserError(
            f"The table of suite.by_task needs one row for {task}, and has "
            f"{' and '.join(found) or 'none'}."
        )
    return rows[found[0]]
