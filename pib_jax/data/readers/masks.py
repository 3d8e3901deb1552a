"""Finds the masks among images. Their names make them suspects, and their pixels decide."""

# This runs once per image, where strings are several times quicker than pathlib.
# ruff: noqa: PTH118, PTH119, PTH120, PTH122

import collections
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from pib_jax.data import cache
from pib_jax.data.images import IMAGE_SUFFIXES
from pib_jax.data.pool import map_ahead
from pib_jax.data.readers.flatness import Look, look_at
from pib_jax.data.readers.inventory import doubt
from pib_jax.data.readers.text import split_in_name, words_of
from pib_jax.data.readers.tree import KEEP_ALL, Walk

MASKS = "mask(s)"
"""A reason for leaving files out."""

_MASK_WORD = re.compile(
    r"(\w*mask|seg|segm|segmentation|label|annotation|annot|gt|truth|groundtruth|trimap|matte)s?"
)
_TOKENS = re.compile(r"[^\W_]+")
_NUMBERS, _LETTERS = re.compile(r"\d+"), re.compile(r"[^\W\d_]+")
_ANYWHERE = "\0"
_SAMPLE, _LEAST_SERIES, _MOST_TWINS = 9, 3, 8
_PHOTO, _UNSURE, _MASK = range(3)
Item = TypeVar("Item")
Verdicts = Iterator[tuple[str, int]]


class Masks(NamedTuple):
    sure: frozenset[str]
    unsure: frozenset[str]  # Their names say one thing and their pixels another.

    def question(self, used: Iterable[str]) -> None:
        if paths := sorted(self.unsure.intersection(used)):
            doubt(
                f"{len(paths):,} image(s), such as {paths[0]}, may be masks, but their names and "
                "their pixels do not both say so. If they are, leave them out, as in "
                f"data.exclude='maps,*_map.png'; if they are all photos, set {KEEP_ALL}."
            )


class _Name(NamedTuple):
    path: str
    folder: str
    stem: str
    suffix: str


class _Series(NamedTuple):
    """What sets some images' names apart from those of their twins."""

    suffix: str
    words: str
    loose: bool  # Whether the names only have a part in common, and neither holds the other.


def find_masks(files: Iterable[str], walk: Walk) -> Masks:
    """Decodes only the suspects and their photos, and remembers the outcome."""
    paths = [path for path in dict.fromkeys(files) if path.lower().endswith(IMAGE_SUFFIXES)]
    search = _Search(paths)
    if not search.has_suspects():
        return Masks(frozenset(), frozenset())
    key = "\n".join(["masks 2", *(cache.file_stamp(path) or path for path in paths)])
    verdicts = cache.cached(key, lambda: search.verdicts(paths)).tolist()
    pairs = [(p, v) for p, v in zip(paths, verdicts, strict=True) if v and not walk.keeps(p)]
    return Masks(*(frozenset(p for p, v in pairs if v == kind) for kind in (_MASK, _UNSURE)))


class _Search:
    def __init__(self, paths: Sequence[str]) -> None:
        self._top = os.path.dirname(os.path.commonprefix(list(paths)))  # noqa: RUF071
        self._look: Callable[[str], Look] = functools.cache(look_at)
        self._marked: dict[tuple[str, ...], list[_Name]] = collections.defaultdict(list)
        self._plain: dict[str, list[_Name]] = collections.defaultdict(list)  # By folder.
        self._all: dict[str, list[_Name]] = collections.defaultdict(list)
        self._beside: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        marked_folder = functools.cache(self._marked_folder)
        for path in paths:
            folder, file = os.path.split(path)
            stem, suffix = os.path.splitext(file)
            name = _Name(path, folder, stem.casefold(), suffix.lower())
            self._all[folder].append(name)
            # Where a name says mask, the photos should be under the folder that holds that name.
            words = mask_words(stem)
            if home := folder if words else marked_folder(folder):
                self._marked[folder, home, name.suffix, *words].append(name)
            else:
                self._plain[folder].append(name)
                for place in {folder, os.path.dirname(folder), _ANYWHERE}:
                    self._beside[place, name.stem].append(path)
        self._twins, self._parallel = self._find_twins(), self._find_parallel_folders()

    def has_suspects(self) -> bool:
        return bool(self._marked or self._twins or self._parallel)

    def verdicts(self, paths: Sequence[str]) -> np.ndarray:
        found = dict.fromkeys(paths, _PHOTO)
        for path, verdict in (*self._judge_marked(), *self._judge_twins(), *self._judge_parallel()):
            found[path] = max(found[path], verdict)
        return np.array([found[path] for path in paths], np.uint8)

    def _marked_folder(self, folder: str) -> str:
        while len(folder) > len(self._top):
            folder, name = os.path.split(folder)
            if mask_words(name):
                return folder or os.curdir
        return ""

    def _in_a_class(self, folder: str) -> bool:
        return folder != self._top and not split_in_name(os.path.basename(folder))

    def _judge_marked(self) -> Verdicts:
        """As masks/x.png and x_mask.png. But a class may be of face masks, or drawings of them."""
        flat = {kind: _mostly(self._is_flat, names) for kind, names in self._marked.items()}
        others = [*self._plain.values(), *(self._marked[k] for k in flat if not flat[k])]
        rest = [name for names in others for name in names]
        among_photos = any(flat.values()) and rest and not _mostly(self._is_flat, rest)
        for kind, names in self._marked.items():
            folder, home, *_ = kind
            near = home == folder or self._in_a_class(home)
            paired = _mostly(functools.partial(self._has_photo, home if near else _ANYWHERE), names)
            if near and paired:
                verdict = _MASK if flat[kind] else _UNSURE
            elif flat[kind] and among_photos:
                verdict = _MASK if near or paired else _UNSURE
            else:
                verdict = _PHOTO
            yield from ((name.path, verdict) for name in names)

    def _is_flat(self, name: _Name) -> bool:
        return self._look(name.path).flat

    def _has_photo(self, home: str, name: _Name) -> bool:
        beginnings = (name.stem[: word.end()] for word in _TOKENS.finditer(name.stem))
        stems = (name.stem, *_shortened(name.stem), *beginnings)
        return any((home, stem) in self._beside for stem in stems)

    def _find_twins(self) -> dict[_Series, dict[str, list[str]]]:
        """For each image, those of its folder with the same name, but for a word or the suffix."""
        found: dict[_Series, dict[str, list[str]]] = collections.defaultdict(dict)
        for names in self._all.values():
            alike = collections.defaultdict(list)
            for name in names:
                for key in _keys(name.stem):
                    alike[key].append(name)
            for key, same in alike.items():
                many = len(same) > _MOST_TWINS
                others = [name for name in same if name.stem == key] if many else same
                for name, other in itertools.product(same, others):
                    if name is not other and (series := _series(name, other)):
                        found[series].setdefault(name.path, []).append(other.path)
        return {
            series: twins
            for series, twins in found.items()
            if len(twins) >= (_LEAST_SERIES if series.words or series.loose else 1)
        }

    def _judge_twins(self) -> Verdicts:
        for series, twins in self._twins.items():
            judge, items = functools.partial(self._judge_twin, series), list(twins.items())
            if (series.words or series.loose) and not _mostly(judge, items):
                continue
            verdicts = list(map_ahead(judge, items, 0))
            # Where most are masks, so are the blurred one and the black one of a black photo.
            usual = 2 * verdicts.count(_MASK) > len(verdicts)
            for path, verdict in zip(twins, verdicts, strict=True):
                own = self._look(path)
                like_them = own.flat or (own.has_ground and not own.is_pale)
                yield path, _MASK if usual and like_them else verdict

    def _judge_twin(self, series: _Series, twins: tuple[str, list[str]]) -> int:
        own = self._look(twins[0])
        others = list(filter(own.could_mask, map(self._look, twins[1]))) if own.flat else []
        if not others:
            return _PHOTO
        # sketch_1.png beside photo_1.jpg may well be a sketch.
        unsure = all(other.flat for other in others) or (series.loose and own.is_pale)
        return _UNSURE if unsure else _MASK

    def _find_parallel_folders(self) -> list[list[tuple[str, str]]]:
        """Folders of any name whose every image has just one namesake in the folders around it.

        Two classes of photos and drawings may be numbered alike, so that alone is no suspicion.
        """
        found = []
        for folder, names in self._plain.items():
            parent = os.path.dirname(folder)
            # Such as oak, for oak_maps.
            kin = (os.path.join(parent, short) for short in _shortened(os.path.basename(folder)))
            place = next(filter(self._plain.__contains__, kin), parent)
            twins = list(itertools.takewhile(bool, (self._namesake(place, n) for n in names)))
            spread = place != parent or len(set(map(os.path.dirname, twins))) > 1
            if len(twins) == len(names) >= _LEAST_SERIES and (spread or self._in_a_class(parent)):
                found.append([(name.path, twin) for name, twin in zip(names, twins, strict=True)])
        return found

    def _namesake(self, place: str, name: _Name) -> str:
        """The only image in another folder of that place with this name, but for a word."""
        for stem in (name.stem, *_shortened(name.stem)):
            paths = self._beside.get((place, stem), ())
            if others := [path for path in paths if os.path.dirname(path) != name.folder]:
                return others[0] if len(others) == 1 else ""
        return ""

    def _judge_parallel(self) -> Verdicts:
        for pairs in self._parallel:
            if _mostly(lambda pair: self._look(pair[0]).could_mask(self._look(pair[1])), pairs):
                yield from ((path, _UNSURE) for path, _ in pairs)


def mask_words(name: str) -> list[str]:
    return list(filter(_MASK_WORD.fullmatch, words_of(name)))


def _shortened(stem: str) -> list[str]:
    """Without its last word, and without its first."""
    words = list(_TOKENS.finditer(stem))
    return [stem[: words[-2].end()], stem[words[1].start() :]] if len(words) > 1 else []


def _keys(stem: str) -> set[str]:
    """What a name may have in common with its twin's. A mask may add a number of its own."""
    numbers = _NUMBERS.findall(stem)
    return {stem, *_shortened(stem), " ".join(numbers), " ".join(numbers[:-1])} - {""}


def _series(name: _Name, other: _Name) -> _Series | None:
    own, theirs = (set(_LETTERS.findall(one.stem)) for one in (name, other))
    loose = other.stem not in (name.stem, *_shortened(name.stem))
    if own == theirs and (loose or name.suffix == other.suffix):
        return None
    return _Series(name.suffix, " ".join(sorted(own - theirs)), loose)


def _mostly(test: Callable[[Item], object], items: Sequence[Item]) -> bool:
    """Judged by a few from all over the sequence."""
    picks = np.unique(np.linspace(0, len(items) - 1, _SAMPLE).round().astype(int))
    return 2 * sum(bool(test(items[pick])) for pick in picks) > len(picks)
