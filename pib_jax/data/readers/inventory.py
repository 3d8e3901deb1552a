"""Every file in a data set's folder: it was used, or left out for a reason.

Three kinds of file are left out and counted, with no setting:

- Masks. The name must suggest one, as with `x.png` beside `x.jpg` or a word such as `mask` or `gt`,
  and the pixels must be plain areas.
- Unlabelled images, by a label or folder such as `unlabeled`, `no_label` or `to_sort`. `unknown`
  and `other` are classes.
- pib_jax's own output. A table of predictions counts as yours once you have edited it, and a table
  that you give by its own path is always read.

Where the evidence conflicts, the run stops and names a file. `data.exclude=old,*_thumb.jpg` leaves
out files, folders and table rows. A pattern matches any one name, or a path from the top, in any
letter case. One that starts with `!` keeps files instead: `data.exclude='!no_label'` keeps that
class, and `'!*'` keeps everything.
"""

# This runs once per file, where strings are several times quicker than pathlib.
# ruff: noqa: PTH110, PTH112, PTH114, PTH118, PTH119, PTH122

import collections
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator

from pib_jax.data.images import RAW_SUFFIXES
from pib_jax.data.readers.tree import EXCLUDED, LITTER, OWN_OUTPUT, Folder
from pib_jax.data.reading import remark
from pib_jax.errors import UserError

# A reason follows a count of files, which `counted` makes it agree with.
UNUSED_TABLES, UNLABELLED_TABLES = "table(s), not used", "table(s) of unlabelled images"
_DOCUMENTS = "document(s), such as a README"
HARMLESS = (LITTER, _DOCUMENTS, EXCLUDED, OWN_OUTPUT)
"""The reasons that are no loss to the user."""

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xml", *WORKBOOK_SUFFIXES)
_BY_SUFFIX = dict.fromkeys(TABLE_SUFFIXES, UNUSED_TABLES) | {".txt": "text file(s), not used"}
_DOCUMENT = re.compile(r"(readme|licen[cs]e|citation|notice)\b.*|.*\.(md|rst)", re.IGNORECASE)


class Doubt(str):
    """A remark that stops the run, if what it is about is used in the end."""

    __slots__ = ()


def doubt(sentence: str) -> None:
    remark(Doubt(sentence))


@dataclasses.dataclass
class Inventory:
    """How a folder was read. Its reader fills in the first four, and `sort_files` the rest."""

    layout: list[str] = dataclasses.field(default_factory=list)  # With each table's use.
    tables: list[str] = dataclasses.field(default_factory=list)  # Whatever gave labels or names.
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)  # Of a file or a folder.
    # For each column without a role, in any table that names the images: its cells, by path.
    cells: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    used: list[str] = dataclasses.field(default_factory=list)
    left_out: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # By reason.
    remarks: list[str] = dataclasses.field(default_factory=list)

    def losses(self) -> dict[str, list[str]]:
        return {why: files for why, files in self.left_out.items() if why not in HARMLESS}

    def add_cells(self, cells: dict[str, dict[str, str]]) -> None:
        for name, column in cells.items():
            self.cells[name] = column | self.cells.get(name, {})

    def sort_files(
        self, folders: Iterable[Folder], images: Iterable[str], whole: bool = True
    ) -> None:
        """Gives every file its place. Unless `whole`, it does not look into subfolders."""
        wanted = {os.path.normpath(path) for path in (*images, *self.tables)}
        left_out: dict[str, list[str]] = collections.defaultdict(list)
        for top in folders:
            for path, reason in self._judge(top, wanted, whole):
                (left_out[reason] if reason else self.used).append(path)
        self.left_out = dict(sorted(left_out.items(), key=lambda item: -len(item[1])))

    def _judge(
        self, folder: Folder, wanted: set[str], whole: bool, reason: str = ""
    ) -> Iterator[tuple[str, str]]:
        try:
            _, skipped = folder.contents
        except UserError:
            yield str(folder.path), "folder(s) that cannot be listed"
            return
        reason = self.reasons.get(str(folder.path), reason)
        unused = any(os.path.normpath(path) not in wanted for path in folder.files)
        photos = {os.path.splitext(path)[0] for path in folder.loose_images} if unused else set()
        for entry, why in skipped.items():
            for path in _all_files(entry, whole):
                yield path, "" if os.path.normpath(path) in wanted else why
        for path in folder.files:
            if os.path.normpath(path) in wanted:
                yield path, ""
            elif path in self.reasons:
                yield path, self.reasons[path]
            elif path in folder.loose_images:
                yield path, reason or f"unlabelled image(s) in {_top(folder)}"
            else:
                yield path, _why_no_image(path, photos)
        for child in folder.folders if whole else ():
            yield from self._judge(child, wanted, whole, reason)


def counted(count: int, reason: str) -> str:
    return f"{count:,} {reason.replace('(s)', '' if count == 1 else 's', 1)}"


def _all_files(path: str, whole: bool) -> Iterator[str]:
    if os.path.islink(path) or not os.path.isdir(path):
        yield path
    elif whole:
        for place, folders, names in os.walk(path):
            yield from (os.path.join(place, name) for name in names)
            yield from filter(os.path.islink, (os.path.join(place, name) for name in folders))


def _top(folder: Folder) -> str:
    """The folder's name under the root, so that a large tree gives few reasons."""
    root = folder.walk.root
    parts = folder.path.relative_to(root).parts if folder.path.is_relative_to(root) else ()
    return f"{parts[0] if parts else folder.name}/"


def _why_no_image(path: str, photos: set[str]) -> str:
    stem, suffix = os.path.splitext(path)
    suffix = suffix.lower()
    if not os.path.exists(path):
        return "broken link(s)"
    if _DOCUMENT.fullmatch(os.path.basename(path)):
        return _DOCUMENTS
    if suffix in RAW_SUFFIXES:
        twin = "with a twin in another format" if stem in photos else "to be exported as JPEG first"
        return f"camera RAW file(s) {twin}"
    kind = f"{suffix} file(s)" if suffix else "file(s) without an extension"
    return _BY_SUFFIX.get(suffix, f"{kind}, which Pillow does not read as images")
