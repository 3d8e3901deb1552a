"""Finds the files that a list or manifest names, though it was written on another system."""

# This runs once per image, where strings are several times quicker than pathlib.
# ruff: noqa: PTH111, PTH112, PTH113, PTH118, PTH119, PTH122, PTH208

import collections
import functools
import itertools
import logging
import os
import re
from pathlib import Path
from urllib.parse import unquote

from pib_jax.data.readers.masks import find_masks
from pib_jax.data.readers.text import fold, split_in_name, whole_number
from pib_jax.data.readers.tree import Folder
from pib_jax.errors import UserError
from pib_jax.storage import refuse_url

_WINDOWS_ROOT = re.compile(r"[A-Za-z]:/|//")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Labelling tools put it before a file's name.
_MOST_SEARCHED = 5_000_000


class PathFinder:
    """Resolves paths against a base folder, or else against the `images` folder in it."""

    def __init__(self, base: Path) -> None:
        self.base = str(base)
        self._entries: dict[str, dict[str, list[str]]] = {}
        self._windows_base: str | None = None
        self._first = True

    def __call__(self, written: str) -> str:
        """The file's path; or, if there is none, the path where it should be."""
        if self._first:  # A stray URL further down is one missing file, which can be skipped.
            self._first = False
            refuse_url(written, f"An image listed in {self.base}")
        return self._find(written)

    def finds(self, written: str) -> bool:
        return "\0" not in written and os.path.isfile(self._find(written))

    def _find(self, written: str) -> str:
        forward = written.replace("\\", "/")
        plain = self._join(forward)
        if os.path.isfile(plain):
            return plain
        if os.path.isfile(literal := self._join(written)):
            return literal
        if _WINDOWS_ROOT.match(forward):
            return self._moved_here(forward) or written
        return self._file(forward) or self._file(f"images/{forward}") or plain

    def _join(self, written: str) -> str:
        path = os.path.join(self.base, os.path.expanduser(written))
        return path if ".." in path else os.path.normpath(path)  # `..` may follow a link.

    def _file(self, written: str) -> str | None:
        path = self._search(self._join(written))
        return path if path and os.path.isfile(path) else None

    def _moved_here(self, path: str) -> str | None:
        """Takes one Windows folder, the same for every path, to be the base folder."""
        if self._windows_base is None:
            for slash in re.finditer("/+", path):
                if self._file(path[slash.end() :]):
                    self._windows_base = path[: slash.end()]
                    logging.getLogger(__name__).info(
                        "Reading paths under %s from %s.", self._windows_base, self.base
                    )
                    break
        if self._windows_base and path.lower().startswith(self._windows_base.lower()):
            return self._file(path[len(self._windows_base) :])
        return None

    def _search(self, path: str) -> str | None:
        """Ignores letter case and accent encoding as Windows and macOS do, if one name matches."""
        if os.path.lexists(path):
            return path
        parent, name = os.path.split(path)
        folder = self._search(parent) if name else None
        if folder is None:
            return None
        if folder not in self._entries:
            self._entries[folder] = {}
            readable = os.path.isdir(folder) and os.access(folder, os.R_OK)
            for entry in os.listdir(folder) if readable else ():
                self._entries[folder].setdefault(fold(entry), []).append(entry)
        matches = self._entries[folder].get(fold(name), [])
        return os.path.join(folder, matches[0]) if len(matches) == 1 else None


class ImageIndex:
    """Finds an image anywhere under a folder, by the end of its path and without its extension."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    @functools.cached_property
    def _by_name(self) -> dict[str | int | None, list[str]]:
        index = collections.defaultdict(list)
        paths = list(itertools.islice(self.folder.images(), _MOST_SEARCHED + 1))
        if len(paths) > _MOST_SEARCHED:
            raise UserError(
                f"{self.folder.path} has over {_MOST_SEARCHED:,} images, too many to search. "
                "Write each image's path in the table."
            )
        for path in paths:
            name = fold(os.path.basename(path))
            stem = os.path.splitext(name)[0]
            for key in {name, stem, whole_number(stem)} - {None}:
                index[key].append(path)
        return index

    @functools.cached_property
    def masks(self) -> frozenset[str]:
        return find_masks(self.folder.images(), self.folder.walk).sure

    def matches(self, written: str, known_folders: int = 0) -> list[str]:
        """The images of that name whose folders agree furthest, and in the last `known_folders`."""
        *folders, name = path_parts(written)
        # A spreadsheet takes the zeros off an id such as 00017.
        keys = (name, _UPLOAD_PREFIX.sub("", name), whole_number(name))
        paths = next(filter(None, map(self._by_name.get, keys)), [])
        if not folders or not paths:
            return paths
        agreeing = [
            len(os.path.commonprefix([folders[::-1], path_parts(path)[-2::-1]]))  # noqa: RUF071
            for path in paths
        ]
        needed = max(known_folders, *agreeing)
        return [path for path, count in zip(paths, agreeing, strict=True) if count == needed]

    def split_of(self, path: str) -> str | None:
        """The split that the folders between the root and this image are named for."""
        return next(filter(None, map(split_in_name, self._route(path))), None)

    def folders_of(self, path: str) -> set[str]:
        """The folded names of those folders, and the path that they make."""
        route = list(map(fold, self._route(path)))
        return {*route, "/".join(route), "\\".join(route)}

    def _route(self, path: str) -> list[str]:
        return path.removeprefix(f"{self.folder.path}{os.sep}").split(os.sep)[:-1]  # noqa: PTH206


def path_parts(written: str) -> list[str]:
    """Folded. Of a server's address such as `/files/?d=cats%2F1.jpg`, only the query counts."""
    if query := re.search(r"\?\w+=([^&]+)", written):
        written = unquote(query[1])
    return fold(written).replace("\\", "/").split("/")
