"""Finds a table's columns by their headers."""

import re
from collections.abc import Sequence

from pib_jax.data.readers.text import bare_name
from pib_jax.data.reading import FOLDERS, Reading

# Headers without case, spaces or punctuation. An earlier tier wins over a later one.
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
        "choice",
    ),
    "split": ("split", "splits subset partition"),
}


def named(header: Sequence[str], role: str, reading: Reading) -> list[int]:
    """The columns whose names give them this role."""
    keys = list(map(bare_name, header))
    if given := getattr(reading, f"{role}_column"):
        found = called(header, given)
        if found or not (reading.optional or given == FOLDERS):
            return found
    matches = ([i for i, key in enumerate(keys) if key in tier.split()] for tier in _HEADERS[role])
    return next(filter(None, matches), [])


def is_label_header(name: str) -> bool:
    return bare_name(name) in " ".join(_HEADERS["label"]).split()


def called(header: Sequence[str], name: str) -> list[int]:
    """Case and spacing may differ, unless the name could be a regular expression."""
    exact = [i for i, cell in enumerate(header) if cell in (name, f"column {name}")]
    if exact or not bare_name(name) or re.search(r"[\\^$*+?\[{|]", name):
        return exact
    return [i for i, cell in enumerate(header) if bare_name(cell) == bare_name(name)]
