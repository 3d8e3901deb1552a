"""How release 0.1.0 told a folder's layout. Never change it: its runs are reopened by it."""

from pathlib import Path

from pib_jax.data.dataset import UNSPLIT, Listing
from pib_jax.data.images import is_common_image
from pib_jax.data.readers import folders, lists, tables, tfds
from pib_jax.data.readers.manifest import listing_of_manifests, open_manifest
from pib_jax.data.readers.paths import ImageIndex
from pib_jax.data.readers.text import split_files
from pib_jax.data.readers.tree import Folder, Walk
from pib_jax.data.readers.vpt_json import read_vpt_json
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError

_SUFFIXES = (".csv", ".tsv")


def read_folder(path: Path, reading: Reading) -> Listing:
    return _read(Folder(path, Walk(path, is_image=is_common_image, follows_links_up=True)), reading)


def _read(root: Folder, reading: Reading) -> Listing:
    if tfds.is_build(root.path):
        return tfds.read_any(root.path, root.path.parent.name)
    index, has_classes = ImageIndex(root), len(root.folders) > 1

    def read_manifests(files: dict[str, Path], folder: Path) -> Listing:
        manifests = [open_manifest(path, split, index, reading) for split, path in files.items()]
        name = files[UNSPLIT].stem if UNSPLIT in files else folder.name
        return listing_of_manifests(manifests, name, index, reading, folder)

    for read, files in (
        (lists.read_lists, lists.find_lists(root.path)),
        (read_vpt_json, split_files(root.path, (".json",))),
        (read_manifests, split_files(root.path, _SUFFIXES)),
    ):
        if "train" in files or (files and not has_classes):
            return read(files, root.path)
    for table in (Path(path) for path in root.files if path.lower().endswith(_SUFFIXES)):
        if not has_classes or _gives_the_labels(table, index, reading):
            return read_manifests({UNSPLIT: table}, root.path)
    if len(root.folders) == 1 and folders.is_wrapper(root.folders[0]):
        return _read(root.folders[0], reading)
    return folders.read_folders(root, folders.plain_splits(root))


def _gives_the_labels(table: Path, index: ImageIndex, reading: Reading) -> bool:
    try:
        headed = tables.has_header(table, reading)
        rows = open_manifest(table, UNSPLIT, index, reading).rows if headed else []
    except UserError:
        return False
    names = {child.name.casefold() for child in index.folder.folders}
    return bool(rows) and not any(
        not row.label or row.label.casefold() in names or Path(row.path).parent.name == row.label
        for row in rows
    )
