"""Decoded images in the host's memory, and how much of that memory they may take."""

import contextlib
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from pib_jax.data.dataset import Source
from pib_jax.inputs import InputSpec

BASE_BYTES = 2 << 30
GROWING = -1
"""A negative budget is `BASE_BYTES`, and more for as long as half of the memory stays free."""

_BLOCK = 64 << 20  # Bytes. The system provides a block's pages only as they are written.
# For cgroups v2 and v1: the controller's name, its folder, its limit, and its processes' memory.
_CGROUPS = (
    ("", "sys/fs/cgroup", "memory.max", "anon"),
    ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


class PixelCache:
    """A source's images after one resize, kept until a budget is spent."""

    def __init__(self) -> None:
        self.images: dict[int, np.ndarray] = {}
        self.stack: np.ndarray | None = None
        self._bytes = 0
        self._granted, self._may_grow = BASE_BYTES, True
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def get(
        self, source: Source, index: int, resize: Callable[[Image.Image], np.ndarray], budget: int
    ) -> np.ndarray:
        if self.stack is not None:
            return self.stack[index]
        pixels = self.images.get(index)
        if pixels is None:
            pixels = resize(source[index][0])
            with self._lock:
                if index not in self.images and self._allows(self._bytes + pixels.size, budget):
                    self.images[index] = self._keep(pixels)
        return pixels

    def _allows(self, total: int, budget: int) -> bool:
        if budget >= 0:
            return total <= budget
        if total > self._granted and self._may_grow:
            # A block at a time, so that the processes on one machine see each other grow.
            self._may_grow = total + _BLOCK - self._granted <= spare_bytes()
            if self._may_grow:
                self._granted = total + _BLOCK
        return total <= self._granted

    def _keep(self, pixels: np.ndarray) -> np.ndarray:
        """A copy in a large block. Kept one by one, images fragment the heap by half their size."""
        if len(self._free) < pixels.size:
            self._free = np.empty(max(_BLOCK, pixels.size), np.uint8)
        kept, self._free = np.split(self._free, [pixels.size])
        kept[:] = pixels.ravel()
        self._bytes += pixels.size
        return kept.reshape(pixels.shape)


# Loaders over one source share pixels, which go when the source does.
_SHARED: weakref.WeakKeyDictionary[Source, dict[object, PixelCache]] = weakref.WeakKeyDictionary()


def shared_cache(source: Source, form: str, input: InputSpec) -> PixelCache:
    try:
        return _SHARED.setdefault(source, {}).setdefault((form, input.size), PixelCache())
    except TypeError:  # A source that cannot be hashed.
        return PixelCache()


def fits(needed: int, budget: int) -> bool:
    """Whether a budget allows this many bytes in one piece."""
    return needed <= (budget if budget >= 0 else max(BASE_BYTES, spare_bytes()))


def spare_bytes(root: Path = Path("/")) -> int:
    """What may be taken before half of the machine's memory, or of the job's limit, is in use.

    Only Linux tells, so elsewhere it is 0.
    """
    try:
        machine = (root / "proc/meminfo").read_text()
    except OSError:
        return 0
    spare = (_field(machine, "MemAvailable:") - _field(machine, "MemTotal:") // 2) << 10
    return max(0, min([spare, *_spare_in_cgroups(root)]))


def _spare_in_cgroups(root: Path) -> Iterator[int]:
    """Slurm and containers set their limit on this process's group, or on one above it."""
    groups = {}
    with contextlib.suppress(OSError):
        groups = dict(
            re.findall(r"^\d+:(\w*):/(.*)", (root / "proc/self/cgroup").read_text(), re.M)
        )
    for controller, mount, limit, used in _CGROUPS:
        own = Path(groups.get(controller, ""))
        for folder in (root / mount / group for group in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # No such group, or a limit of "max".
                half = int((folder / limit).read_text()) // 2
                yield half - _field((folder / "memory.stat").read_text(), used)


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", text, re.M)
    return int(found[1]) if found else 0
