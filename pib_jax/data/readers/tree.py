"""A folder and all below it. Each folder is listed once, when it is first asked about."""

import collections
import dataclasses
import fnmatch
import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from pib_jax import outputs
from pib_jax.data.images import is_image_file
from pib_jax.errors import UserError

DEEPEST_FOLDER = 64
_MOST_ROUTES = 16  # To one folder. Links that fork at each level would give millions.
_SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}
LITTER, EXCLUDED = "hidden or system file(s)", "file(s) that data.exclude matches"
OWN_OUTPUT = "file(s) that pib_jax wrote"
"""Reasons for skipping an entry."""
KEEP_ALL = "data.exclude='!*'"
"""The remedy for whatever is left out unasked."""


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that operating systems and editors leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return sorted(found, key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from None


@dataclasses.dataclass
class Walk:
    """What the folders of one tree share."""

    root: Path
    exclude: Sequence[str] = ()
    skipped: Mapping[str, str] = dataclasses.field(default_factory=dict)  # With the reason.
    visits: collections.Counter[Path] = dataclasses.field(default_factory=collections.Counter)

    def excludes(self, path: str) -> bool:
        return self._matches(path, [one for one in self.exclude if not one.startswith("!")])

    def keeps(self, path: str) -> bool:
        """Whether the user said, with `!`, that this is no mask, unlabelled folder or output."""
        return self._matches(path, [one[1:] for one in self.exclude if one.startswith("!")])

    def _matches(self, path: str, patterns: list[str]) -> bool:
        """Whether a pattern matches the path from the root, or any one name in it."""
        if not patterns:
            return False
        relative = path.removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/").casefold()
        names = relative.split("/")
        above = ("/".join(names[: n + 1]) for n in range(1, len(names)))
        return any(
            fnmatch.fnmatchcase(text, pattern.casefold().strip("/"))
            for text in (*names, *above)
            for pattern in patterns
        )


class Folder:
    def __init__(self, path: Path, walk: Walk | None = None, above: tuple[Path, ...] = ()) -> None:
        self.path, self.name, self.walk = path, path.name, walk or Walk(path)
        self._route = (*above, path.resolve())

    @functools.cached_property
    def contents(self) -> tuple[list["Folder | str"], dict[str, str]]:
        """The folders and files by name, and why each other entry is skipped."""
        self._check_limits()
        kept: list[Folder | str] = []
        skipped, own = {}, outputs.own_entries(self.path)
        for entry in entries(self.path):
            if is_litter(entry.name):
                skipped[entry.path] = LITTER
            elif self.walk.excludes(entry.path):
                skipped[entry.path] = EXCLUDED
            elif entry.name in own and not self.walk.keeps(entry.path):
                skipped[entry.path] = OWN_OUTPUT
            elif entry.path in self.walk.skipped:
                skipped[entry.path] = self.walk.skipped[entry.path]
            elif not _is_folder(entry):
                if entry.is_symlink() or entry.is_file():
                    kept.append(entry.path)
                else:
                    skipped[entry.path] = "special file(s), such as a pipe"
            elif entry.is_symlink() and self._leads_back(Path(entry.path).resolve()):
                skipped[entry.path] = "link(s) to a folder above, not followed"
            else:
                kept.append(Folder(Path(entry.path), self.walk, self._route))
        return kept, skipped

    @property
    def folders(self) -> list["Folder"]:
        return [entry for entry in self.contents[0] if isinstance(entry, Folder)]

    @property
    def files(self) -> list[str]:
        return [entry for entry in self.contents[0] if isinstance(entry, str)]

    @functools.cached_property
    def loose_images(self) -> frozenset[str]:
        """Those directly in this folder."""
        return frozenset(filter(is_image_file, self.files))

    def images(self) -> Iterator[str]:
        """Those in this folder and below, in the order of their paths."""
        for entry in self.contents[0]:
            if isinstance(entry, Folder):
                yield from entry.images()
            elif entry in self.loose_images:
                yield entry

    def has_images(self) -> bool:
        return any(self.images())

    def all_files(self) -> Iterator[str]:
        """Images or not. A folder that cannot be listed stands for what it holds."""
        try:
            for entry in self.contents[0]:
                yield from entry.all_files() if isinstance(entry, Folder) else [entry]
        except UserError:
            yield str(self.path)

    def without(self, files: Collection[str], reason: str) -> "Folder":
        """The same tree without these files, and without the folders that hold nothing else."""
        rest = (path for path in self.all_files() if path not in files)
        skipped = dict.fromkeys([*files, *_folders_above(files) - _folders_above(rest)], reason)
        return Folder(self.path, Walk(self.walk.root, self.walk.exclude, skipped))

    def _leads_back(self, target: Path) -> bool:
        return any(place.is_relative_to(target) for place in self._route)

    def _check_limits(self) -> None:
        root, real = self.walk.root, self._route[-1]
        self.walk.visits[real] += 1
        if len(self._route) > DEEPEST_FOLDER + 2:  # A split and a class come first.
            raise UserError(
                f"{root} has folders more than {DEEPEST_FOLDER} levels deep. "
                "Move the images further up."
            )
        if self.walk.visits[real] > _MOST_ROUTES:
            raise UserError(
                f"Links under {root} lead to {real} in more than {_MOST_ROUTES} ways. "
                "Remove the links that repeat it."
            )


def _folders_above(paths: Iterable[str]) -> set[str]:
    holders = map(Path, set(map(os.path.dirname, paths)))
    return {str(above) for holder in holders for above in (holder, *holder.parents)}


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that leads to itself is no folder, and `entry.is_dir` would raise."""
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def find_images(paths: Iterable[Path]) -> Iterator[Path]:
    """Each named file, and the images under each named folder."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from map(Path, Folder(path).images())
        elif path.exists():
            yield path
        else:
            raise UserError(f"{path} does not exist.")
