"""One folder per class, with or without `train`, `val` and `test` folders above them.

```text
photos/cat/1.jpg          photos/train/cat/1.jpg
photos/dog/2.jpg    or    photos/val/cat/2.jpg
                          photos/test/dog/3.jpg
```

- A split's folder is named `train` or `training`; `val`, `valid`, `validation` or `dev`; or `test`
  or `testing`, in any letter case. The name may have more words, as in `training_set`, and the
  folder may be doubled, as in `seg_train/seg_train/`.
- A class's images may lie in subfolders. Numbered classes sort by value, and `Oak` and `oak` are
  one class. Every class must have a folder in `train`.
- Links are followed, but not to a folder above them. Folders more than 64 levels deep are refused,
  and so are links that reach one folder in more than 16 ways.

The run stops if the folders do not look like classes: they have names such as `images_part_1`, they
all hold the same named subfolders, or one looks like a data set itself. If they are the classes
after all, set `data.label_column=folders`. Pascal VOC's and LabelMe's annotation files are not
read.
"""

import dataclasses
import os
import re
from collections.abc import Iterator

from pib_jax.data.dataset import Listing
from pib_jax.data.readers import text
from pib_jax.data.readers.inventory import Inventory, doubt
from pib_jax.data.readers.rows import Row, numbered_listing
from pib_jax.data.readers.tree import Folder
from pib_jax.data.readers.unlabelled import says_no_label, without_label
from pib_jax.data.reading import FOLDERS, remark
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError

_CONFIRM = f"If they are the classes, set data.label_column={FOLDERS}."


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
        blank = says_no_label(name) or text.PLACEHOLDER.fullmatch(text.fold(name))
        unlabelled = split == "test" and blank
        wraps = text.split_in_name(name) == split or text.names_no_class([name]) or unlabelled
        if split and not wraps:
            break
        (folder,) = folder.folders
    return folder


def read_folders(root: Folder, splits: dict[str, Folder], confirmed: bool) -> Listing:
    """`confirmed` is the user's word that the folders are the classes."""
    found = {split: class_folders(folder) for split, folder in splits.items()}
    main = found.get("train") or found.get(UNSPLIT, {})
    names = _class_names([main, *found.values()])
    rows = [
        Row(path, names[name], split, folders[name].path, None)
        for split, folders in found.items()
        for name in text.natural_order(folders)
        for path in class_images(folders[name])
    ]
    places = {row.label: str(row.file) for row in reversed(rows)}
    if not places:
        raise UserError(
            f"{root.path} has no class folders with images in them. Put each class's images in a "
            "folder of its own, or give the path of a table of labels. Unlabelled images are for "
            "`pib predict`."
        )
    if empty := [str(folder.path) for name, folder in main.items() if names[name] not in places]:
        remark(f"Not classes, because they hold no images: {', '.join(empty)}.")
    if not confirmed:
        _question_classes([folder for folder in main.values() if folder.has_images()])
    classes, declared = text.natural_order(places), {names[n] for n in found.get("train", ())}
    numbers = {name: number for number, name in enumerate(classes)}
    return dataclasses.replace(
        numbered_listing(rows, numbers, classes, "folders", root.path),
        not_in_train={name: places[name] for name in classes if declared and name not in declared},
        inventory=_inventory(root, {row.split: splits[row.split] for row in rows}),
    )


def _class_names(splits: list[dict[str, Folder]]) -> dict[str, str]:
    """Names that read the same are one class, as in a table. The first split's spelling wins."""
    usual: dict[str, str] = {}
    names = {}
    for folders in splits:
        sizes = [(len(list(folder.images())), name) for name, folder in folders.items()]
        for _, name in sorted(sizes, reverse=True):
            names[name] = usual.setdefault(text.class_key(name), name)
            if names[name] != name and names[name] in folders:
                remark(f"Reading {folders[name].path} as the class {names[name]!r}.")
    return names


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


def class_folders(parent: Folder) -> dict[str, Folder]:
    folders: dict[str, Folder] = {}
    for folder in parent.folders:
        if (first := folders.setdefault(text.tidy(folder.name), folder)) is not folder:
            raise UserError(
                f"{str(first.path)!r} and {str(folder.path)!r} differ only in spaces or "
                "invisible characters. Merge them, or rename one."
            )
    blank = without_label(folders, lambda name: parent.walk.keeps(str(folders[name].path)))
    return {name: folder for name, folder in folders.items() if name not in blank}


def class_images(folder: Folder) -> list[str]:
    """Without those in a folder such as `oak/unlabelled`, unless the class has no others."""

    def labelled(parent: Folder) -> Iterator[str]:
        for entry in parent.contents[0]:
            if not isinstance(entry, Folder):
                yield from [entry] * (entry in parent.loose_images)
            elif not says_no_label(entry.name) or entry.walk.keeps(str(entry.path)):
                yield from labelled(entry)

    return list(labelled(folder)) or list(folder.images())


def refuse_dangling_links(folder: Folder) -> None:
    """Where classes or splits lie, a link without an extension stood for one of them."""
    for path in folder.files if folder.folders else ():
        if not re.search(r"\.\w{1,7}$", path) and not os.path.exists(path):  # noqa: PTH110
            raise UserError(
                f"{path} is a link that leads nowhere. Repair or remove it, or leave it out with "
                "data.exclude."
            )


def _question_classes(classes: list[Folder]) -> None:
    """Signs that these folders are not the classes."""
    names, inner = [folder.name for folder in classes], list(map(_subfolders, classes))
    shown = ", ".join(names[:5])
    kinds = {" ".join(w for w in text.words_of(n) if not text.split_in_name(w)) for n in names}
    splits = all(map(text.split_in_name, names)) and len(kinds) == 1
    if len(names) > 1 and (splits or text.names_no_class(names)):
        doubt(
            f"The names of the folders {shown} in {classes[0].path.parent} suggest parts of the "
            f"data. If so, add a table of paths and labels. {_CONFIRM}"
        )
    shared = sorted(set.intersection(*inner)) if len(inner) > 1 else []
    common = [n for n in shared if text.split_in_name(n) or not text.names_no_class([n])]
    # Names such as p01 and cam2 are of subjects and cameras; and so are numbers, if there are more
    # of those than each has images.
    small = bool(common) and len(common) ** 2 > len(list(classes[0].images()))
    common = [n for n in common if not (small if n.isdecimal() else n[-1:].isdecimal())]
    if len(common) > 1 and 2 * len(common) >= max(map(len, inner)):
        advice = f"If those are the classes, try {classes[0].path}."
        if all(map(text.split_in_name, common)):
            advice = (
                "To use those splits, put them above the classes; or, if each folder is a data set "
                f"of its own, try {classes[0].path}."
            )
        doubt(
            f"The folders {shown} hold the same subfolders ({', '.join(common[:5])}). {advice} "
            f"If {shown} are the classes, set data.label_column={FOLDERS}."
        )
    known = set(map(text.fold, names))
    for folder, own in zip(classes, inner, strict=True):
        others = (own & known) - {text.fold(folder.name)}
        repeats = sum(not name.isdecimal() for name in others) > 1
        splits = sum(map(bool, map(text.split_name, own))) > 1
        if len(own) > 1 and (repeats or splits or text.split_in_name(folder.name)):
            doubt(
                f"{folder.path} lies among {shown}, but looks like a data set itself. Give that "
                f"path instead, or leave it out with data.exclude. {_CONFIRM}"
            )


def _subfolders(folder: Folder) -> set[str]:
    return {text.fold(child.name) for child in _unwrapped(folder).folders if child.has_images()}
