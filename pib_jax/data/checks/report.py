"""What the checks found, in words: the report of `pib check`, and the warnings before a run."""

import logging
import shlex
from collections.abc import Iterable, Sequence

import numpy as np

from pib_jax.data.checks.groups import overlaps
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.inspection import SPLITS, TINY, Inspection
from pib_jax.data.readers.inventory import HARMLESS, Inventory, counted
from pib_jax.errors import UserError

logger = logging.getLogger(__name__)

_UNREADABLE_SHOWN, _CLASSES_NAMED, _TABLES_NAMED, _REASONS_SHOWN = 50, 12, 10, 8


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


def introduce(listing: Listing) -> None:
    """The first lines of a run."""
    if account := listing.account:
        classes = ", ".join(listing.classes[:_CLASSES_NAMED])
        more = f" and {len(listing.classes) - _CLASSES_NAMED:,} more"
        logger.info("Read %s as %s.", listing.root, "; ".join(account.how))
        logger.info("Classes: %s%s.", classes, more * (len(listing.classes) > _CLASSES_NAMED))
        logger.info("Files: %s.", _files(account))


def _files(account: Inventory) -> str:
    counts = {why: len(files) for why, files in account.left_out.items()}
    harmless = "".join(f"; {counted(counts[why], why)}" for why in HARMLESS if why in counts)
    used, left = len(account.used), sum(counts.values())
    return f"{used + left:,} present, {used:,} used, {left:,} left out{harmless}"


def _losses(account: Inventory | None, shown: int | None) -> list[str]:
    """A line for each reason. Every table is named."""
    lines = []
    for why, files in account.losses().items() if account else ():
        named = files[: _TABLES_NAMED if shown and why.startswith(("table", "work")) else shown]
        lines.append(f"{counted(len(files), why)}: {', '.join(named)}{', ...' * (named != files)}")
    return lines


def _overlaps(found: Inspection) -> list[str]:
    return [
        f"{int(shared.sum()):,} of the {len(shared):,} {split} images {what}, such as "
        f"{found.dataset.splits[split].name(int(shared.argmax()))}. That flatters their score."
        for split in ("val", "test")
        for what, shared in overlaps(found.dataset, split).items()
    ]


def warn(found: Inspection, source: str, root: str) -> int:
    """One line per kind of problem. Returns how many were about the user's own data."""
    details = f"`{_check_command(source, root)}` has the details."
    losses = [f"Left out {line}" for line in _losses(found.account, 1)]
    lines = [*losses[:_REASONS_SHOWN], *found.remarks, *_overlaps(found)]
    if len(losses) > _REASONS_SHOWN:
        lines.append(f"More files were left out, for {len(losses) - _REASONS_SHOWN} other reasons.")
    if found.unreadable:
        first = _unreadable(found)[0]
        lines.append(
            f"Skipping {len(found.unreadable)} unreadable image(s), such as {first}. {details}"
        )
    for groups, problem in (
        (found.leaks(), "in more than one split"),
        (found.conflicts(), "under more than one label"),
    ):
        if groups:
            example = _copies(found, groups[0])
            lines.append(f"{len(groups)} image(s) appear {problem}, such as {example}. {details}")
    tiny = found.tiny_classes()
    if tiny and not found.dataset.official:
        names = ", ".join(list(tiny)[:5]) + (", ..." if len(tiny) > 5 else "")
        lines.append(f"{len(tiny)} class(es) have fewer than {TINY} training images: {names}")
    if groups_line := _groups(found.dataset):
        logger.info("Groups: %s.", groups_line)
    for line in lines:
        logger.warning("%s", line)
    return len(lines) if found.dataset.kin else 0


def _groups(dataset: Dataset) -> str:
    if not dataset.kin:
        return ""
    kin = np.concatenate([dataset.kin[split] for split in SPLITS if split in dataset.kin])
    if (count := len(np.unique(kin["group"]))) == len(kin):
        return ""
    sizes = np.unique(kin["copy"], return_counts=True)[1]
    kinds = [f"by {dataset.group_name}"] * bool(dataset.group_name)
    if copies := int(sizes[sizes > 1].sum()):
        kinds.append(f"with {copies:,} images that have a copy or a near-copy")
    return f"{count:,}, {', '.join(kinds)}. A split that pib_jax makes keeps each one whole"


def describe(found: Inspection, limit: int | None = 20, more: Sequence[str] = ()) -> str:
    """Classes, counts, image sizes and problems, with `more` of those from a deeper look.

    `limit` shortens the lists of lesser problems.
    """
    dataset, account = found.dataset, found.account
    splits = [split for split in SPLITS if split in dataset.splits]
    origin = "official" if dataset.official else "unofficial"
    if record := dataset.split_record:
        origin += f" ({', '.join(record['splits'])} drawn with seed {record['seed']})"
    total = sum(len(dataset.splits[split]) for split in splits)
    about = {
        "Read as:": "\n             ".join(account.how) if account else "",
        "Files:": _files(account) if account and account.how else "",
        "Variant:": dataset.variant,
        "Splits:": origin,
        "Groups:": _groups(dataset),
        "Fingerprint:": dataset.fingerprint,
        "Image sizes:": _sizes(found, splits) if splits else "",
    }
    lines = [f"{dataset.name}: {total:,} images in {len(dataset.classes):,} classes"]
    lines += [f"{name:<12} {text}" for name, text in about.items() if text]
    if splits:
        lines += ["", *_table(found, splits)]
    tiny = [f"{name}: {size}" for name, size in found.tiny_classes().items()]
    problems = {
        "Unreadable images": (_unreadable(found), None),
        "Reasons for leaving files out": (_losses(account, limit and 1), limit),
        "Warnings": ([*found.remarks, *_overlaps(found), *more], limit),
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
    facts = np.concatenate([found.facts[split][["width", "height"]] for split in splits])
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
