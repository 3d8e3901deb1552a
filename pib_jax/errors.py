"""The failures that pib_jax reports without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the user's input. The message names the place and the remedy; exit status 2."""


class RunError(Exception):
    """A run failed for a known reason other than its input; exit status 1."""


class DivergedError(RunError):
    """The loss or its gradient stopped being finite."""


def unknown_choice(what: str, value: object, choices: Iterable[object]) -> UserError:
    """The error for a misspelt name, with the nearest valid one."""
    names = [str(choice) for choice in choices]
    close = difflib.get_close_matches(str(value), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listing = f" Choose from: {', '.join(names)}." if len(names) <= 24 else ""
    return UserError(f"Unknown {what} {value!r}.{hint}{listing}")
