"""A column of measurements as people write them: with a unit, a decimal comma, or thousands.

The column has a header such as `label` or `target`, is named by `data.label_column`, or is the only
column of numbers. It is read as a measurement if it has ten or more different values, and also has
decimals, or a header such as `age`, or whole numbers that leave gaps and seldom repeat. Other
numbers are classes until you set `data.target`.

A unit, a currency sign, a decimal comma and thousands separators are read if the whole column
agrees. Mixed units, or `1.250` beside `950`, stop the run. Other data that a model is scored on
must have the same unit.
"""

import re
import unicodedata
from collections.abc import Callable, Collection
from typing import Any

from pib_jax.data.readers.text import whole_number, words_of
from pib_jax.data.reading import remark
from pib_jax.errors import UserError

UNNAMED = "value"
_LARGEST = 1e15
_LEAST_VALUES = 10  # Fewer different numbers are more likely the names of classes.
_PARTS = re.compile(
    r"(?P<sign>[+-]?)(?P<currency>[$€£¥]?) ?"
    r"(?P<digits>[.,]?[0-9]+(?:[.,][0-9]+|[ '\u2019][0-9]{3}\b)*\.?)(?P<power>[eE][+-]?[0-9]{1,3})?"
    r" ?(?P<unit>(?:[^\W\d_]|[%°$€£¥])(?:[^\W\d_]|[/ .]|(?<=m)[23])*)?"
)
_OF_A_CLASS = {"id", "code", "no", "type", "kind", "class", "category", "label", "index", "key"}


def _parts(text: str) -> re.Match[str] | None:
    return _PARTS.fullmatch(unicodedata.normalize("NFKC", text).replace("\u2212", "-"))


def is_number(text: str) -> bool:
    """With either decimal mark."""
    return bool(parts := _parts(text)) and any(_fits(_digits(parts), mark) for mark in ".,")


def unit_of(text: str) -> str:
    return parts["currency"] + (parts["unit"] or "") if (parts := _parts(text)) else ""


def _digits(parts: Any) -> str:
    return re.sub("[ '\u2019]", "", parts["digits"])


def are_numbers(texts: Collection[str]) -> bool:
    """Most of them, so that one slip is reported, and does not turn the rest into classes."""
    return sum(bool(_parts(text)) for text in texts) > 0.8 * len(texts)


def are_measurements(texts: Collection[str], images: int, header: str = "") -> bool:
    """`texts` are a column's different values, and `header` its name, if that suggests no class."""
    found = [parts for text in texts if (parts := _parts(text))]
    units = {parts["unit"] for parts in found}
    if len(found) < _LEAST_VALUES or not are_numbers(texts) or 4 * len(units) > len(found):
        return False
    if len(found) < len(texts) or any(units):  # Names such as 10mm may well be classes.
        header = ""
    whole = [
        whole_number(parts["sign"] + parts["digits"] + (parts["power"] or "")) for parts in found
    ]
    if len(numbers := [number for number in whole if number is not None]) < len(whole):
        return True
    if header and len(texts) > _LEAST_VALUES and not _OF_A_CLASS & {*words_of(header)}:
        return True
    return max(numbers) - min(numbers) > 1.2 * len(texts) and images < 3 * len(texts)


def read_numbers(
    texts: Collection[str], place_of: Callable[[str], str], what: str = "label"
) -> dict[str, float]:
    """By text. The column as a whole tells which of a point and a comma is the decimal mark."""

    def refuse(text: str, why: str) -> UserError:
        return UserError(f"{place_of(text)}: the {what} {text[:40]!r} {why}")

    found = {}
    for text in texts:
        if not (parts := _parts(text)):
            remedy = "; or, if the labels are classes, set data.target=classification"
            raise refuse(text, f"is not a number. Correct it{remedy * (what == 'label')}.")
        found[text] = parts
    units = {unit_of(text): text for text in found}
    if len(units) > 1:
        first, second, *_ = units.values()
        raise refuse(second, f"has another unit than {first!r}. Write all in one unit, or none.")
    digits = {text: _digits(parts) for text, parts in found.items()}
    decimal = _decimal_mark(digits.values())
    numbers = {}
    for text, parts in found.items():
        if not _fits(digits[text], decimal):
            raise refuse(
                text,
                "could have thousands or decimals. Write every number with a decimal point, and "
                "no mark between thousands.",
            )
        plain = re.sub(rf"[^\d{decimal}]", "", digits[text]).replace(",", ".")
        numbers[text] = float(parts["sign"] + plain + (parts["power"] or ""))
        if abs(numbers[text]) > _LARGEST:
            raise refuse(text, f"is beyond {_LARGEST:g}. Use a larger unit.")
    return numbers


def check_same_measure(models: str, other: str) -> None:
    """By the names of a model's number and of other data's, which end in any unit."""
    units = [re.findall(r"[(\[](.+)[)\]]$", name) for name in (models, other)]
    if all(units) and units[0] != units[1]:
        raise UserError(f"The model gives {models!r}, and the data has {other!r}. Use its unit.")
    if models != other and UNNAMED not in (models, other):
        remark(f"The model gives {models!r}, and the data's {other!r} is taken for the same.")


def _fits(digits: str, decimal: str) -> bool:
    """Without a decimal mark, only plain digits do."""
    if not decimal:
        return digits.isdecimal()
    thousands = re.escape(",."[decimal == ","])
    whole = rf"(\d*|[1-9]\d{{0,2}}({thousands}\d{{3}})+)"
    return re.fullmatch(rf"{whole}({re.escape(decimal)}\d*)?", digits) is not None


def _decimal_mark(column: Collection[str]) -> str:
    """Empty if either could be. Among plain hundreds, 1.250 may be a thousand and more."""
    point, comma = (sum(_fits(digits, mark) for digits in column) for mark in ".,")
    if point != comma:
        return "." if point > comma else ","
    hundreds = any(digits.isdecimal() and len(digits) == 3 for digits in column)
    return "" if hundreds or any("," in digits for digits in column) else "."
