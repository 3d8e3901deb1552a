"""Opens any data source by its name or path.

`data.source`, `--data` and `pib check` take any of these:

- The path of class folders, a table, or list files.
- A benchmark task: `vtab/TASK`, `fgvc/TASK` or `hta/TASK`.
- `tfds:NAME[/CONFIG][:VERSION]`: any TensorFlow Datasets set with one image and one class to a
  record. Records whose label is withheld are left out.
- `demo/digits`: scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI).
- `synthetic/angle`, `synthetic/position` or `synthetic/count`: generated triangles of 64 px, with
  800 training, 200 validation and 2,000 test images. They stand in for VTAB's Structured tasks
  where nothing can be downloaded.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pib_jax.data import reopen
from pib_jax.data.benchmarks import local
from pib_jax.data.benchmarks.tasks import TASKS, canonical_source, task_named
from pib_jax.data.checks import report
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.inspection import inspect_listing
from pib_jax.data.readers import digits, forms, layouts, synthetic, tfds
from pib_jax.data.readers.arrays import IN_MEMORY
from pib_jax.data.reading import COLUMN_KEYS, Reading
from pib_jax.data.splits import EarlierSplit, SplitRule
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


def source_path(source: str) -> Path:
    return Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (never raises)


def open_dataset(
    source: str,
    *,
    root: str = "",
    split_seed: int = 0,
    val_fraction: float = 0.15,
    test_fraction: float = 0.15,
    skip_unreadable: bool = False,
    classes: Sequence[str] | None = None,
    workers: int = 0,
    listing: Listing | None = None,
    earlier: EarlierSplit | None = None,
    folds: int | None = 0,
) -> Dataset:
    """Reads, checks and splits a data set. A TFDS data set is built on first use.

    `classes` are those of a trained model: labels are matched to them by name, no training split
    is needed, and unsplit images all become the test split. `listing` stands in for the source.
    A split that is drawn here keeps the images of `earlier` in their places. `folds` are those of
    cross-validation, and None takes them in place of splits that would be too small.
    """
    rule = SplitRule(split_seed, val_fraction, test_fraction)
    listing = listing or read_listing(source, root)
    report.introduce(listing)
    files = reopen.source_files(source_path(source), listing) if classes is None else None
    found = inspect_listing(
        listing, rule, classes=classes, workers=workers, earlier=earlier, folds=folds
    )
    if not skip_unreadable:
        report.refuse_unreadable(found, source, root)
    if not found.dataset.splits:
        raise UserError(f"{source} has no readable image.")
    if classes is None and (reason := report.why_untrainable(found)):
        raise UserError(f"{source} {reason}")
    warnings = report.warn(found, source, root)
    skipped = [f"{len(found.unreadable):,} unreadable image(s) were skipped."] * bool(
        found.unreadable
    )
    cautions = (*found.dataset.cautions, *skipped)
    return dataclasses.replace(found.dataset, files=files, warnings=warnings, cautions=cautions)


def read_listing(
    source: str, root: str = "", manual_dir: Path | None = None, reading: Reading | None = None
) -> Listing:
    """What a source holds, before any image is decoded."""
    locate(source, root)
    source, reading = canonical_source(source), reading or Reading()
    if source in BUILT_IN or source in TASKS or source.startswith(TFDS_PREFIX):
        reading.refuse_unused(source, *COLUMN_KEYS, "exclude", "group")
        if source in BUILT_IN:
            return forms.settled(dataclasses.replace(BUILT_IN[source](), reading=reading))
        listing = local.read_task(source, tfds.data_dir(root), manual_dir)
        listing.images.uses_profiles = False
        return forms.settled(dataclasses.replace(listing, reading=reading))
    return layouts.read_path(source_path(source), reading)
