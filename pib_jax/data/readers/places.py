"""Signs that folders say where or when photos were taken, and that the labels lie elsewhere."""

import os
import re

from pib_jax.data.readers import text
from pib_jax.data.readers.group_columns import GROUP_NAMES
from pib_jax.data.readers.inventory import TABLE_SUFFIXES
from pib_jax.data.readers.manifest import Manifest
from pib_jax.data.readers.tree import Folder

_PLACES = "site|cam|camera|line|station|session|day|lot|run|batch|set|folder|upload"
_PLACE = re.compile(rf"({_PLACES})[a-z]?\d*|\d{{6,}}")
_SOURCE = re.compile(
    rf"{_PLACES}|id|date|time|year|source|location|hospital|scanner|device|operator|author"
    r"|photographer|licen[cs]e|width|height|fold|notes?|comments?"
)
_ID = re.compile(r"\D+\d+")
_MOST_CLASSES, _LEAST_IMAGES = 10, 3  # A column with more values, or rarer ones, is of subjects.


def are_places(names: list[str]) -> bool:
    return text.names_no_class(names) or all(_PLACE.fullmatch(text.bare_name(n)) for n in names)


def may_label(one: Manifest, parent: Folder) -> bool:
    """Whether a column of unknown name has as good a claim to be the classes as the folders.

    It has if its few values cut across them and name no cameras or subjects, and either the table
    holds nothing else or the folders are only numbered, as hospital_a and hospital_b are.
    """
    stems = {re.sub(r"(\d+|[\W_].)$", "", text.fold(f.name)) for f in parent.folders}
    numbered = len(stems) == 1 and stems != {""}
    if not numbered and len(list(filter(None, one.table.header))) > 2:
        return False
    homes = {path: folder.name for folder in parent.folders for path in folder.images()}
    for header, cells in one.other_cells().items():
        pairs = {(homes[path], value) for path, value in cells.items() if value and path in homes}
        values = {value for _, value in pairs}
        few = 1 < len(values) <= min(_MOST_CLASSES, len(cells) / _LEAST_IMAGES)
        crosses = len(pairs) > max(len(values), len(dict(pairs)))
        source = any(
            _SOURCE.fullmatch(w) or GROUP_NAMES.fullmatch(w) for w in text.words_of(header)
        )
        if few and crosses and not source and not all(map(_ID.fullmatch, values)):
            return True
    return False


def unread_annotation(parent: Folder) -> str | None:
    """A file with an image's name, as Pascal VOC and LabelMe write, in folders that are places."""
    if len(parent.folders) < 2 or not are_places([folder.name for folder in parent.folders]):
        return None
    stems = {os.path.splitext(path)[0] for path in parent.images()}  # noqa: PTH122
    notes = (path for path in parent.all_files() if path.lower().endswith(TABLE_SUFFIXES))
    return next((path for path in notes if path.rpartition(".")[0] in stems), None)
