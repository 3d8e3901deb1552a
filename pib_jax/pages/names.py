"""Paths as they appear in what is passed on: without the folders of the machine that made it."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePath

_FOLDERS = re.compile(
    r"""(?<![^\s("'=,:])(?<!http:)(?<!https:)(?:[A-Za-z]:)?(?:[/\\][^\s/\\]+)+[/\\]"""
)


def shown(name: str | os.PathLike[str]) -> str:
    """A source, a backbone or a run. Of a path that leaves the current folder, the last name."""
    return shown_paths([name])[0]


def shown_paths(paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Those that leave the current folder keep only enough of their ends to tell them apart."""
    given = [os.fspath(path) for path in paths]
    outside = {
        path: [part for part in pure.parts if part not in (pure.anchor, "..")]
        for path in given
        if (pure := PurePath(os.path.normpath(path))).anchor or ".." in pure.parts
    }
    inside, different = set(given) - outside.keys(), len(set(map(tuple, outside.values())))
    ends: dict[str, str] = {}
    for depth in range(1, max(map(len, outside.values()), default=0) + 1):
        ends = {path: "/".join(parts[-depth:]) for path, parts in outside.items()}
        if len(set(ends.values()) - inside) == different:
            break
    return [ends.get(path, path) for path in given]


def without_folders(text: str) -> str:
    """A message, with only the last name of each absolute path in it."""
    return _FOLDERS.sub("", text)
