"""The one rule for a user's text in a CSV cell, here and in the exported script.

An export carries a copy of this file's code, so it imports nothing from pib_jax.
"""

import os
import re


def printable(text: str) -> str:
    """`text` as it can be written in UTF-8; a file name need not be."""
    return os.fsencode(text).decode(errors="backslashreplace")


def spreadsheet(cell: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    cell = printable(cell)
    formula = re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"[+-]\d+(\.\d+)?", cell)
    return f"'{cell}" if formula else cell
