"""Text files and names as people save and type them."""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import chardet

from pib_jax.data.readers.delimited import unquoted
from pib_jax.data.readers.inventory import doubt
from pib_jax.errors import UserError, unknown_choice

MOST_TEXT_BYTES = 256 << 20  # Some four million rows.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# A terminal's colour codes and DOS's end mark would make the detector call a file binary.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\x1b\x1a", b"  ")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060\u200e\u200f\u00ad"))
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_STORAGE_WORDS = {
    *_SPLIT_NAMES.keys() - {"valid"},
    *"image images img imgs photos pictures files jpg jpeg png data dataset set raw".split(),  # noqa: SIM905
    *"part batch chunk shard fold labels annotations masks csv meta metadata".split(),  # noqa: SIM905
}
PLACEHOLDER = re.compile(r"unknown|placeholder|dummy|tbd|none|test|-1|-9+")
"""Folded names that stand for no label, where only a test split has them."""
_SMALL, _SIGNS = "àáâãäåæçèéêëìíîïñòóôõöøùúûüßœ", "²³½×±€£”"
_CAPITAL = _SMALL.replace("ß", "").upper()
# What Western European words do not have, and those of other code pages do when read as such.
_NOT_WESTERN = re.compile(
    rf"""[^\0-\x7f{_SMALL}{_CAPITAL}{_SIGNS}°ºµ\u2019\u2013“\xa0]
    | [^\0-\x7f]{{3}} | (?<![A-Za-z]) [^\0-\x7f]{{2}} (?![a-z])  # Another script.
    | [a-z][{_CAPITAL}] | [{_SIGNS}][A-Za-z] | [a-z]\u2013[a-z]  # A letter out of its place.
    | (?i: è(?![a-z]{{1,2}}e|s?\b) | ì[a-z] | ø[aeiáíé] | õ(?!e) )  # Czech and Hungarian.
    """,
    re.VERBOSE,
)


class Decoded(NamedTuple):
    text: str
    guessed: bool  # Whether the file is in a code page, which nothing in it names.


def read_text(path: Path) -> str:
    """A file that holds only names, all of which must be legible."""
    text, guessed = decode_file(path)
    for number, line in enumerate(text.split("\n"), 1) if guessed else ():
        if problem := why_illegible(line):
            doubt(f"{path}, line {number}: {problem}")
            break
    return text


def why_illegible(name: str) -> str:
    """For a name from a file in a code page. A few short names do not tell which one it is, so
    only plain Western European ones are believed."""
    if not _NOT_WESTERN.search(name):
        return ""
    return (
        f"the file's encoding is not UTF-8, so {name[:40]!r} may be garbled. Save it as UTF-8 "
        '(in Excel, "CSV UTF-8"), or as a workbook.'
    )


def decode_file(path: Path) -> Decoded:
    """With every line ending made a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_TEXT_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MOST_TEXT_BYTES:
        raise UserError(
            f"{path} is over {MOST_TEXT_BYTES >> 20} MB, too large for a list of images."
        )
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or an archive, and its name does not say so.")
    sample = data.translate(_CONTROLS_AS_SPACES)
    guess = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    encoding = guess["encoding"]
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: the text or its encoding is damaged. Save it as UTF-8."
        ) from None
    text = re.sub("\r*\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a\0")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: a zero byte, so the file is damaged or is not text.")
    return Decoded(text, encoding == "Windows-1252")


def tidy(name: str) -> str:
    """A name without the differences that nobody can see."""
    visible = _TERMINAL_COLOUR.sub("", name).translate(_INVISIBLE)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def fold(name: str) -> str:
    """A name for comparisons that ignore letter case."""
    return tidy(name).casefold()


def bare_name(name: str) -> str:
    """A name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", fold(name))


def split_name(name: str) -> str | None:
    """`train`, `val` or `test`, if the name is a way to write one of them."""
    return _SPLIT_NAMES.get(unicodedata.normalize("NFKC", fold(name)).rstrip("."))


def words_of(name: str) -> list[str]:
    """`trainImages_2` gives train, images and 2."""
    parts = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", tidy(name))
    return re.findall(r"[^\W\d_]+|\d+", parts.casefold())


@functools.lru_cache(maxsize=4096)
def split_in_name(name: str) -> str | None:
    """The one split that a name such as `training_set`, `seg_test` or `valset` speaks of."""
    words = (re.sub("(set|data|images)$", "", word) for word in words_of(name))
    splits = set(filter(None, map(split_name, words)))
    return splits.pop() if len(splits) == 1 else None


def names_no_class(names: Sequence[str]) -> bool:
    """Whether folders are named only for holding files, as `images_part_1` and `test_data` are."""
    words = [set(words_of(name)) for name in names]
    shared = set.intersection(*words) if len(words) > 1 else set()
    return bool(words) and all(
        own & _STORAGE_WORDS and all(w.isdecimal() for w in own - shared - _STORAGE_WORDS)
        for own in words
    )


def whole_number(text: str) -> int | None:
    """The value of `7`, `007`, or a spreadsheet's `7.0` or `7E+00`. `7.000` could be thousands."""
    text = unicodedata.normalize("NFKC", text) if text.isdecimal() else text
    if match := re.fullmatch(r"([+-]?[0-9]{1,18})(?:[.,]00?)?", text):
        return int(match[1])
    if re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-9]", text) and float(text).is_integer():
        return int(float(text))
    return None


def natural_order(names: Iterable[str]) -> tuple[str, ...]:
    """Distinct names, sorted with the numbers in them by value: 1, 2, 10."""

    def key(name: str) -> tuple[list[tuple[int, str]], str]:
        pieces = re.split(r"0*([0-9]+)", name)
        return [(len(piece) * (i % 2), piece) for i, piece in enumerate(pieces)], name

    return tuple(sorted(set(names), key=key))


def distinct_names(names: Sequence[str]) -> tuple[str, ...]:
    """Where two classes share a name, their numbers tell them apart."""
    counts = collections.Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names))


def class_key(name: str) -> str:
    """Equal for labels that read the same. Case counts in symbols, such as `A` and `\\Pi`."""
    name = unquoted(tidy(name))
    if (number := whole_number(name)) is not None:
        return str(number)
    return name if len(name) < 3 or "\\" in name else name.casefold()


class ClassMatcher:
    """Gives a class's number from its name, or from a name that can only mean that class."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._exact = {name: number for number, name in enumerate(classes)}
        keys = [class_key(name) for name in classes]
        counts = collections.Counter(keys)
        self._alike = {key: number for number, key in enumerate(keys) if counts[key] == 1}

    def __call__(self, name: str) -> int | None:
        return self._exact.get(name, self._alike.get(class_key(name)))


def class_number(name: str, classes: Sequence[str]) -> int:
    if (number := ClassMatcher(classes)(name)) is None:
        raise unknown_choice("class", name, classes)
    return number


def split_files(paths: Iterable[str], *suffixes: str) -> dict[str, Path]:
    """The files that are named for a split, such as `train.txt` or `Valid_list.txt`."""
    files: dict[str, Path] = {}
    for path in (Path(path) for path in paths if path.lower().endswith(suffixes)):
        split = split_name(path.stem.lower().removesuffix("_list"))
        if split and files.setdefault(split, path) != path:
            raise UserError(f"{files[split]} and {path} are both the {split} split. Keep one.")
    return files
