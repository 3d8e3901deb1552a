"""The one way to write a row of CSV, here and in the exported script.

An export carries a copy of this file's code, so it imports nothing from pib_jax.
"""

import math
import os
import re
from collections.abc import Callable, Iterable

_UNSEEN = r"\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff"  # Line breaks and other control characters.
_FORMULA = re.compile(rf"[\s{_UNSEEN}]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_ENDS_A_CELL = re.compile(f'[,;"{_UNSEEN}]')  # For one reader or another.


def printable(text: str) -> str:
    """`text` as it can be written in UTF-8; a file name need not be."""
    return os.fsencode(text).decode(errors="backslashreplace")


def spreadsheet(cell: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    cell = printable(cell)
    formula = _FORMULA.match(cell) and not re.fullmatch(r"[+-]\d+(\.\d+)?", cell)
    return f"'{cell}" if formula else cell


def rounded(value: object) -> object:
    """A probability as text, with six decimals. Anything else stays as it is."""
    return f"{value:.6f}" if isinstance(value, float) and not math.isnan(value) else value


def csv_line(row: Iterable[object], guard: Callable[[str], str] = spreadsheet) -> str:
    """A row with its line's end. Text goes through `guard`, and None and NaN are empty.

    Python's own writer leaves a carriage return unquoted before 3.13, and other breaks always.
    """

    def cell(value: object) -> str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        text = guard(value) if isinstance(value, str) else str(value)
        return '"{}"'.format(text.replace('"', '""')) if _ENDS_A_CELL.search(text) else text

    return (",".join(map(cell, row)) or '""') + "\n"
