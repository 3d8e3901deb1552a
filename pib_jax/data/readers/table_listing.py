"""Joins the manifests of a data set into its listing, without the rows that must not train."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pib_jax.data.dataset import Listing
from pib_jax.data.readers import label_sets
from pib_jax.data.readers.column_cells import truth
from pib_jax.data.readers.column_names import named
from pib_jax.data.readers.inventory import UNLABELLED_TABLES, Inventory, doubt
from pib_jax.data.readers.manifest import Manifest
from pib_jax.data.readers.masks import MASKS, find_masks, mask_words
from pib_jax.data.readers.paths import ImageIndex
from pib_jax.data.readers.rows import NO_VALUE, Row, listing_of, numbered_listing
from pib_jax.data.readers.table_rows import NO_LABEL
from pib_jax.data.readers.text import PLACEHOLDER, bare_name, fold, tidy
from pib_jax.data.readers.tree import Walk
from pib_jax.data.readers.unlabelled import without_label
from pib_jax.data.reading import NONE, SET, Reading, remark
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError

_PRESENCE = re.compile(r"(is|has)?(present|presence|value|confidence|positive|applies|label)")


def listing_of_manifests(
    manifests: Sequence[Manifest],
    index: ImageIndex,
    reading: Reading,
    root: Path,
    in_folders: Sequence[Row] = (),
) -> Listing:
    """Several manifests are splits, or parts of one. Other splits may be `in_folders`."""
    inventory, rows = Inventory(["a table"]), []
    told = reading.split_column not in ("", NONE) and not reading.optional
    if told and not any(named(one.table.header, "split", reading) for one in manifests):
        raise UserError(
            f"{manifests[0].table.lacks(reading.split_column)} Correct data.split_column."
        )
    for manifest in manifests:
        if not manifest.columns.labelled:
            raise manifest.no_label_column(reading)
        rows += manifest.rows
        if manifest.split == "train" and not reading.split_column:
            _question_test_folder(manifest, index)
    rows += in_folders
    walk = index.folder.walk
    if several := _are_sets(manifests, rows, reading):
        exported = {one.table.path for one in manifests if one.table.has_gaps}
        rows = [
            r._replace(label="") if r.label == NO_LABEL and r.file in exported else r for r in rows
        ]
    rows = _without_masks(_without_unlabelled(rows, walk, inventory), walk, inventory)
    rows = _without_placeholders(_split_by_folder(rows, index, reading, inventory), inventory)
    if not rows:
        raise UserError(f"{manifests[0].table.path} has no labelled image that is left to read.")
    names: tuple[str, ...] = ()
    if several:
        rows, names = _as_sets(manifests, rows, inventory)
        if not (names or reading.optional):
            raise UserError(f"No image of {manifests[0].table.path} has a label.")
    for row in rows:
        if not row.label:
            formula = " If it has a formula, open and save the workbook." * bool(row.sheet)
            raise UserError(
                f"{row.place}: the row has no label. Fill it in, write 'unlabelled', or remove "
                f"the row.{formula}"
            )
    files = {row.file for row in rows}
    used = [manifest for manifest in manifests if manifest.table.path in files]
    if len(used) > 1:
        inventory.layout[0] = inventory.layout[0].replace("a table", f"{len(used)} tables")
    for manifest in used:
        inventory.tables.append(str(manifest.table.path))
        inventory.layout.append(manifest.describe(root))
        inventory.add_cells(manifest.other_cells())
        for sentence in manifest.remarks:
            remark(sentence)
    for split, folder in {row.split: row.file for row in in_folders}.items():
        inventory.layout.append(
            f"{os.path.relpath(folder, root)}/ ({split}): a folder for each class"
        )
    grouped = (manifest.group_name for manifest in used if manifest.group_name)
    alone = len(manifests) == 1 and manifests[0].split == UNSPLIT
    if several:
        texts = {text: number for number, text in enumerate(dict.fromkeys(r.label for r in rows))}
        listing = numbered_listing(rows, texts, [*texts], "manifest", root)
    else:
        listing = listing_of(rows, "manifest", root)
    headers = (m.table.header[m.columns.label] for m in used if m.columns.label is not None)
    return dataclasses.replace(
        listing,
        outputs=names,
        by_columns=any(one.marked_names for one in used),
        label_column=tidy(next(headers, "")),
        name=manifests[0].table.path.stem if alone else root.name,
        inventory=inventory,
        group_name=next(grouped, ""),
    )


def _are_sets(manifests: Sequence[Manifest], rows: list[Row], reading: Reading) -> bool:
    if any(one.marked_names for one in manifests):
        return True
    if reading.form:
        return reading.form == SET
    exported = all(one.table.has_gaps for one in manifests)
    return label_sets.are_sets([row for row in rows if row.label != NO_LABEL], exported)


def _as_sets(
    manifests: Sequence[Manifest], rows: list[Row], inventory: Inventory
) -> tuple[list[Row], tuple[str, ...]]:
    """With each image's set as its label; and all of the names."""
    first, *others = manifests
    if names := next(filter(None, (one.marked_names for one in manifests)), ()):
        if len(set(names)) < len(names):
            raise UserError(f"{first.table.place}: two columns of labels have the same name.")
        for one in (first, *others):
            if {tidy(one.table.header[column]) for column in one.columns.one_hot} != set(names):
                raise UserError(f"{one.table.place} needs the columns {', '.join(names)}, too.")
    else:
        for one in manifests:
            _refuse_absences(one)
        rows, names = label_sets.merged(rows)
    tested = [row for row in rows if row.split == "test"]
    if len(rows) > len(tested) and all(row.label == label_sets.EMPTY for row in tested):
        for row in tested:  # A competition withholds them.
            inventory.reasons[row.path] = f"unlabelled image(s) that {row.file.name} lists"
        rows = [row for row in rows if row.split != "test"]
    return rows, names


def _refuse_absences(one: Manifest) -> None:
    """With a row for each label, as from pandas' `melt`, another column may deny some."""
    paths, labels = ({row[field] for row in one.rows} for field in (0, 1))
    is_grid = len(labels) > 1 and len({row[:2] for row in one.rows}) == len(paths) * len(labels)
    for column, name in enumerate(one.table.header if len(one.rows) > len(paths) else ()):
        marks = {truth(line.cell(column)) for line in one.table.lines}
        if marks == {True, False} and (is_grid or _PRESENCE.fullmatch(bare_name(name))):
            raise UserError(
                f"{one.table.place}: {name!r} seems to say which labels an image lacks. Give each "
                "label a column of its own; or remove those rows, and that column."
            )


def _question_test_folder(one: Manifest, index: ImageIndex) -> None:
    if one.columns.split is None and not one.table.pictures:
        splits = [index.split_of(row.path) for row in one.rows]
        if {"train", "test"} <= set(splits):
            doubt(
                f"{one.table.path} is named for training, but lists {splits.count('test'):,} "
                "image(s) in a test folder. Rename it to keep them apart; or, to train on them, "
                f"set data.split_column={NONE}."
            )


def _split_by_folder(
    rows: list[Row], index: ImageIndex, reading: Reading, inventory: Inventory
) -> list[Row]:
    """A table without splits takes those of the folders that its images lie in."""
    if reading.split_column == NONE or any(row.split != UNSPLIT for row in rows):
        return rows
    splits = [index.split_of(row.path) or "" for row in rows]
    # With a class in the folder's name, as in test_tube, each folder has one label.
    trained = {row.label for row, split in zip(rows, splits, strict=True) if split == "train"}
    if len(set(splits) - {""}) < 2 or len(trained) < 2:
        return rows
    if not all(splits):
        doubt(
            f"The images lie in folders for the splits, but {splits.count(''):,} lie in none, such "
            f"as {rows[splits.index('')].path}. Move those; or, to draw a new split, set "
            f"data.split_column={NONE}."
        )
        return rows
    inventory.layout[0] += ", with the splits of the images' folders"
    return [row._replace(split=split) for row, split in zip(rows, splits, strict=True)]


def _without_placeholders(rows: list[Row], inventory: Inventory) -> list[Row]:
    """A competition withholds its test labels, and leaves the cells empty or writes -1."""
    tested = {row.label for row in rows if row.split == "test"}
    others = {row.label for row in rows if row.split != "test"}
    if len(tested) != 1 or tested <= others or not others:
        return rows
    (label,) = tested
    if not (NO_VALUE.fullmatch(label) or PLACEHOLDER.fullmatch(fold(label))):
        return rows
    for row in rows:
        if row.split == "test":
            marked = f", with {label!r} for a label" if label else ""
            inventory.reasons[row.path] = f"unlabelled image(s) that {row.file.name} lists{marked}"
            inventory.reasons[str(row.file)] = UNLABELLED_TABLES
    if any(row.column for row in rows if row.split == "test"):
        remark("The test images are unlabelled, and were left out.")
    return [row for row in rows if row.split != "test"]


def _without_unlabelled(rows: list[Row], walk: Walk, inventory: Inventory) -> list[Row]:
    blank = {NO_LABEL, *without_label({row.label for row in rows}, walk.keeps)}
    for row in rows:
        if row.label in blank:
            inventory.reasons[row.path] = f"unlabelled image(s) that {row.file.name} lists"
    return [row for row in rows if row.label not in blank]


def _without_masks(rows: list[Row], walk: Walk, inventory: Inventory) -> list[Row]:
    """A table that was made by listing a folder has its masks too."""
    masks = find_masks((row.path for row in rows), walk)
    # Plain images with a label of their own may be a class.
    labels = {row.label for row in rows if row.path not in masks.sure}
    own = (row.path for row in rows if row.label not in labels and not mask_words(row.label))
    masks._replace(unsure=masks.unsure.union(own)).question(row.path for row in rows)
    inventory.reasons |= dict.fromkeys(masks.sure, MASKS)
    return [row for row in rows if row.path not in masks.sure]
