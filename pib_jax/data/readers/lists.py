"""A list of paths and labels for each split: as text, such as `train800.txt`, or as JSON.

The folder holds `train800.txt`, `val200.txt`, `test.txt` and optionally `train800val200.txt`; or
`train.txt`, `val.txt` and `test.txt`. Only the training list is required. A line is a path, a space
and a label, as in `images/Forest_687.jpg 1`. In an optional `classes.txt`, line n (from 0) names
label n, and the number of lines is the number of classes.

VPT's `train.json`, `val.json` and `test.json` each map paths to class ids. The ids are numbered
across all three files, so a split that lacks a class keeps its labels.
"""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pib_jax import storage
from pib_jax.data.dataset import Listing
from pib_jax.data.images import IMAGE_SUFFIXES
from pib_jax.data.readers.paths import PathFinder
from pib_jax.data.readers.rows import Row, listing_of, numbered_listing, refuse_long_label
from pib_jax.data.readers.text import ClassMatcher, fold, read_text, split_files, tidy, whole_number
from pib_jax.errors import UserError, unknown_choice

_VTAB_NAMES = {
    "train800.txt": "train",
    "val200.txt": "val",
    "train800val200.txt": "trainval",
}
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_GAP = r"(?:\s*[,;]\s*|\s+)"
# Paths and labels may both hold spaces, so the forms are tried from the surest down.
_LINES = (
    re.compile(rf'"([^"]+)"{_GAP}(.+)'),
    re.compile(rf"(.+(?:{_SUFFIX})){_GAP}(.+)", re.IGNORECASE),
    re.compile(rf"(?!.*(?:{_SUFFIX})$)(.*\S)\s+(\S+)", re.IGNORECASE),
)
_HEADER = re.compile(rf"(path|file|filename|image){_GAP}(label|class)", re.IGNORECASE)
_RELEASE_PATH = re.compile(r"images/train800(val200)?/\d{6}\.jpg$")


def find_lists(paths: Sequence[str]) -> dict[str, Path]:
    """The list file of each split. The VTAB names win over `train.txt` and `val.txt`."""
    vtab = {_VTAB_NAMES.get(fold(path.name)): path for path in map(Path, paths)}
    files = split_files(paths, ".txt") | {split: p for split, p in vtab.items() if split}
    if "trainval" in files and not {"train", "val"} <= files.keys():
        joined = files.pop("trainval")
        if "val" not in files:
            files.setdefault("train", joined)
    return files


def read_lists(files: dict[str, Path], folder: Path, num_classes: int | None = None) -> Listing:
    """The classes come from `classes.txt`, else from `num_classes`, else from the labels."""
    find = PathFinder(folder)
    rows = [row for split, path in files.items() for row in _rows(path, split, find)]
    names_file = Path(find("classes.txt"))
    if names_file.is_file():
        listing = _declared(rows, _read_classes(names_file), str(names_file), folder)
    elif num_classes is not None:
        listing = _declared(rows, tuple(map(str, range(num_classes))), "the task", folder)
    else:
        _refuse_mixed_labels(rows)
        listing = listing_of(rows, "lists", folder)
    is_task = num_classes is not None
    variant = "vtab-1k-lossless" if is_task else listing.variant
    train = next((row.path for row in rows if row.split == "train"), "")
    if _RELEASE_PATH.search(train) or (is_task and train.lower().endswith((".jpg", ".jpeg"))):
        logging.getLogger(__name__).warning(
            "%s holds JPEG files. The vtab-1k folder release saved every image again as JPEG, and "
            "users see up to ten points less on it (CIFAR-100). Do not compare such results with "
            "those from TFDS, which `pib prepare vtab` builds.",
            folder,
        )
        variant = "vtab-1k-jpeg"
    return dataclasses.replace(listing, variant=variant, official=is_task)


def read_vpt_json(files: dict[str, Path], folder: Path) -> Listing:
    """VPT's splits (Jia et al., 2022). Classes are numbered across all of the files."""
    find = PathFinder(folder)
    rows = []
    for split, path in files.items():
        mapping = storage.read_json(path)
        if not mapping:
            raise UserError(f"{path} lists no images. Fill it in, or remove it.")
        for image, label in mapping.items():
            if not isinstance(label, int | float | str):
                raise UserError(
                    f"{path}: {image!r} maps to {str(label)[:40]}. "
                    'Map each path to one class, as in {"a.jpg": 3}.'
                )
            rows.append(Row(find(image), tidy(str(label)), split, path, None))
    return listing_of(rows, "vpt-json", folder)


def _rows(path: Path, split: str, find: PathFinder) -> Iterator[Row]:
    empty = True
    for number, text in enumerate(read_text(path).split("\n"), 1):
        line = text.strip()
        if not line or _HEADER.fullmatch(line):
            continue
        match = next(filter(None, (form.fullmatch(line) for form in _LINES)), None)
        found = find(match[1]) if match else ""
        if line.startswith("#") and not Path(found).is_file():
            continue
        if match is None:
            raise UserError(
                f"{path}, line {number}: {line[:80]!r} has no label. "
                "Write the image's path, a space and its label."
            )
        empty = False
        label = tidy(re.sub(r"\s+#\s.*", "", match[2])).strip('"')
        refuse_long_label(row := Row(found, label, split, path, number))
        yield row
    if empty:
        raise UserError(f"{path} lists no images. Fill it in, or remove it.")


def _read_classes(path: Path) -> tuple[str, ...]:
    """One name per line; line n, counted from 0, names label n."""
    lines = [tidy(line) for line in read_text(path).split("\n")]
    named = [(number, name) for number, name in enumerate(lines, 1) if name]
    if not named:
        raise UserError(f"{path} is empty. Write one class name per line, or remove it.")
    steps = [b - a for (a, _), (b, _) in itertools.pairwise(named)]
    if len(set(steps)) > 1:
        gap = named[steps.index(max(steps))][0] + 1
        raise UserError(
            f"{path}, line {gap}: an empty line leaves unclear which labels the names below it "
            "have. Remove it, or name that class."
        )
    seen: dict[str, int] = {}
    for number, name in named:
        if name.startswith("# "):
            raise UserError(f"{path}, line {number}: every line names a class. Remove the comment.")
        if seen.setdefault(name, number) != number:
            raise UserError(
                f"{path}, line {number}: {name!r} is also on line {seen[name]}. "
                "Give each class its own name."
            )
    return tuple(seen)


def _declared(rows: list[Row], classes: tuple[str, ...], declarer: str, folder: Path) -> Listing:
    by_name = ClassMatcher(classes)
    numbers: dict[str, int] = {}
    for row in rows:
        if row.label in numbers:
            continue
        number = whole_number(row.label)
        if number is None:
            number = by_name(row.label)
        if number is None:
            raise UserError(f"{row.place}: {unknown_choice('class', row.label, classes)}")
        if not 0 <= number < len(classes):
            raise UserError(
                f"{row.place}: the label is {row.label}, but {declarer} has {len(classes)} "
                f"classes. Number them from 0 to {len(classes) - 1}."
            )
        numbers[row.label] = number
    return numbered_listing(rows, numbers, classes, "lists", folder)


def _refuse_mixed_labels(rows: list[Row]) -> None:
    """Among numbered labels, anything else is a slip, an extra column or a mark for no label."""
    if any(whole_number(row.label) is not None for row in rows) or all(
        re.fullmatch(r"[-\d.,; ]+", row.label) for row in rows
    ):
        for row in rows:
            if (number := whole_number(row.label)) is None or number < 0:
                raise UserError(
                    f"{row.place}: the label is {row.label!r}. Give one whole number from 0 up, "
                    "or name the classes in classes.txt."
                )
