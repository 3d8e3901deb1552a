"""A folder and all below it. Each folder is listed once, when it is first asked about."""

import collections
import dataclasses
import fnmatch
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pib_jax.data.images import is_image_file
from pib_jax.errors import UserError

DEEPEST_FOLDER = 64
_MOST_ROUTES = 16  # To one folder. Links that fork at each level would give millions.
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that operating systems and editors leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from None


def list_folder(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries without litter, sorted by name."""
    return [entry for entry in _entries(folder) if not is_litter(entry.name)]


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in list_folder(folder) if _is_folder(entry)]


@dataclasses.dataclass
class Walk:
    """What the folders of one tree share."""

    root: Path
    exclude: Sequence[str] = ()
    visits: collections.Counter[Path] = dataclasses.field(default_factory=collections.Counter)

    def excludes(self, path: str) -> bool:
        """Whether a pattern matches the path from the root, or any one name in it."""
        if not self.exclude:
            return False
        relative = path.removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/").casefold()
        names = relative.split("/")
        above = ("/".join(names[: n + 1]) for n in range(1, len(names)))
        return any(
            fnmatch.fnmatchcase(text, pattern.casefold().strip("/"))
            for text in (*names, *above)
            for pattern in self.exclude
        )


@dataclasses.dataclass
class Contents:
    """Every entry of a folder is in exactly one of these lists."""

    kept: list["Folder | str"] = dataclasses.field(default_factory=list)  # By name.
    litter: list[str] = dataclasses.field(default_factory=list)
    excluded: list[str] = dataclasses.field(default_factory=list)
    loops: list[str] = dataclasses.field(default_factory=list)  # Links to a folder above.
    special: list[str] = dataclasses.field(default_factory=list)  # Pipes, sockets and devices.


class Folder:
    def __init__(self, path: Path, walk: Walk | None = None, above: tuple[Path, ...] = ()) -> None:
        self.path, self.name, self.walk = path, path.name, walk or Walk(path)
        self._route = (*above, path.resolve())

    @functools.cached_property
    def contents(self) -> Contents:
        self._check_limits()
        found = Contents()
        for entry in _entries(self.path):
            if is_litter(entry.name):
                found.litter.append(entry.path)
            elif self.walk.excludes(entry.path):
                found.excluded.append(entry.path)
            elif not _is_folder(entry):
                usable = entry.is_symlink() or entry.is_file()
                (found.kept if usable else found.special).append(entry.path)
            elif entry.is_symlink() and self._leads_back(Path(entry.path).resolve()):
                found.loops.append(entry.path)
            else:
                found.kept.append(Folder(Path(entry.path), self.walk, self._route))
        return found

    @property
    def folders(self) -> list["Folder"]:
        return [entry for entry in self.contents.kept if isinstance(entry, Folder)]

    @property
    def files(self) -> list[str]:
        return [entry for entry in self.contents.kept if isinstance(entry, str)]

    @functools.cached_property
    def loose_images(self) -> frozenset[str]:
        """Those directly in this folder."""
        return frozenset(filter(is_image_file, self.files))

    def images(self) -> Iterator[str]:
        """Those in this folder and below, in the order of their paths."""
        for entry in self.contents.kept:
            if isinstance(entry, Folder):
                yield from entry.images()
            elif entry in self.loose_images:
                yield entry

    def has_images(self) -> bool:
        return any(self.images())

    def all_files(self) -> Iterator[str]:
        """Images or not. A folder that cannot be listed stands for what it holds."""
        try:
            for entry in self.contents.kept:
                yield from entry.all_files() if isinstance(entry, Folder) else [entry]
        except UserError:
            yield str(self.path)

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


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that leads to itself is no folder, and `entry.is_dir` would raise."""
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def images_under(folder: str | Path) -> Iterator[str]:
    """The image files in a folder and below. Links are followed, but not back up."""
    return Folder(Path(folder)).images()


def find_images(paths: Iterable[Path]) -> Iterator[Path]:
    """Each named file, and the images under each named folder."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from map(Path, images_under(path))
        elif path.exists():
            yield path
        else:
            raise UserError(f"{path} does not exist.")
