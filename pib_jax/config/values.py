"""The kinds of value that a setting takes, read from Python or from a command line."""

import dataclasses
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from pib_jax.errors import UserError, unknown_choice
from pib_jax.inputs import Size, size_of
from pib_jax.storage import refuse_url

LARGEST = 1e12
"""The bound of a number that states none. It is far beyond any use, and well within float32."""

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
_PATH_KEYS = (
    "data.source",
    "data.root",
    "data.other_tests",
    "model.backbone",
    "train.init_from",
    "train.refit_of",
    "suite.tasks",
    "suite.reuse",
    "suite.by_task",
)


@dataclasses.dataclass(frozen=True)
class Key:
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    least: float = -LARGEST
    most: float = LARGEST
    below: float = math.inf
    item: type | None = None  # Of a tuple whose default is empty.
    free: bool = False  # Changes how a run is carried out, not what it is; a resume may alter it.

    def check(self, name: str, value: Any) -> Any:
        """`value` in this key's type. It may be text, as typed on a command line."""
        if not isinstance(self.default, tuple):
            return self._one(name, value, type(self.default))
        if isinstance(value, str):
            inner = value.strip()
            inner = inner[1:-1] if inner[:1] + inner[-1:] in ("()", "[]") else inner
            value = [part.strip().strip("'\"") for part in inner.split(",") if part.strip()]
        elif not hasattr(value, "__iter__"):
            value = [value]
        return tuple(self._one(name, part, self.item or type(self.default[0])) for part in value)

    def _one(self, name: str, given: Any, kind: type) -> Any:
        try:
            value = _convert(given, kind)
        except (ValueError, KeyError, OverflowError):
            raise UserError(f"{name} takes {_KINDS[kind]}, not {given!r:.80}.") from None
        if name in _PATH_KEYS:
            refuse_url(value, name)
        if self.choices and value not in self.choices:
            raise unknown_choice(name, value, self.choices)
        if kind in (int, float) and not (self.least <= value <= self.most and value < self.below):
            raise UserError(f"{name} must be {self.limits}, not {str(given)[:40]}.")
        return value

    @property
    def limits(self) -> str:
        """The range of a number in words, or nothing for a key of another kind."""
        sample = self.default[0] if isinstance(self.default, tuple) and self.default else None
        if (self.item or type(self.default if sample is None else sample)) not in (int, float):
            return ""
        top = f"below {_number(self.below)}" if self.below <= self.most else ""
        return f"at least {_number(self.least)} and {top or f'at most {_number(self.most)}'}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1 <= abs(value) < LARGEST else f"{value:g}"


def _convert(value: Any, kind: type) -> Any:
    if kind is bool:
        return _TRUTH[str(value).strip().lower()]
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind is not str and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    raise ValueError(value)


class SizeKey(Key):
    """A side, or `HEIGHTxWIDTH`. Python may also give a pair."""

    def check(self, name: str, value: Any) -> Size:
        parts = re.split("[xX×]", value) if isinstance(value, str) else value
        parts = parts if isinstance(parts, tuple | list) else [value]
        if len(parts) == 1 and "," not in str(value):
            return int(super().check(name, parts[0]))
        if len(parts) != 2:
            raise UserError(
                f"{name} takes a side, or HEIGHTxWIDTH as in 420x168, not {value!r:.80}."
            )
        return size_of(*(dataclasses.replace(self, least=1)._one(name, p, int) for p in parts))


@dataclasses.dataclass(frozen=True)
class TableKey(Key):
    """A dict, the same in JSON, or `NAME=VALUE; OTHER=VALUE`."""

    key_of: Callable[[str], Key] = lambda name: Key("", "")  # For a table of other settings.

    def check(self, name: str, value: Any) -> dict[str, Any]:
        return _table(name, value)


class Grid(TableKey):
    """Values for other keys: a dict, or `KEY=1,2; OTHER=(1,2),(3,4)`."""

    def check(self, name: str, value: Any) -> dict[str, tuple[Any, ...]]:
        grid = {}
        for key, values in _table(name, value).items():
            if isinstance(values, str):
                whole = values.strip()
                if isinstance(self.key_of(key).default, tuple):
                    values = re.findall(r"\([^)]*\)|\[[^]]*]|[^,\s]+", whole)
                else:
                    values = Key((), "", item=str).check(name, whole)
            elif not hasattr(values, "__iter__"):
                values = [values]
            grid[key] = tuple(dict.fromkeys(self.key_of(key).check(key, one) for one in values))
            if not grid[key]:
                raise UserError(f"{name} gives no values for {key}.")
        return grid


class Arms(TableKey):
    """Settings by name: a dict of dicts, or the same in JSON."""

    def check(self, name: str, value: Any) -> dict[str, dict[str, Any]]:
        return {
            str(arm): {k: self.key_of(k).check(k, v) for k, v in _table(name, settings).items()}
            for arm, settings in _table(name, value).items()
        }


def _table(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    try:
        if value.lstrip().startswith("{"):
            return dict(json.loads(value))
        pairs = (part.split("=", 1) for part in value.split(";") if part.strip())
        return {key.strip(): text.strip() for key, text in pairs}
    except (AttributeError, ValueError, RecursionError):
        raise UserError(f"{name} takes KEY=VALUE; KEY=VALUE, or JSON, not {value!r}.") from None
