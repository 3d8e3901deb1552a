"""Opens any data source by its name or path."""

from collections.abc import Sequence
from pathlib import Path

from pib_jax.data.dataset import Dataset
from pib_jax.data.inspection import inspect_listing
from pib_jax.data.sources import digits, lists, tfds
from pib_jax.data.splits import SplitRule
from pib_jax.data.tasks import VTAB, VTAB_GROUPS, canonical_source
from pib_jax.errors import UserError


def locate(source: str, root: str = "") -> None:
    """Refuses an unknown task or a missing path, without reading any data."""
    known = canonical_source(source) in (*VTAB_GROUPS, "demo/digits")
    if not known and not Path(source).expanduser().exists():
        raise UserError(f"{source} does not exist.")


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
) -> Dataset:
    """Reads, checks and splits a data set."""
    locate(source, root)
    source = canonical_source(source)
    if source == "demo/digits":
        listing = digits.read_digits()
    elif source in VTAB_GROUPS:
        name = source.partition("/")[2]
        directory = tfds.find_built(tfds.data_dir(root), VTAB[name].builder)
        if directory is None:
            raise UserError(f"{source} is not built in {tfds.data_dir(root)}.")
        listing = tfds.read_vtab(directory, name)
    else:
        listing = lists.read_lists(Path(source).expanduser().absolute())
    rule = SplitRule(split_seed, val_fraction, test_fraction)
    found = inspect_listing(listing, rule, split_file=split_file, classes=classes, workers=workers)
    if found.unreadable and not skip_unreadable:
        raise UserError(f"Cannot read {', '.join(found.unreadable)}.")
    return found.dataset
