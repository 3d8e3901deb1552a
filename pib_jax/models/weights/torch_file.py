"""Reads PyTorch's `.pth` files without PyTorch, and without running code from the file.

A `.pth` file is a pickle. Here a name in it is never imported: the few that build tensors and
dicts map to our own functions, and any other becomes an inert placeholder.
"""

import collections
import contextlib
import io
import pickle
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

_STORAGE_TYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class _Tensor(NamedTuple):
    storage: str  # The key of its bytes.
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Inert:
    """Stands in for any object that is not a tensor or a container, such as saved arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = __init__


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="utf-8")
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Functions and classes are made anew each time, since a pickle can set their attributes.
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch" and name in _STORAGE_TYPES:
            return name
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda key, *fields: _Tensor(key, self.dtypes[key], *fields[:3])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":
            return _Inert()
        self.dtypes.setdefault(saved[2], np.dtype(_STORAGE_TYPES.get(saved[1], np.uint8)))
        return saved[2]


def read(path: Path) -> dict[str, np.ndarray]:
    """The model's tensors by name. A training checkpoint's other entries are left unread."""
    with _opened(path) as (saved, data):
        prefix = ""  # A wrapper stays in the names, since it tells the layouts apart.
        for wrapper in ("model", "state_dict"):
            if isinstance(saved, dict) and isinstance(saved.get(wrapper), dict):
                saved, prefix = saved[wrapper], f"{prefix}{wrapper}."
        if not isinstance(saved, dict):
            raise ValueError("it holds a pickled object, not a state dict; save model.state_dict()")
        entries = _with_arrays(saved, data).items()
        return {f"{prefix}{name}": x for name, x in entries if isinstance(x, np.ndarray)}


def read_entries(path: Path, names: Sequence[str]) -> dict[str, Any]:
    """These entries of a saved dict. One that is a dict has its tensors as arrays."""
    with _opened(path) as (saved, data):
        held = saved if isinstance(saved, dict) else {}
        return {name: _with_arrays(held[name], data) for name in names if name in held}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Callable[[str], bytes]]]:
    """The unpickled object, and a function from a storage's key to its bytes."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            index = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if not index:
                raise ValueError("it is a zip archive, but not one that PyTorch wrote")
            folder = index[0].removesuffix("data.pkl")
            saved = _Unpickler(io.BytesIO(archive.read(index[0]))).load()
            yield saved, lambda key: archive.read(f"{folder}data/{key}")
        return
    with path.open("rb") as stream:
        if _Unpickler(stream).load() != _LEGACY_MAGIC:
            raise ValueError("it is not a PyTorch file")
        for _ in ("protocol version", "system information"):
            _Unpickler(stream).load()
        unpickler = _Unpickler(stream)
        saved = unpickler.load()
        data = {}
        for key in _Unpickler(stream).load():
            elements = int.from_bytes(stream.read(8), "little")
            data[key] = stream.read(elements * unpickler.dtypes[key].itemsize)
        yield saved, data.__getitem__


def _with_arrays(entry: Any, data: Callable[[str], bytes]) -> Any:
    if not isinstance(entry, dict):
        return entry
    return {name: _array(x, data) if isinstance(x, _Tensor) else x for name, x in entry.items()}


def _array(tensor: _Tensor, data: Callable[[str], bytes]) -> np.ndarray:
    dtype, size = tensor.dtype, tensor.dtype.itemsize
    strides = tuple(stride * size for stride in tensor.strides)
    buffer = data(tensor.storage)  # NumPy refuses a view that leaves the buffer.
    return np.ndarray(tensor.shape, dtype, buffer, tensor.offset * size, strides)
