"""From probabilities to a label: for one image, and for a group such as a part's photos.

An export carries a copy of this file's code, so it imports nothing from pib_jax.
"""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

NO_GROUP_POINT = (
    "The operating point was fitted for single images, so a group is caught if any of its images "
    "is. For fewer false alarms, repeat `pib threshold` with --group."
)


class Verdict(NamedTuple):
    label: int
    probabilities: np.ndarray  # The mean of its images'.
    foreign: bool | None  # Whether any of them is.


def decide(
    chances: Any, point: Mapping[str, Any] | None, classes: Sequence[str], foreign: Any = None
) -> Any:
    """Each image's label: the point's class if it reaches its odds, or else the likeliest other.

    An image that is marked `foreign` is always caught. It takes NumPy's or JAX's arrays.
    """
    if point is None:
        return chances.argmax(axis=1)
    label = list(classes).index(point["name"])
    where = np.where if isinstance(chances, np.ndarray) else chances.__array_namespace__().where
    others = where(np.arange(len(classes)) == label, -1, chances)
    reached = chances[:, label] >= math.exp(point["log_odds"]) * others.clip(0).sum(axis=1)
    if foreign is not None:
        reached = where(foreign, not point["all_but"], reached)
    return where(reached, label, others.argmax(axis=1))


def verdict(
    chances: np.ndarray,
    labels: np.ndarray,
    foreign: np.ndarray | None,
    thresholds: Mapping[str, Any],
    classes: Sequence[str],
) -> Verdict:
    """For the images of one group, from what each of them got."""
    mean, point = chances.mean(axis=0, dtype=np.float64), thresholds["operating_point"]
    marked = None if foreign is None else bool(np.any(foreign))
    if not point:
        return Verdict(int(mean.argmax()), mean, marked)
    name = list(classes).index(point["name"])
    if own := thresholds.get("group_point"):
        # A label that its odds do not explain is that of a blank image.
        forced = bool(marked or (labels != decide(chances, point, classes)).any())
        return Verdict(int(decide(mean[None], own, classes, np.array([forced]))[0]), mean, marked)
    # A mean would water down the one photo that shows the flaw.
    caught = ((labels == name) != point["all_but"]).any()
    other = int(np.where(np.arange(len(mean)) == name, -1, mean).argmax())
    return Verdict(name if caught != point["all_but"] else other, mean, marked)


def group_names(pattern: str, paths: Sequence[str]) -> list[str]:
    """What the pattern's brackets match in each path, or else what all of it does."""
    matches = [*map(_compiled(pattern).search, paths)]
    if not all(matches):
        raise ValueError(
            f"The group's pattern {pattern} does not match {paths[matches.index(None)]}. For names "
            "such as part7_shot2.jpg, write '(part\\d+)_'; for a folder each, '([^/]+)/[^/]+$'."
        )
    return ["/".join(match.groups("")) or match[0] for match in matches if match]


def groups_of_files(pattern: str, given: Sequence[Path], files: Sequence[Path]) -> list[str]:
    """Each file's group, by its path below the folder that was given, or else by its name.

    If that matches for none, the path starts one folder higher. The folders above could match by
    accident, and so join all of the images.
    """
    folders = [path for path in given if path.is_dir()]
    tops = [next((f for f in folders if file.is_relative_to(f)), file.parent) for file in files]
    paths = [file.relative_to(top).as_posix() for file, top in zip(files, tops, strict=True)]
    if not any(map(_compiled(pattern).search, paths)):
        paths = [f"{top.resolve().name}/{path}" for top, path in zip(tops, paths, strict=True)]
    return group_names(pattern, paths)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"The group {pattern} is no regular expression ({error}).") from None


def rows_by_group(names: Sequence[Any]) -> dict[Any, list[int]]:
    """In the order of each group's first image."""
    rows: dict[Any, list[int]] = {}
    for row, name in enumerate(names):
        rows.setdefault(name, []).append(row)
    return rows
