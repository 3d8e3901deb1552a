"""Tells how a user's folder or file is laid out, reads it, and says what became of each file."""

import dataclasses
import os
from pathlib import Path

from pib_jax.data.dataset import Listing
from pib_jax.data.images import is_image_file
from pib_jax.data.readers import folders, forms, labelling, lists, packed, tables, tfds
from pib_jax.data.readers.folder_tables import FolderTables
from pib_jax.data.readers.given_groups import with_given_groups
from pib_jax.data.readers.inventory import TABLE_SUFFIXES, Doubt, Inventory
from pib_jax.data.readers.manifest import by_split, open_manifests
from pib_jax.data.readers.masks import MASKS, find_masks
from pib_jax.data.readers.paths import ImageIndex, PathFinder
from pib_jax.data.readers.table_listing import listing_of_manifests
from pib_jax.data.readers.text import names_no_class, split_files, split_in_name, split_name
from pib_jax.data.readers.tree import Folder, Walk
from pib_jax.data.readers.unlabelled import says_no_label
from pib_jax.data.reading import COLUMN_KEYS, FOLDERS, Reading, collecting_remarks
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".rar", ".7z")


def read_path(path: Path, reading: Reading) -> Listing:
    """What the readers doubt is refused, and a table's repeated rows count once."""
    listing = read_as_listed(path, reading)
    if inventory := listing.inventory:
        for sentence in inventory.remarks:
            if isinstance(sentence, Doubt):
                raise UserError(str(sentence))
        rows = listing.table[["path", "given_split"]].tolist()
        first = {row: n for n, row in reversed(list(enumerate(rows)))}
        if listing.variant == "manifest" and (repeats := len(rows) - len(first)):
            inventory.layout.append(f"{repeats:,} repeated row(s), read once")
            listing = dataclasses.replace(listing, table=listing.table[sorted(first.values())])
    return with_given_groups(forms.settled(listing))


def read_as_listed(path: Path, reading: Reading) -> Listing:
    is_folder = path.is_dir()
    # A table in labels/ has its images in a folder beside that one.
    place = path if is_folder else path.parent
    apart = not is_folder and names_no_class([place.name]) and not split_in_name(place.name)
    if apart and not Folder(place).has_images():
        place = place.parent
    root = Folder(place, Walk(place, reading.exclude))
    with collecting_remarks() as remarks:
        if is_folder:
            masks = find_masks(root.all_files(), root.walk)
            root = root.without(masks.sure, MASKS) if masks.sure else root
            listing = _read_folder(root, reading)
            masks.question(listing.table["path"] if listing.variant == "folders" else ())
        else:
            listing = _read_file(path, root, reading)
    if listing.variant != "manifest":
        reading.refuse_unused(f"{path}, where no table gives the labels", *COLUMN_KEYS)
    if listing.variant not in ("manifest", "folders"):
        reading.refuse_unused(f"{path}, which is neither class folders nor a table", "exclude")
    if listing.inventory:
        images = listing.table["path"].tolist()
        # A table's own folder may hold anything, so only those of its images are accounted for.
        listed = (*images, *listing.inventory.reasons.keys() - {str(path)})
        places = () if is_folder else sorted(set(map(os.path.dirname, listed)))
        theirs = (Folder(Path(place), root.walk) for place in places if Path(place).is_dir())
        listing.inventory.sort_files([root] if is_folder else theirs, images, whole=is_folder)
        listing.inventory.remarks += remarks
    return dataclasses.replace(listing, reading=reading)


def _read_file(path: Path, root: Folder, reading: Reading) -> Listing:
    name = path.name.lower()
    if name.endswith(packed.SUFFIX):
        return packed.read_packed(path)
    if name.endswith(_ARCHIVES):
        raise UserError(f"{path} is an archive. Unpack it, and give the folder.")
    if is_image_file(path):
        raise UserError(
            f"{path} is one image. Give a folder of class folders, or a table of labels."
        )
    is_text = name.endswith((".txt", ".lst", ".list")) and not tables.has_header(path, reading)
    if is_text or (name.endswith(".json") and not tables.is_json_table(path)):
        return _read_lists({UNSPLIT: path}, path.parent)
    index, reading = ImageIndex(root), dataclasses.replace(reading, only_tables=True)
    splits = by_split(open_manifests(path, UNSPLIT, index, reading))
    return listing_of_manifests(
        [one for same in splits for one in same], index, reading, path.parent
    )


def _read_lists(files: dict[str, Path], folder: Path) -> Listing:
    used, names = list(map(str, files.values())), PathFinder(folder)("classes.txt")
    is_json = used[0].lower().endswith(".json")
    listing = (lists.read_vpt_json if is_json else lists.read_lists)(files, folder)
    used += [names] * (not is_json and Path(names).is_file())
    how = f"lists of paths and labels: {', '.join(Path(path).name for path in used)}"
    return dataclasses.replace(listing, inventory=Inventory([how], used))


def _read_folder(root: Folder, reading: Reading) -> Listing:
    if tfds.is_build(root.path):
        return tfds.read_any(root.path, root.path.parent.name)
    if added := labelling.splits_of_tables(root.path):
        return _read_added_labels(added, root, reading)
    has_classes, jsons = len(root.folders) > 1, split_files(root.files, ".json")
    mappings = {split: path for split, path in jsons.items() if not tables.is_json_table(path)}
    # A lone test.txt beside class folders is more likely a note than a split.
    for files in (lists.find_lists(root.files), mappings):
        if reading.label_column != FOLDERS and ("train" in files or (files and not has_classes)):
            return _read_lists(files, root.path)

    found = FolderTables(root, dataclasses.replace(reading, only_tables=_has_no_classes(root)))
    inner = [folder for folder in root.folders if not _is_aside(folder)] or root.folders
    alone = len(root.folders) == 1 or not any(split_in_name(folder.name) for folder in inner)
    if not found.chosen and len(inner) == 1 and alone and _only_wraps(inner[0]):
        listing = _read_folder(inner[0], reading)
    elif found.chosen:
        listing = listing_of_manifests(
            found.chosen, found.index, reading, root.path, found.in_folders
        )
    else:
        splits = folders.split_folders(root)
        for folder in (root, *splits.values()):
            folders.refuse_dangling_links(folder)
        found.refuse_unless_classes(splits)
        listing = folders.read_folders(root, splits, reading.label_column == FOLDERS)
    return found.complete(listing)


def _read_added_labels(splits: dict[Path, str], root: Folder, reading: Reading) -> Listing:
    index = ImageIndex(root)
    opened = [one for pair in splits.items() for one in open_manifests(*pair, index, reading)]
    if not any(one.labelled_rows for one in opened if labelling.is_to_label(one.table.path)):
        raise UserError(
            f"{root.path} has no new label yet. Fill in {labelling.TO_LABEL}, or move the table "
            "that the page saved into this folder."
        )
    hard = (
        one for one in opened if one.split == "train" and one.table.path.name != labelling.LABELLED
    )
    listing = listing_of_manifests(opened, index, reading, root.path)
    return dataclasses.replace(
        listing, hard_cases=frozenset(row.path for one in hard for row in one.rows)
    )


def _has_no_classes(root: Folder) -> bool:
    """Whether its folders of images are too few for classes, or are only those of the splits."""
    inner = [folder for folder in root.folders if folder.has_images()]
    if inner and all(split_in_name(folder.name) for folder in inner):
        return all(map(_has_no_classes, inner))
    return len(inner) < 2 and all(map(_has_no_classes, inner))


def _is_aside(folder: Folder) -> bool:
    """Unlabelled images, or a folder such as `labels` that has no photos."""
    if says_no_label(folder.name):
        return not folder.walk.keeps(str(folder.path))
    return names_no_class([folder.name]) and not folder.has_images()


def _only_wraps(folder: Folder) -> bool:
    """Whether a lone folder is just the level that unpacking an archive adds."""
    has_table = any(path.lower().endswith(TABLE_SUFFIXES) for path in folder.files)
    return (has_table or folders.holds_classes(folder)) and not split_name(folder.name)
