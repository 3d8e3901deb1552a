"""Opens any data source by its name or path."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pib_jax.data import benchmarks, download, report
from pib_jax.data.dataset import UNSPLIT, Dataset, Listing
from pib_jax.data.images import DEEPEST_FOLDER, is_image_file, list_folder, too_deep
from pib_jax.data.inspection import inspect_listing
from pib_jax.data.sources import digits, folders, lists, manifest, packed, synthetic, tfds
from pib_jax.data.sources.arrays import IN_MEMORY
from pib_jax.data.sources.text import split_files
from pib_jax.data.sources.vpt_json import read_vpt_json
from pib_jax.data.splits import SplitRule
from pib_jax.data.tasks import TASKS, canonical_source, task_named
from pib_jax.errors import UserError, unknown_choice
from pib_jax.storage import local_path

BUILT_IN: dict[str, Callable[[], Listing]] = {
    "demo/digits": digits.read_digits,
    **{name: functools.partial(synthetic.read_synthetic, name) for name in synthetic.TASKS},
}
"""Sources that need no files from the user."""

TFDS_PREFIX = "tfds:"
_TFDS_NAME = re.compile(r"\w+(/\w[\w.+=-]*)?(:\d+\.[\d*]+\.[\d*]+)?")


def locate(source: str, root: str = "") -> None:
    """Refuses an unknown task or a missing path, without reading any data."""
    source = canonical_source(source)
    if source in BUILT_IN:
        return
    if source.startswith(TFDS_PREFIX) and not _TFDS_NAME.fullmatch(source[len(TFDS_PREFIX) :]):
        raise UserError(f"{source!r} is not of the form tfds:NAME[/CONFIG][:VERSION].")
    if source in TASKS or source.startswith(TFDS_PREFIX):
        if not tfds.data_dir(root).is_dir() and root:
            raise UserError(
                f"data.root is {root}, which is not a folder. Correct it, or create it."
            )
    elif not source.strip():
        raise UserError("data.source is empty. Give a path, or a task such as vtab/eurosat.")
    elif not _exists(source):
        if source.startswith(IN_MEMORY):
            raise UserError("The run learnt from images in memory, and did not keep them.")
        family = source.partition("/")[0]
        if siblings := [s for s in (*TASKS, *BUILT_IN) if s.startswith(f"{family}/")]:
            raise unknown_choice("task", source, siblings)
        hint = f" For the benchmark task, write {task}." if (task := task_named(source)) else ""
        raise UserError(f"{source} does not exist.{hint}")


def _exists(source: str) -> bool:
    try:
        return local_path(source).exists()
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot reach {source}: {getattr(error, 'strerror', error)}.") from None


def open_dataset(
    source: str,
    *,
    root: str = "",
    split_seed: int = 0,
    val_fraction: float = 0.15,
    test_fraction: float = 0.15,
    skip_unreadable: bool = False,
    split_file: Path | None = None,
    classes: Sequence[str] | None = None,
    workers: int = 0,
    listing: Listing | None = None,
) -> Dataset:
    """Reads, checks and splits a data set. A TFDS data set is built on first use.

    `split_file` holds an earlier `Dataset.split_record`, and then decides the split. `classes`
    are those of a trained model: labels are matched to them by name, no training split is
    needed, and unsplit images all become the test split. `listing` stands in for the source.
    """
    rule = SplitRule(split_seed, val_fraction, test_fraction)
    listing = listing or read_listing(source, root)
    found = inspect_listing(listing, rule, split_file=split_file, classes=classes, workers=workers)
    if not skip_unreadable:
        report.refuse_unreadable(found, source, root)
    if not found.dataset.splits:
        raise UserError(f"{source} has no readable image.")
    if classes is None and (reason := report.why_untrainable(found)):
        raise UserError(f"{source} {reason}")
    report.warn(found, source, root)
    return found.dataset


def read_listing(source: str, root: str = "", manual_dir: Path | None = None) -> Listing:
    """What a source holds, before any image is decoded."""
    locate(source, root)
    source = canonical_source(source)
    if source in BUILT_IN:
        return BUILT_IN[source]()
    if source in TASKS:
        return benchmarks.read_task(source, tfds.data_dir(root), manual_dir)
    if source.startswith(TFDS_PREFIX):
        name, folder = source.removeprefix(TFDS_PREFIX), tfds.data_dir(root)
        built = tfds.find_built(folder, name, exact=True)
        if built is None:
            tfds.classification_keys(download.make_builder(name, folder).info, source)
            built = download.build(name, folder, source, manual_dir)
        return tfds.read_any(built, source)
    path = Path(source).expanduser().absolute()
    return _read_folder(path) if path.is_dir() else _read_file(path)


def _read_file(path: Path) -> Listing:
    name = path.name.lower()
    if name.endswith(packed.SUFFIX):
        return packed.read_packed(path)
    if name.endswith((".zip", ".tar", ".gz", ".tgz", ".rar", ".7z")):
        raise UserError(f"{path} is an archive. Unpack it, and give the folder.")
    if is_image_file(path):
        raise UserError(f"{path} is one image. Give a folder of class folders, or a CSV manifest.")
    if name.endswith(".json"):
        return read_vpt_json({UNSPLIT: path}, path.parent)
    if name.endswith((".txt", ".lst", ".list")) and not manifest.has_header(path):
        return lists.read_lists({UNSPLIT: path}, path.parent)
    return manifest.read_manifest(path)


def _read_folder(folder: Path, depth: int = 0) -> Listing:
    if depth > DEEPEST_FOLDER:
        raise too_deep(folder.parents[depth - 1])
    if (folder / "dataset_info.json").is_file() and (folder / "features.json").is_file():
        return tfds.read_any(folder, folder.parent.name)
    children = folders.subfolders(folder)
    has_classes = len(children) > 1
    # A lone test.txt beside class folders is more likely a note than a split.
    for read, files in (
        (lists.read_lists, lists.find_lists(folder)),
        (read_vpt_json, split_files(folder, (".json",))),
        (manifest.read_split_manifests, split_files(folder, manifest.SUFFIXES)),
    ):
        if "train" in files or (files and not has_classes):
            return read(files, folder)
    tables = [e.path for e in list_folder(folder) if e.name.lower().endswith(manifest.SUFFIXES)]
    if has_classes:
        tables = [table for table in tables if _labels_these_folders(Path(table), children)]
    if tables:
        if len(tables) > 1:
            raise UserError(f"{folder} has several manifests. Give one, such as {tables[0]}.")
        return manifest.read_manifest(Path(tables[0]))
    if len(children) == 1 and folders.is_wrapper(children[0]):
        return _read_folder(children[0], depth + 1)
    return folders.read_folders(folder)


def _labels_these_folders(table: Path, children: Sequence[Path]) -> bool:
    """Whether a table beside several folders gives the classes, because their names do not."""
    try:
        rows = manifest.manifest_rows(table) if manifest.has_header(table) else []
    except UserError as error:
        logging.getLogger(__name__).warning("Reading class folders, not the table: %s", error)
        return False
    names = {child.name.casefold() for child in children}
    return bool(rows) and not any(
        row.label.casefold() in names or Path(row.path).parent.name == row.label for row in rows
    )
