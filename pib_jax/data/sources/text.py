"""Text files and names as people save and type them."""

import codecs
import logging
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from pib_jax.errors import UserError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060\u200e\u200f\u00ad"))
_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def read_text(path: Path) -> str:
    """A file in UTF-8, UTF-16, UTF-32 or Windows-1252, with every line ending made a newline."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or an archive. Save it as CSV, or unpack it.")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data[:200].count(0) > len(data[:200]) / 4:
        encoding = "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = _decode_legacy(path, data, error)
    text = re.sub("\r*\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a\0")
    if "\0" in text:
        raise UserError(f"{path} is not a text file.")
    return text


def _decode_legacy(path: Path, data: bytes, error: UnicodeDecodeError) -> str:
    line = data[: error.start].count(b"\n") + 1
    mixed = not data.decode(errors="ignore").isascii()
    text = data.decode("cp1252", errors="replace")
    if error.encoding != "utf-8" or mixed or "\ufffd" in text:
        raise UserError(f"{path}, line {line}: the text is not valid UTF-8. Save it as UTF-8.")
    logging.getLogger(__name__).warning(
        "%s is not UTF-8, so it is read as Windows-1252. If names look wrong, save it as UTF-8.",
        path,
    )
    return text


def tidy(name: str) -> str:
    """A name without the differences that nobody can see."""
    return " ".join(unicodedata.normalize("NFC", name.translate(_INVISIBLE)).split())


def fold(name: str) -> str:
    """A name for comparisons that ignore letter case."""
    return tidy(name).casefold()


def split_name(name: str) -> str | None:
    """`train`, `val` or `test`, if the name is a way to write one of them."""
    return _SPLIT_NAMES.get(fold(name))


def whole_number(text: str) -> int | None:
    """The value of `7`, `007` or a spreadsheet's `7.0`. `7.000` could be seven thousand."""
    match = re.fullmatch(r"([+-]?[0-9]{1,18})(?:[.,]00?)?", text)
    return int(match[1]) if match else None


def natural_order(names: Iterable[str]) -> tuple[str, ...]:
    """Distinct names, sorted with the numbers in them by value: 1, 2, 10."""

    def key(name: str) -> tuple[list[int | str], str]:
        pieces = re.split(r"([0-9]+)", name)
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name

    return tuple(sorted(set(names), key=key))


class PathFinder:
    """Finds the files that a list or manifest names, though it was written on another system."""

    def __init__(self, base: Path) -> None:
        self.base = str(base)
        self._entries: dict[str, dict[str, list[str]]] = {}

    def __call__(self, written: str) -> str:
        """The file's path; or, if there is none, the path where it should be."""
        plain = self._join(written.replace("\\", "/"))
        if os.path.isfile(plain):  # noqa: PTH113 (strings, because this runs once per image)
            return plain
        literal = self._join(written)
        return literal if os.path.isfile(literal) else self._search(plain) or plain  # noqa: PTH113

    def _join(self, written: str) -> str:
        path = os.path.join(self.base, os.path.expanduser(written))  # noqa: PTH111, PTH118
        return path if ".." in path else os.path.normpath(path)

    def _search(self, path: str) -> str | None:
        """Ignores letter case and accent encoding as Windows and macOS do, if one file matches."""
        if os.path.lexists(path):
            return path
        parent, name = os.path.split(path)
        folder = self._search(parent) if name else None
        if folder is None:
            return None
        if folder not in self._entries:
            self._entries[folder] = {}
            for entry in os.listdir(folder) if os.path.isdir(folder) else ():  # noqa: PTH112, PTH208
                self._entries[folder].setdefault(fold(entry), []).append(entry)
        matches = self._entries[folder].get(fold(name), [])
        return str(Path(folder, matches[0])) if len(matches) == 1 else None
