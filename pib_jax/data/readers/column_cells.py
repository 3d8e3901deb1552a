"""What a column's cells hold: their different values, and marks of yes and no."""

from collections.abc import Sequence

from pib_jax.data.readers.delimited import Line, Table
from pib_jax.data.readers.text import fold, whole_number

TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TICKS = {"": False, "n": False, **dict.fromkeys("xy✓✔", True)}
_SAMPLE = 50


def sample(lines: Sequence[Line]) -> Sequence[Line]:
    """Rows from all over the table."""
    return lines[:: max(1, len(lines) // _SAMPLE)]


def values_of(table: Table, column: int) -> set[str]:
    return {line.cell(column) for line in table.lines}


def is_binary(table: Table, column: int) -> bool:
    return all(truth(value) is not None for value in values_of(table, column))


def truth(cell: str) -> bool | None:
    number = whole_number(cell)
    return TRUTH.get(fold(cell) if number is None else str(number))


def is_marked(cell: str) -> bool | None:
    """In a class's column."""
    return _TICKS.get(fold(cell), truth(cell))
