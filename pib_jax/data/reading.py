"""What the user says about a data set's files, and what pib_jax remarks on while reading them."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Iterator

from pib_jax.errors import UserError

NONE = "none"
"""For `split_column` and `group`: do not look for one."""
FOLDERS = "folders"
"""For `label_column`: the folders are the classes, whatever a table says."""

CLASS, GRADE, SET, NUMBER = "class", "grade", "set", "number"
"""The forms of a label: one name, one of some ordered names, any number of names, or a number."""


@dataclasses.dataclass(frozen=True)
class Reading:
    # These eight are the keys of the same names under `data`.
    path_column: str = ""
    label_column: str = ""
    split_column: str = ""
    group: str = ""
    exclude: tuple[str, ...] = ()
    pixel_range: tuple[float, ...] = ()
    near_copies: bool = True
    grades: tuple[str, ...] = ()
    form: str = ""  # Of the labels. If it is empty, they tell.
    only_tables: bool = False  # Whether no class folders could give the labels instead.

    optional: bool = False  # The keys were meant for other data, so they need not fit this.

    def __post_init__(self) -> None:
        bounds = self.pixel_range
        if bounds and (len(bounds) != 2 or bounds[0] >= bounds[1]):
            raise UserError(
                "data.pixel_range takes the values of black and of white, such as 0,1023, "
                f"not {','.join(f'{bound:g}' for bound in bounds)}."
            )

    def refuse_unused(self, source: str, *names: str) -> None:
        """A key that was ignored would leave the user believing that it had worked."""
        for name in () if self.optional else names:
            if getattr(self, name) not in ("", (), NONE, FOLDERS):
                raise UserError(f"data.{name} does not apply to {source}. Leave it out.")


COLUMN_KEYS = ("path_column", "label_column", "split_column")
KEYS = (*COLUMN_KEYS, "group", "exclude", "pixel_range", "near_copies", "grades")

_collected = contextvars.ContextVar[list[str] | None]("remarks", default=None)


def remark(sentence: str) -> None:
    """Notes a guess or a warning: for the report of the data set that is being read, or the log."""
    if (remarks := _collected.get()) is None:
        logging.getLogger(__name__).warning("%s", sentence)
    elif sentence not in remarks:
        remarks.append(sentence)


class Caution(str):
    """A remark that must stand beside any score. It is passed on, so it has no absolute path."""


def caution(sentence: str) -> None:
    remark(Caution(sentence))


@contextlib.contextmanager
def collecting_remarks() -> Iterator[list[str]]:
    remarks: list[str] = []
    token = _collected.set(remarks)
    try:
        yield remarks
    finally:
        _collected.reset(token)
