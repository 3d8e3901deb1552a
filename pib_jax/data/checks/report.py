"""What the checks found, in words: the report of `pib check`, and the warnings before a run."""

import dataclasses
import logging
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pib_jax.data.checks.anomalies import TINY
from pib_jax.data.checks.groups import conflicting, overlaps
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.images import IMAGE_SUFFIXES
from pib_jax.data.readers import forms
from pib_jax.data.readers.inventory import HARMLESS, Inventory, counted
from pib_jax.data.readers.tree import LITTER
from pib_jax.data.splits import divisible
from pib_jax.data.table import FOLDS, SPLITS, members, new_table
from pib_jax.errors import UserError

logger = logging.getLogger(__name__)

IMAGE_COLUMNS = ("path", "label", "split", "group", "left_out", "root", "fold")
_UNREADABLE_SHOWN, _TABLES_NAMED, _REASONS_SHOWN = 50, 10, 8


@dataclasses.dataclass(frozen=True)
class Inspection:
    """A data set without its unreadable images, and what the checks noticed."""

    dataset: Dataset
    errors: dict[str, str]  # The cause, by the name of each unreadable image.
    inventory: Inventory | None
    remarks: list[str]
    sketches: np.ndarray  # By `record`, if near-copies were looked for.
    doubt: str = ""  # Why a table's labels may be no classes, unless the user named their column.
    told: bool = False  # Whether the user said which form the labels have.

    @property
    def unreadable(self) -> list[str]:
        return [f"{name}: {why}" for name, why in self.errors.items()]


def image_rows(found: Inspection, folder: Path) -> Iterator[dict[str, object]]:
    """For `images.csv` in `folder`: as in a run's table, and then each image that was left out."""
    dataset = found.dataset
    table = dataset.table[dataset.table["split"] != ""]
    reasons = found.inventory.left_out.items() if found.inventory else ()
    left_out = {
        path: why.replace("(s)", "")
        for why, files in reasons
        for path in files
        if why != LITTER and path.lower().endswith(IMAGE_SUFFIXES)
    } | found.errors
    root = os.path.relpath(dataset.root.resolve(), folder.resolve()) if dataset.root else ""
    cells = [
        (label, split, group, "", root, "" if fold < 0 else fold)
        for label, (split, group, fold) in zip(
            dataset.answers(table), table[["split", "group", "fold"]].tolist(), strict=True
        )
    ]
    cells += [("", "", "", why, root, "") for why in left_out.values()]
    paths = dataset.relative_paths(np.concatenate([table, new_table(list(left_out))]))
    for path, row in zip(paths, cells, strict=True):
        yield dict(zip(IMAGE_COLUMNS, (path, *row), strict=True))


def _check_command(source: str, root: str) -> str:
    path = f"./{source}" if source.startswith("-") else source
    return shlex.join(["pib", "check", path, *([f"--root={root}"] if root else [])])


def _indented(lines: list[str], limit: int | None, more: str = "--all lists them") -> list[str]:
    hidden = len(lines[limit:]) if limit is not None else 0
    rest = [f"... and {hidden:,} more ({more})"] if hidden else []
    return [f"  {line}" for line in [*lines[:limit], *rest]]


def _duplicates(dataset: Dataset, differing: str) -> list[str]:
    """Copies under two labels, or equal pixels in two splits. Other leaks get a warning."""
    lines = []
    for same in conflicting(dataset.table, "copy" if differing == "label" else "pixels", differing):
        rows = zip(same["path"], same["split"], dataset.answers(same[:4]), strict=False)
        shown = [f"{path} ({split}, {label})" for path, split, label in rows]
        lines.append(" = ".join(shown + [f"{len(same) - 4} more"] * (len(same) > 4)))
    return lines


def _tiny_classes(dataset: Dataset) -> dict[str, int]:
    sizes = forms.counts(dataset, "train") if "train" in dataset.rows else {}
    return {name: size for name, size in sizes.items() if size < TINY}


def refuse_unreadable(found: Inspection, source: str, root: str) -> None:
    if found.unreadable:
        more = f"`{_check_command(source, root)}` lists them"
        lines = [
            f"{len(found.unreadable):,} image(s) of {source} cannot be read:",
            *_indented(found.unreadable, _UNREADABLE_SHOWN, more),
            "Repair or remove them, or set data.skip_unreadable=True to go on without them "
            "(for `pib evaluate`, --skip_unreadable).",
        ]
        raise UserError("\n".join(lines))


def why_untrainable(found: Inspection) -> str | None:
    """The rest of a sentence about the data set, if no model can be trained on it."""
    dataset = found.dataset
    if found.doubt:
        return (
            f"may have no classes. {found.doubt} If they are, set data.target=multilabel; if each "
            "is a class of its own, data.target=classification."
        )
    if "train" not in dataset.rows:
        return "has no training images. Add a train split, or leave the images unsplit."
    present = set(dataset.answers(dataset.rows["train"]))
    if len(present) < 2:
        return (
            f"has training images of one class only, {present.pop()!r}. "
            "Give two classes or more, as folders or as labels. For a benchmark's own archive, "
            "name the task, such as fgvc/cub, and give the folder as data.root."
        )
    return None


def introduce(listing: Listing) -> None:
    """The first lines of a run."""
    if inventory := listing.inventory:
        logger.info("Read %s as %s.", listing.root, "; ".join(inventory.layout))
    if listing.is_own:
        logger.info("%s", forms.describe(listing, bool(listing.reading.form)))
    if inventory:
        logger.info("Files: %s.", _files(inventory))


def _files(inventory: Inventory) -> str:
    counts = {why: len(files) for why, files in inventory.left_out.items()}
    harmless = "".join(f"; {counted(counts[why], why)}" for why in HARMLESS if why in counts)
    used, left = len(inventory.used), sum(counts.values())
    return f"{used + left:,} present, {used:,} used, {left:,} left out{harmless}"


def _losses(inventory: Inventory | None, shown: int | None) -> list[str]:
    """A line for each reason. Every table is named."""
    lines = []
    for why, files in inventory.losses().items() if inventory else ():
        named = files[: _TABLES_NAMED if shown and why.startswith(("table", "work")) else shown]
        lines.append(f"{counted(len(files), why)}: {', '.join(named)}{', ...' * (named != files)}")
    return lines


def _warnings(found: Inspection) -> list[str]:
    shared_with_training = [
        f"{int(shared.sum()):,} of the {len(shared):,} {split} images {what}, such as "
        f"{found.dataset.rows[split]['path'][shared.argmax()]}. The main score leaves them out."
        for split in ("val", "test")
        for what, shared in overlaps(found.dataset, split).items()
    ]
    about_files = found.inventory.remarks if found.inventory else []
    return [*about_files, *found.remarks, *shared_with_training]


def warn(found: Inspection, source: str, root: str) -> int:
    """One line per kind of problem. Returns how many were about the user's own data."""
    details = f"`{_check_command(source, root)}` has the details."
    losses = [f"Left out {line}" for line in _losses(found.inventory, 1)]
    lines = [*losses[:_REASONS_SHOWN], *_warnings(found)]
    if len(losses) > _REASONS_SHOWN:
        lines.append(f"More files were left out, for {len(losses) - _REASONS_SHOWN} other reasons.")
    if found.unreadable:
        count, first = len(found.unreadable), found.unreadable[0]
        lines.append(f"Skipping {count} unreadable image(s), such as {first}. {details}")
    for column, where in (("split", "in"), ("label", "under")):
        if same := _duplicates(found.dataset, column):
            problem = f"appear {where} more than one {column}"
            lines.append(f"{len(same)} image(s) {problem}, such as {same[0]}. {details}")
    tiny = _tiny_classes(found.dataset)
    if tiny and not found.dataset.official:
        names = ", ".join(list(tiny)[:5]) + (", ..." if len(tiny) > 5 else "")
        lines.append(f"{len(tiny)} class(es) have fewer than {TINY} training images: {names}")
    for line in filter(
        None, (found.dataset.grouping, _range(found.dataset), _folds(found.dataset))
    ):
        logger.info("%s", line)
    for line in lines:
        logger.warning("%s", line)
    return len(lines) if found.dataset.is_own else 0


def _usual_group(dataset: Dataset) -> str:
    table = dataset.table[dataset.table["split"] != ""]
    groups = sorted((rows for rows in members(table["group"]) if len(rows) > 1), key=len)
    paths = dataset.relative_paths(table[groups[len(groups) // 2]])
    more = f" and {len(paths) - 3:,} more" * (len(paths) > 3)
    return f"The largest has {len(groups[-1]):,}. A typical one is {', '.join(paths[:3])}{more}."


def _folds(dataset: Dataset) -> str:
    if not dataset.folds:
        return ""
    trained, scored = len(dataset.rows["train"]), len(dataset.rows[FOLDS])
    rest = (
        f" The other {trained - scored:,} cannot be held out fairly: they are in an outsized "
        "group, in a class of one group, picked by `pib suggest`, or known to an earlier run."
    ) * (scored < trained)
    return (
        f"All {trained:,} images{' outside the test split' * ('test' in dataset.rows)} train, and "
        f"cross-validation in {dataset.folds} folds scores "
        f"{'each' if scored == trained else f'{scored:,}'} of them.{rest} For a validation "
        "split instead, set data.cross_validate=0."
    )


def _range(dataset: Dataset) -> str:
    bounds = dataset.pixel_range
    return f"Black is {bounds[0]:g}, and white is {bounds[1]:g}." if bounds else ""


def describe(found: Inspection, limit: int | None = 20, more: Sequence[str] = ()) -> str:
    """Classes, counts, image sizes and problems, with `more` of those from a deeper look.

    `limit` shortens the lists of lesser problems.
    """
    dataset, inventory = found.dataset, found.inventory
    table = dataset.table[dataset.table["split"] != ""]
    origin = "official" if dataset.official else "as given"
    if dataset.drawn:
        drawn = dict.fromkeys(table["split"][divisible(table)].tolist())
        origin = f"{', '.join(drawn)} drawn with seed {dataset.drawn.seed}"
    about = {
        "Read as:": "\n             ".join(inventory.layout) if inventory else "",
        "Files:": _files(inventory) if inventory and inventory.layout else "",
        "Labels:": forms.describe(dataset, found.told) if len(table) else "",
        "Variant:": dataset.variant,
        "Splits:": _folds(dataset) or origin,
        "Groups:": dataset.grouping and f"{dataset.grouping}\n{'':13}{_usual_group(dataset)}",
        "Pixels:": _range(dataset),
        "Fingerprint:": dataset.fingerprint,
        "Image sizes:": _sizes(table) if len(table) else "",
    }
    classes = f" in {len(dataset.classes):,} classes" * (not dataset.outputs)
    lines = [f"{dataset.name}: {len(table):,} images{classes}"]
    lines += [f"{name:<12} {text}" for name, text in about.items() if text]
    if len(table):
        lines += ["", *_class_counts(dataset)]
    tiny = [f"{name}: {size}" for name, size in _tiny_classes(dataset).items()]
    problems = {
        "Unreadable images": (found.unreadable, None),
        "Reasons for leaving files out": (_losses(inventory, limit and 1), limit),
        "Warnings": ([*_warnings(found), *more], limit),
        "Duplicates across splits": (_duplicates(dataset, "split"), limit),
        "Duplicates with different labels": (_duplicates(dataset, "label"), limit),
        f"Tiny classes (fewer than {TINY} training images)": (tiny, limit),
    }
    for title, (items, shown) in problems.items():
        if items:
            lines += ["", f"{title}: {len(items):,}", *_indented(items, shown)]
    if reason := why_untrainable(found):
        lines += ["", f"This data set {reason}"]
    elif not any(items for items, _ in problems.values()):
        lines += ["", "No problems found."]
    return "\n".join(lines)


def _sizes(table: np.ndarray) -> str:
    sizes = sorted(table[["width", "height"]].tolist(), key=lambda size: size[0] * size[1])
    least, median, most = (f"{w}x{h}" for w, h in (sizes[0], sizes[len(sizes) // 2], sizes[-1]))
    if len(set(sizes)) == 1:
        return f"all {least}"
    return f"smallest {least}, median {median}, largest {most}"


def _class_counts(dataset: Dataset) -> list[str]:
    splits = [split for split in SPLITS if split in dataset.rows]
    counts = [forms.counts(dataset, split) | {"": dataset.sizes[split]} for split in splits]
    names = ["label" if dataset.outputs else "class", *[*counts[0]][:-1], "total"]
    cells = [splits, *([f"{one[name]:,}" for one in counts] for name in counts[0])]
    width = max(map(len, names))
    return [
        name.ljust(width) + "".join(cell.rjust(10) for cell in row)
        for name, row in zip(names, cells, strict=True)
    ]
