"""What the checks found, in words: the report of `pib check`, and the warnings before a run."""

import logging
import shlex
from collections.abc import Iterable

import numpy as np

from pib_jax.data.inspection import SPLITS, TINY, Inspection
from pib_jax.errors import UserError

_UNREADABLE_SHOWN = 50
_warn = logging.getLogger(__name__).warning


def _check_command(source: str, root: str) -> str:
    path = f"./{source}" if source.startswith("-") else source
    return shlex.join(["pib", "check", path, *([f"--root={root}"] if root else [])])


def _indented(lines: Iterable[str], limit: int | None, more: str = "--all lists them") -> list[str]:
    lines = list(lines)
    hidden = len(lines[limit:]) if limit is not None else 0
    rest = [f"... and {hidden:,} more ({more})"] if hidden else []
    return [f"  {line}" for line in [*lines[:limit], *rest]]


def _unreadable(found: Inspection) -> list[str]:
    return [f"{name}: {cause}" for name, cause in found.unreadable.items()]


def _copies(found: Inspection, group: list[tuple[str, int]]) -> str:
    splits, classes = found.dataset.splits, found.dataset.classes
    return " = ".join(
        f"{splits[split].name(index)} ({split}, {classes[splits[split].labels[index]]})"
        for split, index in group[:4]
    ) + (f" = {len(group) - 4} more" if len(group) > 4 else "")


def refuse_unreadable(found: Inspection, source: str, root: str) -> None:
    if found.unreadable:
        more = f"`{_check_command(source, root)}` lists them"
        lines = [
            f"{len(found.unreadable):,} image(s) of {source} cannot be read:",
            *_indented(_unreadable(found), _UNREADABLE_SHOWN, more),
            "Repair or remove them, or set data.skip_unreadable=True to go on without them "
            "(for `pib evaluate`, --skip_unreadable).",
        ]
        raise UserError("\n".join(lines))


def why_untrainable(found: Inspection) -> str | None:
    """The rest of a sentence about the data set, if no model can be trained on it."""
    if "train" not in found.dataset.splits:
        return "has no training images. Add a train split, or leave the images unsplit."
    present = np.flatnonzero(found.counts("train"))
    if len(present) < 2:
        return (
            f"has training images of one class only, {found.dataset.classes[present[0]]!r}. "
            "Give two classes or more, as folders or as labels. For a benchmark's own archive, "
            "name the task, such as fgvc/cub, and give the folder as data.root."
        )
    return None


def warn(found: Inspection, source: str, root: str) -> None:
    """One line per kind of problem."""
    details = f"`{_check_command(source, root)}` has the details."
    if found.unreadable:
        first = _unreadable(found)[0]
        _warn(
            "Skipping %d unreadable image(s), such as %s. %s", len(found.unreadable), first, details
        )
    for groups, problem in (
        (found.leaks(), "in more than one split"),
        (found.conflicts(), "under more than one label"),
    ):
        if groups:
            example = _copies(found, groups[0])
            _warn("%d image(s) appear %s, such as %s. %s", len(groups), problem, example, details)
    tiny = found.tiny_classes()
    if tiny and not found.dataset.official:
        names = ", ".join(list(tiny)[:5]) + (", ..." if len(tiny) > 5 else "")
        _warn("%d class(es) have fewer than %d training images: %s", len(tiny), TINY, names)


def describe(found: Inspection, limit: int | None = 20) -> str:
    """Classes, counts, image sizes and problems. `limit` shortens the lists of lesser problems."""
    dataset = found.dataset
    splits = [split for split in SPLITS if split in dataset.splits]
    origin = "official" if dataset.official else "unofficial"
    if record := dataset.split_record:
        origin += f" ({', '.join(record['splits'])} drawn with seed {record['seed']})"
    total = sum(len(dataset.splits[split]) for split in splits)
    lines = [
        f"{dataset.name}: {total:,} images in {len(dataset.classes):,} classes",
        f"Variant:     {dataset.variant}",
        f"Splits:      {origin}",
        f"Fingerprint: {dataset.fingerprint}",
    ]
    if splits:
        lines += [f"Image sizes: {_sizes(found, splits)}", "", *_table(found, splits)]
    tiny = [f"{name}: {size}" for name, size in found.tiny_classes().items()]
    problems = {
        "Unreadable images": (_unreadable(found), None),
        "Duplicates across splits": ([_copies(found, g) for g in found.leaks()], limit),
        "Duplicates with different labels": ([_copies(found, g) for g in found.conflicts()], limit),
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


def _sizes(found: Inspection, splits: list[str]) -> str:
    facts = np.concatenate([found.facts[split] for split in splits])
    facts = facts[np.argsort(facts["width"].astype(np.int64) * facts["height"], kind="stable")]
    least, median, most = (f"{f['width']}x{f['height']}" for f in facts[[0, len(facts) // 2, -1]])
    if (facts["width"] == facts["width"][0]).all() and least == most:
        return f"all {least}"
    return f"smallest {least}, median {median}, largest {most}"


def _table(found: Inspection, splits: list[str]) -> list[str]:
    counts = np.stack([found.counts(split) for split in splits], axis=1)
    names = ["class", *found.dataset.classes, "total"]
    cells = [splits, *([f"{n:,}" for n in row] for row in [*counts, counts.sum(axis=0)])]
    width = max(map(len, names))
    return [
        name.ljust(width) + "".join(cell.rjust(10) for cell in row)
        for name, row in zip(names, cells, strict=True)
    ]
