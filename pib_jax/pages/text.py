"""A user's text as a cell of CSV, Markdown or LaTeX, and the tables made of such cells."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pib_jax import outputs
from pib_jax.pages.cells import csv_line, printable, spreadsheet

_LONGEST_EXCEL_TEXT = 255  # Inside a formula.
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # Either would be read as an argument of the \\ that ends the row above.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    "†": r"\dag{}",
}
_LATEX_LACKS = set("«»ÐÞðþ")  # The rest of Latin-1 is in the default font encoding.


def excel(cell: str) -> str:
    """Also keeps what a spreadsheet would turn into a number, a date or a truth value."""
    cell = printable(cell)
    changes = re.search(r"\d|^\s*([=+\-@#']|(true|false)\s*$)", cell, re.IGNORECASE)
    if changes and len(cell) <= _LONGEST_EXCEL_TEXT:
        return '="{}"'.format(cell.replace('"', '""'))
    return spreadsheet(cell)


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(printable(text).split()))


def latex(text: str) -> str:
    """A character that pdfLaTeX has no glyph for is spelt as its code point."""

    def one(sign: str) -> str:
        known = " " <= sign <= "~" or ("¡" <= sign <= "ÿ" and sign not in _LATEX_LACKS)
        return _LATEX.get(sign) or (sign if known else f"(U+{ord(sign):04X})")

    return "".join(map(one, " ".join(printable(text).split())))


Row = Sequence[object] | Mapping[str, object]


def csv_text(header: Sequence[str], rows: Iterable[Row]) -> str:
    """Numbers stay numbers, None and NaN are empty, and text is never a formula.

    Of a row that is a dict, the header picks the columns.
    """
    cells = (map(row.get, header) if isinstance(row, Mapping) else row for row in (header, *rows))
    return "".join(map(csv_line, cells))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    outputs.write(path, csv_text(header, rows))


def _tabular(columns: str, *sections: Iterable[Sequence[str]], above: Sequence[str] = ()) -> str:
    """Of cells in LaTeX, with booktabs' rules between the sections. The first is the header."""
    bodies = ("\n".join(" & ".join(row) + r" \\" for row in rows) for rows in sections if rows)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", *above, "\n\\midrule\n".join(bodies)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def latex_table(header: Sequence[str], *sections: Iterable[Sequence[str]]) -> str:
    """A booktabs `tabular` of plain text, with a rule before each section of rows."""
    escaped = ([[*map(latex, row)] for row in rows] for rows in ([header], *sections))
    return _tabular("l" + "r" * (len(header) - 1), *escaped) + "\n"


def latex_comment(text: str) -> str:
    return f"% {' '.join(printable(text).split())}"


def latex_float(
    caption: str,
    label: str,
    spans: Sequence[tuple[str, int]],
    header: Sequence[str],
    sections: Sequence[Sequence[Sequence[str]]],
    left: int = 1,
    notes: str = "",
) -> list[str]:
    """A table for a paper, shrunk to the page's width if need be. It needs booktabs and graphicx.

    `spans` are titles over runs of columns, and their widths. `header` and the cells are LaTeX.
    `notes` end the caption, in smaller type.
    """
    first, rules = 1, ""
    for title, width in spans:
        rules += rf"\cmidrule(lr){{{first}-{first + width - 1}}}" * bool(title)
        first += width
    titles = (rf"\multicolumn{{{width}}}{{c}}{{{latex(title)}}}" for title, width in spans)
    above = [" & ".join(titles) + r" \\", rules] if rules else []
    small = rf" {{\footnotesize {latex(notes)}}}" * bool(notes.strip())
    return [
        r"\begin{table*}\centering\small\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{latex(caption)}{small}}}\label{{tab:{label}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        _tabular("l" * left + "c" * (len(header) - left), [header], *sections, above=above) + "}",
        r"\end{table*}",
    ]
