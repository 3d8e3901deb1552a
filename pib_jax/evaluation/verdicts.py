"""Which images share one verdict, such as a part's photos.

An export carries a copy of this file's code, so it imports nothing from pib_jax.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any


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
        raise ValueError(f"The group {pattern} is not a regular expression ({error}).") from None


def rows_by_group(names: Sequence[Any]) -> dict[Any, list[int]]:
    """In the order of each group's first image."""
    rows: dict[Any, list[int]] = {}
    for row, name in enumerate(names):
        rows.setdefault(name, []).append(row)
    return rows
