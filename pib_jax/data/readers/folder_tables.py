"""Which of a folder's tables give its labels or its groups, and why each other one does not.

Give a table itself, or its folder. In a folder, tables are looked for at the top, and then up to
two levels down. So these layouts open as they were downloaded:

- Kaggle: `train_labels.csv` with ids, and the images in `train_images/`.
- Hugging Face: `train/metadata.csv` or `.jsonl`, or Parquet files that hold the images.
- Roboflow: `train/_classes.csv`, with a column of 0 and 1 for each class.
- Label Studio: its CSV, JSON or JSON-MIN export of choices.
- CVAT: "CVAT for images" XML. The labels are the tags, and also the shapes' labels if some image
  has only shapes. Subsets such as `Train` and `Test` are the splits.
- COCO: a JSON file for each split, or one for all. The labels are the annotations' categories.
- fastai: a column `is_valid`.

They are tested on files written in those forms, not on downloads. In the files of Label Studio,
CVAT and COCO, an image without a label is left out and counted. So if no annotation means a good
part, tag those images too.

A table beside class folders gives the labels. If it contradicts the folders, the run stops until
`data.label_column` names the column, or is `folders`. Of two tables that differ for one split, give
one by itself, or leave one out with `data.exclude`.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pib_jax.data.dataset import Listing
from pib_jax.data.readers import folders, places, tables, text
from pib_jax.data.readers.annotations import NoImagesError
from pib_jax.data.readers.inventory import TABLE_SUFFIXES, UNLABELLED_TABLES, UNUSED_TABLES, doubt
from pib_jax.data.readers.manifest import LabelsError, Manifest, by_split, open_manifests
from pib_jax.data.readers.paths import ImageIndex
from pib_jax.data.readers.rows import Row
from pib_jax.data.readers.tree import Folder
from pib_jax.data.reading import FOLDERS, Reading, remark
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError

_MOST_TEXTS = 20  # More are notes, or one for each image.
_DEEPEST_TABLE = 2  # As in default/train/0000.parquet.
_FOLDERS_INSTEAD = f"If the folders are the classes, set data.label_column={FOLDERS}."
_SHARD = re.compile(r"(.*?)\d+(?:-of-(\d+).*)?")


class FolderTables:
    def __init__(self, root: Folder, reading: Reading) -> None:
        self.root, self.reading, self.index = root, reading, ImageIndex(root)
        self.chosen: list[Manifest] = []
        self.in_folders: list[Row] = []  # Of the splits that have class folders and no table.
        self._reasons: dict[str, str] = {}
        self._problems: dict[Path, UserError] = {}  # Of tables that may hold the labels.
        self._unreadable = False  # Whether one of those could not be read.
        self._unrelated: list[UserError] = []  # Of tables that name no images.
        self._opened: list[Manifest] = []  # Every table that names images.
        if reading.label_column != FOLDERS:
            self.chosen = (
                self._choose(_tables_in([root]))
                or self._choose(_tables_in(_table_folders(root)))
                or self._choose(_texts_with_headers(root, reading))
            )
        if self.chosen:
            self._add_class_folders()

    def refuse_unless_classes(self, splits: dict[str, Folder]) -> None:
        """A table that could not be used stops the run, unless the folders will do."""
        main = splits.get("train") or next(iter(splits.values()))
        names = [folder.name for folder in main.folders if folder.has_images()]
        told = (self.reading.label_column or self.reading.path_column) and not self.reading.optional
        if (told or len(names) < 2) and (problems := [*self._problems.values(), *self._unrelated]):
            raise problems[0]
        storage = self._unreadable and any(text.names_no_class([name]) for name in names)
        if self._problems and (storage or places.are_places(names)):
            raise UserError(f"{next(iter(self._problems.values()))} {_FOLDERS_INSTEAD}")
        for one in self._opened:
            if one.table.path in self._problems and places.may_label(one, main):
                raise UserError(f"{self._problems[one.table.path]} {_FOLDERS_INSTEAD}")
        if self.reading.label_column != FOLDERS and (note := places.unread_annotation(main)):
            raise UserError(
                f"The folders {', '.join(names[:5])} look like parts of the data, and files such "
                f"as {note} are not read. Add a table of paths and labels. {_FOLDERS_INSTEAD}"
            )

    def complete(self, listing: Listing) -> Listing:
        """Adds the groups from a table of their own, and says why other tables were not used."""
        if not (inventory := listing.inventory):
            return listing
        inventory.reasons = self._reasons | inventory.reasons
        others = [one for one in self._opened if str(one.table.path) not in inventory.tables]
        for one in others:
            inventory.add_cells(one.other_cells())
        grouping = [one for one in others if one.group_name]
        known = {row.path: row.group for one in grouping for row in one.rows}
        groups = [known.get(path, "") for path in listing.table["path"]]
        if not listing.group_name and any(groups):
            for one in grouping:
                inventory.tables.append(str(one.table.path))
                inventory.layout.append(one.describe(self.root.path))
                self._problems.pop(one.table.path, None)
            listing = listing.with_given_groups(groups, grouping[0].group_name)
        for problem in self._problems.values():
            if isinstance(problem, LabelsError) and not self.chosen:
                doubt(f"{problem} {_FOLDERS_INSTEAD}")
            lead = "A table was not used" if self.chosen else "Reading class folders, not the table"
            remark(f"{lead}. {problem}")
        return listing

    def _add_class_folders(self) -> None:
        """For the splits that the tables leave out."""
        listed = [row for one in self.chosen for row in one.labelled_rows]
        covered = {row.split for row in listed} | {self.index.split_of(row.path) for row in listed}
        splits = folders.split_folders(self.root)
        rows = [
            Row(path, text.tidy(child.name), split, folder.path, None)
            for split, folder in splits.items()
            if split not in (UNSPLIT, *covered) and len(folder.folders) > 1
            for child in folders.class_folders(folder).values()
            for path in folders.class_images(child)
        ]
        if UNSPLIT in covered and any(row.split == "train" for row in rows):
            return
        if {text.class_key(row.label) for row in rows} & {
            text.class_key(row.label) for row in listed
        }:
            self.in_folders, self.chosen = rows, [one.for_training() for one in self.chosen]
        elif not self.reading.label_column:
            below = all(one.table.path.parent != self.root.path for one in self.chosen)
            if rows and below and "train" in splits and len(splits["train"].folders) > 1:
                remark("The folders were read, and not the tables, which name other classes.")
                self.chosen = []
            elif UNSPLIT in splits:
                self._question_overruled_folders(self.chosen[0])

    def _question_overruled_folders(self, one: Manifest) -> None:
        """A column such as `category` may be about something else than the folders are."""
        names = [folder.name for folder in self.root.folders if folder.has_images()]
        header = "label" if one.columns.label is None else one.table.header[one.columns.label]
        vague = text.bare_name(header).startswith(("category", "target"))
        storage = places.are_places(names) or any(text.names_no_class([name]) for name in names)
        if vague and len(names) > 1 and not storage:
            doubt(
                f"The labels may be {header!r} in {one.table.path}, or the folders "
                f"{', '.join(names[:5])}. Set data.label_column to that column, or to {FOLDERS}."
            )

    def _choose(self, paths: Iterable[Path]) -> list[Manifest]:
        opened = (manifest for path in paths for manifest in self._open(path))
        chosen = [manifest for same in by_split(opened) for manifest in self._one_of(same)]
        if chosen and not self.reading.label_column and self._folders_say_the_same(chosen):
            return []
        return chosen

    def _open(self, path: Path) -> list[Manifest]:
        """Those of the file's tables that have labels."""
        relative = path.relative_to(self.root.path)
        splits = map(text.split_in_name, (path.stem, *relative.parts[-2::-1]))
        split = next(filter(None, splits), UNSPLIT)
        if {"submission", "predictions"} & set(text.words_of(path.stem)):
            return []
        try:
            if path.suffix.lower() == ".json" and not tables.is_json_table(path):
                return []
            manifests = open_manifests(path, split, self.index, self.reading)
        except UserError as error:
            unrelated = isinstance(error, NoImagesError)
            shard = path.suffix.lower() == ".parquet" and split != UNSPLIT and not unrelated
            if text.split_name(path.stem) or shard:
                raise
            if unrelated:
                self._unrelated.append(error)
            else:
                self._problems[path], self._unreadable = error, True
            return []
        if any(one.table.is_from_suggest for one in manifests):  # It would hide all other labels.
            (doubt if path.parent == self.root.path else remark)(
                f"{path} is from `pib suggest`. To train on it, put it in the folder that the "
                "command wrote and give that folder, or give the table's own path."
            )
            return []
        self._opened += manifests
        if not (labelled := [one for one in manifests if one.labelled_rows]):
            self._note_unlabelled(manifests[0])
        return labelled

    def _note_unlabelled(self, one: Manifest) -> None:
        path = one.table.path
        self._reasons[str(path)] = UNLABELLED_TABLES
        if one.split == "test":
            reason = f"unlabelled image(s) that {path.name} lists"
            self._reasons |= dict.fromkeys((row.path for row in one.rows), reason)
        elif len(one.table.header) > 1 and not one.columns.labelled:
            self._reasons[str(path)] = UNUSED_TABLES
            self._problems[path] = one.no_label_column(self.reading)

    def _one_of(self, same: list[Manifest]) -> list[Manifest]:
        """Of the tables of one split: the plainly named one, or all if they are numbered parts."""
        plain = [manifest for manifest in same if text.split_name(manifest.table.path.stem)]
        paths = [manifest.table.path for manifest in same]
        if _are_shards(paths) or len(set(paths)) == 1:
            return same
        if len({frozenset(row[:3] for row in one.rows) for one in same}) == 1:  # Saved twice.
            return [max(same, key=lambda one: len(one.table.header))]
        if len(plain) == 1:
            return plain
        if not self.reading.label_column and all(self._folders_say_the_same([m]) for m in same):
            return []
        raise UserError(
            f"{self.root.path} has several tables, such as {paths[0]} and {paths[1]}. Give one "
            "of them, or leave the others out with data.exclude."
        )

    def _folders_say_the_same(self, chosen: list[Manifest]) -> bool:
        """Then the folders are read, since they may hold images that the table lacks. A table
        that adds something, such as splits or groups, is read itself."""
        if len(self.root.folders) < 2 or any(
            text.split_name(one.table.path.stem) or one.columns.group is not None for one in chosen
        ):
            return False
        rows = [row for manifest in chosen for row in manifest.labelled_rows]
        splits = folders.split_folders(self.root)
        tops = [f"{folder.path}{os.sep}" for folder in splits.values()]
        agree = [text.class_key(row.label) in _folder_below(tops, row.path) for row in rows]
        names = {text.class_key(folder.name) for folder in self.root.folders}
        if not any(agree) and not names & {text.class_key(row.label) for row in rows}:
            return False
        if UNSPLIT in splits and any(one.columns.split is not None for one in chosen):
            return False
        for one in chosen:
            self._reasons[str(one.table.path)] = (
                f"{UNUSED_TABLES}, since the folders name the classes"
            )
        if not all(agree):
            doubt(
                f"{rows[agree.index(False)].place} disagrees with the class folders, as "
                f"{agree.count(False):,} row(s) do. Set data.label_column to the table's column of "
                f"labels, or to {FOLDERS}."
            )
        return True


def _are_shards(paths: list[Path]) -> bool:
    matches = [_SHARD.fullmatch(path.stem) for path in paths if path.suffix.lower() == ".parquet"]
    names = [match.groups() for match in matches if match]
    if len(names) < len(paths) or len(set(names)) > 1 or len({p.parent for p in paths}) > 1:
        return False
    if (total := int(names[0][1] or 0)) > len(paths):
        remark(f"Only {len(paths)} of the {total} files that {paths[0].name} belongs to were read.")
    return True


def _folder_below(tops: list[str], path: str) -> list[str]:
    """The class that the folders would give an image, if any."""
    below = (path.removeprefix(top).partition(os.sep) for top in tops if path.startswith(top))
    return [text.class_key(name) for name, _, rest in below if rest]


def _tables_in(found: Iterable[Folder]) -> Iterator[Path]:
    files = (Path(path) for folder in found for path in folder.files)
    return (path for path in files if path.suffix.lower() in TABLE_SUFFIXES)


def _texts_with_headers(root: Folder, reading: Reading) -> Iterator[Path]:
    """A spreadsheet saves "Text" and "Unicode Text" as .txt."""
    texts = [Path(path) for path in root.files if path.lower().endswith(".txt")]
    for path in texts if len(texts) <= _MOST_TEXTS else ():
        with contextlib.suppress(UserError):
            if tables.has_header(path, reading):
                yield path


def _table_folders(folder: Folder, depth: int = 1) -> Iterator[Folder]:
    """The splits' folders, and those without images. A table in a class's folder is a note."""
    for child in folder.folders:
        if text.split_in_name(child.name) or not child.has_images():
            yield child
            if depth < _DEEPEST_TABLE:
                yield from _table_folders(child, depth + 1)
