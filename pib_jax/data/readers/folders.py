"""One folder per class, with or without `train`, `val` and `test` folders above them."""

# This runs once per image, where strings are several times quicker than pathlib.
# ruff: noqa: PTH122

import collections
import dataclasses
import os
import re
import shlex

from pib_jax.data.dataset import Listing
from pib_jax.data.readers import text
from pib_jax.data.readers.inventory import Inventory
from pib_jax.data.readers.rows import Row, numbered_listing
from pib_jax.data.readers.tree import Folder
from pib_jax.data.reading import remark
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError

_MASK_WORDS = r"masks?|seg|segmentations?|labels?|annotations?|gt|ground_?truth|trimaps?"
_MASK_FOLDER = re.compile(rf"(.*[ _-])?({_MASK_WORDS})", re.IGNORECASE)
_MASK_ENDING = re.compile(rf"[ _.-]({_MASK_WORDS})(?=[ _.-]?\d*$)", re.IGNORECASE)


def holds_classes(folder: Folder) -> bool:
    return bool(folder.folders) and not folder.loose_images


def split_folders(root: Folder) -> dict[str, Folder]:
    """The folders that are named for splits, or else the root itself as UNSPLIT."""
    named = [(split, folder) for folder in root.folders if (split := text.split_name(folder.name))]
    # `train` beside `bus` and `car`, with images of its own, is a class.
    plain = _one_each(named) if len(named) > 1 or any(holds_classes(f) for _, f in named) else {}
    wordy = [(s, f) for f in root.folders if (s := text.split_in_name(f.name)) and s not in plain]
    kinds = {*plain, *(split for split, _ in wordy)}
    # A few classes among many may be called freight_train and test_tube.
    likely = len(kinds) > 1 and 2 * len(wordy) >= len(root.folders)
    if plain or any(
        holds_classes(f) and (likely or text.names_no_class([f.name])) for _, f in wordy
    ):
        splits = plain | _one_each(wordy)
        return {split: _unwrapped(folder, split) for split, folder in splits.items()}
    return {UNSPLIT: root}


def _one_each(named: list[tuple[str, Folder]]) -> dict[str, Folder]:
    splits: dict[str, Folder] = {}
    for split, folder in named:
        if (first := splits.setdefault(split, folder)) is not folder:
            raise UserError(
                f"{first.path} and {folder.path} are both the {split} split. "
                "Keep one, or leave one out with data.exclude."
            )
    return splits


def _unwrapped(folder: Folder, split: str = "") -> Folder:
    """Below any levels that hold just one folder. That of a `split` may hold just one class."""
    while len(folder.folders) == 1 and not folder.loose_images:
        name = folder.folders[0].name
        unlabelled = split == "test" and text.UNLABELLED.fullmatch(text.fold(name))
        wraps = text.split_in_name(name) == split or text.names_no_class([name]) or unlabelled
        if split and not wraps:
            break
        (folder,) = folder.folders
    return folder


def read_folders(root: Folder, splits: dict[str, Folder]) -> Listing:
    found = {split: _class_folders(folder) for split, folder in splits.items()}
    declared = text.natural_order(found.get("train", ()))
    match = text.ClassMatcher(declared)
    rows: list[Row] = []
    for split, folders in found.items():
        for name in text.natural_order(folders):
            folder, label = folders[name], name if (n := match(name)) is None else declared[n]
            rows += (Row(path, label, split, folder.path, None) for path in folder.images())
    places = {row.label: str(row.file) for row in reversed(rows)}
    if not places:
        raise UserError(
            f"{root.path} has no class folders with images in them. Put each class's images in a "
            "folder of its own, or give the path of a CSV manifest."
        )
    main = found.get("train") or found.get(UNSPLIT, {})
    if empty := [str(folder.path) for name, folder in main.items() if name not in places]:
        remark(f"Not classes, because they hold no images: {', '.join(empty)}.")
    _remark_on_classes([folder for name, folder in main.items() if name in places])
    classes = text.natural_order(places)
    numbers = {name: number for number, name in enumerate(classes)}
    return dataclasses.replace(
        numbered_listing(rows, numbers, classes, "folders", root.path),
        not_in_train={name: places[name] for name in classes if declared and name not in declared},
        inventory=_inventory(root, {row.split: splits[row.split] for row in rows}),
    )


def _inventory(root: Folder, splits: dict[str, Folder]) -> Inventory:
    if UNSPLIT in splits:
        return Inventory(["a folder for each class"])
    places = (f"{f.path.relative_to(root.path)}/ ({split})" for split, f in splits.items())
    inventory = Inventory([f"a folder for each class, in {', '.join(places)}"])
    for other in root.folders:
        if len(other.folders) > 1 and not any(
            folder.path.is_relative_to(other.path) for folder in splits.values()
        ):
            inventory.reasons[str(other.path)] = f"image(s) in {other.name}/, which is no split"
    return inventory


def _class_folders(parent: Folder) -> dict[str, Folder]:
    folders: dict[str, Folder] = {}
    for folder in parent.folders:
        if (first := folders.setdefault(text.tidy(folder.name), folder)) is not folder:
            raise UserError(
                f"{str(first.path)!r} and {str(folder.path)!r} differ only in spaces or "
                "invisible characters. Merge them, or rename one."
            )
    return folders


def refuse_dangling_links(folder: Folder) -> None:
    """Where classes or splits lie, a link without an extension stood for one of them."""
    for path in folder.files if folder.folders else ():
        if not re.search(r"\.\w{1,7}$", path) and not os.path.exists(path):  # noqa: PTH110
            raise UserError(
                f"{path} is a link that leads nowhere. Mend it or remove it, or leave it out with "
                "data.exclude."
            )


def _remark_on_classes(classes: list[Folder]) -> None:
    """Signs that these folders are not the classes, or hold more than photos."""
    names = [folder.name for folder in classes]
    kinds = [
        " ".join(w for w in text.words_of(name) if not text.split_in_name(w)) for name in names
    ]
    splits = all(map(text.split_in_name, names)) and len(set(kinds)) == 1
    if len(names) > 1 and (splits or text.names_no_class(names)):
        remark(
            f"The folders {', '.join(names[:5])} were taken for the classes, but their names "
            "suggest parts of the data. If so, add a table of paths and labels."
        )
    masks = collections.Counter(pattern for folder in classes for pattern in _masks(folder))
    if masks:
        remark(
            f"{masks.total():,} images look like masks: they repeat the names of photos in their "
            f"class. To leave them out, set data.exclude={shlex.quote(','.join(masks))}."
        )
    else:
        _remark_on_subfolders(classes)


def _remark_on_subfolders(classes: list[Folder]) -> None:
    names, inner = [folder.name for folder in classes], list(map(_subfolders, classes))
    common = sorted(set.intersection(*inner)) if len(inner) > 1 else []
    if len(common) < 2 or 2 * len(common) < max(map(len, inner)):
        for folder, own in zip(classes, inner, strict=True):
            repeats = len(own & {text.fold(name) for name in names if name != folder.name}) > 1
            splits = sum(map(bool, map(text.split_name, own))) > 1
            if len(own) > 1 and (repeats or splits or text.split_in_name(folder.name)):
                remark(
                    f"{folder.path} was taken for one class, but looks like a data set itself. "
                    "Give that path instead, or leave it out with data.exclude."
                )
        return
    advice = f"If those are the classes, try {classes[0].path}."
    if all(map(text.split_in_name, common)):
        advice = (
            "Those splits were not used. For them, put the splits above the classes; or, if each "
            f"folder is a data set of its own, try {classes[0].path}."
        )
    remark(
        f"The folders {', '.join(names[:5])} were taken for the classes, and they hold the same "
        f"subfolders ({', '.join(common[:5])}). {advice}"
    )


def _subfolders(folder: Folder) -> set[str]:
    return {text.fold(child.name) for child in _unwrapped(folder).folders if child.has_images()}


def _masks(folder: Folder) -> list[str]:
    """For each image that is named as the mask of another, a pattern that excludes it."""
    photos, suspects = set(), []
    for path in folder.images():
        *places, name = path.removeprefix(f"{folder.path}{os.sep}").split(os.sep)  # noqa: PTH206
        stem = os.path.splitext(name)[0]
        ending = _MASK_ENDING.search(stem)
        patterns = list(filter(_MASK_FOLDER.fullmatch, places))
        if ending:
            number = "*[0-9]" if ending.end() < len(stem) else ""
            patterns.append(f"*{ending[0]}{number}.*")
        if patterns:
            suspects.append((stem[: ending.start()] if ending else stem, patterns[0]))
        else:
            photos.add(stem)
    return [pattern for stem, pattern in suspects if stem in photos]
