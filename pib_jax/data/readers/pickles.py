"""Reads CIFAR's pickles without letting them run code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from pib_jax.errors import UserError


class _Inert:
    """Stands in for a NumPy array or dtype. It only keeps what the pickle passes to it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


# What NumPy's arrays need.
_NAMES = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    *((f"numpy.{core}.multiarray", "_reconstruct") for core in ("core", "_core")),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # Python 3's bytes, in the old protocols.
            return lambda text, _: text.encode("latin-1")
        if (module, name) not in _NAMES:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return type(name, (_Inert,), {})  # A new class each time, since a pickle can alter it.


def read_pickled_dict(path: Path) -> dict[str, Any]:
    """A pickled dict of numbers, text, lists and uint8 arrays. Nothing that it names is called."""
    try:
        with path.open("rb") as file:
            return {
                _plain(k): _plain(v) for k, v in _Unpickler(file, encoding="bytes").load().items()
            }
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # A damaged pickle raises nearly anything.
        raise UserError(f"{path} is not a CIFAR file: {error}. Download it again.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if not isinstance(value, _Inert):
        return value
    if value.state is None:
        data, dtype, shape, order = value.arguments
    else:
        _, shape, dtype, fortran, data = value.state
        order = "F" if fortran else "C"
    if _plain(dtype.arguments[0]) != "u1":
        raise pickle.UnpicklingError("it holds an array that is not uint8")
    return np.frombuffer(data, np.uint8).reshape(shape, order=order)
