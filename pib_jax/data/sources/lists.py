"""VTAB-style list files: `train800.txt` and its siblings, with one `PATH LABEL` per line."""

from pathlib import Path

from pib_jax.data.dataset import FileSource, Listing
from pib_jax.data.sources.text import read_text

_NAMES = {"train800": "train", "val200": "val", "test": "test", "train800val200": "trainval"}


def find_lists(folder: Path) -> dict[str, Path]:
    return {s: folder / f"{n}.txt" for n, s in _NAMES.items() if (folder / f"{n}.txt").is_file()}


def read_lists(folder: Path) -> Listing:
    splits = {}
    for split, path in find_lists(folder).items():
        rows = [line.rsplit(maxsplit=1) for line in read_text(path).splitlines() if line.strip()]
        splits[split] = FileSource([folder / row[0] for row in rows], [int(row[1]) for row in rows])
    if (folder / "classes.txt").is_file():
        classes = tuple(read_text(folder / "classes.txt").strip().splitlines())
    else:
        classes = tuple(map(str, range(max(s.labels.max() for s in splits.values()) + 1)))
    return Listing(folder.name, classes, {**splits}, "lists", folder)
