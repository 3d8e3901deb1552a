"""One folder per class, with or without `train`, `val` and `test` folders above them."""

import logging
from pathlib import Path

from pib_jax.data.dataset import UNSPLIT, FileSource, Listing, StoredSource
from pib_jax.data.images import images_under, is_image_file, list_folder
from pib_jax.data.sources.text import ClassMatcher, natural_order, split_name, tidy
from pib_jax.errors import UserError

_warn = logging.getLogger(__name__).warning


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in list_folder(folder) if entry.is_dir()]


def loose_images(folder: Path) -> int:
    return sum(entry.is_file() and is_image_file(entry.path) for entry in list_folder(folder))


def is_wrapper(folder: Path) -> bool:
    """Whether a lone folder is just the level that unpacking an archive adds."""
    return not split_name(folder.name) and bool(subfolders(folder)) and not loose_images(folder)


def read_folders(root: Path) -> Listing:
    found = {split: _class_folders(folder) for split, folder in _split_folders(root).items()}
    declared = natural_order(found.get("train", ()))
    match = ClassMatcher(declared)
    images: dict[str, list[tuple[str, str]]] = {}
    places: dict[str, str] = {}
    for split, folders in found.items():
        for name in natural_order(folders):
            known = match(name)
            name_in_train = name if known is None else declared[known]
            for path in images_under(folders[name]):
                images.setdefault(split, []).append((path, name_in_train))
                places.setdefault(name_in_train, str(folders[name]))
    if not places:
        raise UserError(
            f"{root} has no class folders with images in them. Put each class's images in a "
            "folder of its own, or give the path of a CSV manifest."
        )
    main = found.get("train") or found.get(UNSPLIT, {})
    if empty := [str(folder) for name, folder in main.items() if name not in places]:
        _warn("Not classes, because they hold no images: %s.", ", ".join(empty))
    classes = natural_order(places)
    numbers = {name: number for number, name in enumerate(classes)}
    splits: dict[str, StoredSource] = {
        split: FileSource([path for path, _ in rows], [numbers[name] for _, name in rows])
        for split, rows in images.items()
    }
    strays = {name: place for name, place in places.items() if declared and name not in declared}
    return Listing(root.name, classes, splits, "folders", root, strays=strays)


def _split_folders(root: Path) -> dict[str, Path]:
    folders = subfolders(root)
    named = [(split, folder) for folder in folders if (split := split_name(folder.name))]
    # `train` beside `bus` and `car`, with images of its own, is a class.
    if len(named) < 2 and not any(subfolders(f) and not loose_images(f) for _, f in named):
        return {UNSPLIT: root}
    splits: dict[str, Path] = {}
    for split, folder in named:
        if splits.setdefault(split, folder) != folder:
            raise UserError(f"{splits[split]} and {folder} are both the {split} split. Keep one.")
    if others := [folder.name for folder in folders if folder not in splits.values()]:
        _warn("In %s, left out what is not train, val or test: %s.", root, ", ".join(others))
    return splits


def _class_folders(parent: Path) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for folder in subfolders(parent):
        if folders.setdefault(tidy(folder.name), folder) != folder:
            raise UserError(
                f"{str(folders[tidy(folder.name)])!r} and {str(folder)!r} differ only in spaces or "
                "invisible characters. Merge them, or rename one."
            )
    if count := loose_images(parent):
        _warn("Left out %d image(s) that lie directly in %s, in no class folder.", count, parent)
    return folders
