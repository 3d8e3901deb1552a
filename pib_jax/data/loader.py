"""Batches for training and evaluation, decoded ahead of their use."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from pib_jax.data.dataset import Source
from pib_jax.data.pool import map_ahead
from pib_jax.data.sampler import BalancedSampler, ShuffledSampler, image_rng
from pib_jax.data.transforms import Transform
from pib_jax.errors import UserError
from pib_jax.structs import Batch

_CHUNK = 8  # Images per task of the pool.
_BATCHES_AHEAD = 3
_BLOCK = 64 << 20  # Bytes. The system provides a block's pages only as they are written.


class Plan(NamedTuple):
    """Image i is `np.rot90(pixels[indices[i]], turns[i])`, then mirrored if `flips[i]`."""

    indices: np.ndarray  # int32 [B]
    turns: np.ndarray  # int32 [B]
    flips: np.ndarray  # bool [B]


class _Pixels:
    """A source's images after one resize, kept until a budget is spent."""

    def __init__(self) -> None:
        self.images: dict[int, np.ndarray] = {}
        self.stack: np.ndarray | None = None
        self._bytes = 0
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
                if index not in self.images and self._bytes + pixels.nbytes <= budget:
                    self.images[index] = self._keep(pixels)
        return pixels

    def _keep(self, pixels: np.ndarray) -> np.ndarray:
        """A copy in a large block. Kept one by one, images fragment the heap by half their size."""
        if len(self._free) < pixels.size:
            self._free = np.empty(max(_BLOCK, pixels.size), np.uint8)
        kept, self._free = np.split(self._free, [pixels.size])
        kept[:] = pixels.ravel()
        self._bytes += pixels.size
        return kept.reshape(pixels.shape)


# Loaders over one source share pixels, which go when the source does.
_SHARED: weakref.WeakKeyDictionary[Source, dict[tuple[str, int], _Pixels]] = (
    weakref.WeakKeyDictionary()
)


def _shared_pixels(source: Source, form: str, size: int) -> _Pixels:
    try:
        return _SHARED.setdefault(source, {}).setdefault((form, size), _Pixels())
    except TypeError:  # A source that cannot be hashed.
        return _Pixels()


def _share(batch_size: int, shard: tuple[int, int]) -> range:
    """The positions in a global batch that a shard holds."""
    index, count = shard
    if batch_size < 1 or batch_size % count:
        raise UserError(f"The batch size must be a positive multiple of {count}, not {batch_size}.")
    return range(batch_size)[index * batch_size // count :][: batch_size // count]


def _chunks(positions: Sequence[int]) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, len(positions), _CHUNK)]


def _fill_ahead(
    batches: Iterable[tuple[int, np.ndarray, Batch]],
    positions: range,
    load: Callable[[int, int, int], np.ndarray],
    workers: int,
) -> Generator[Batch, None, None]:
    """Completes each (step, indices, batch without pixels) by `load(step, position, index)`."""
    chunks = _chunks(positions)

    def fill(task: tuple[int, np.ndarray, Batch, slice]) -> Batch | None:
        step, indices, batch, chunk = task
        for row in range(len(positions))[chunk]:
            if batch.mask[row]:
                batch.image[row] = load(step, positions[row], int(indices[row]))
        return batch if chunk is chunks[-1] else None

    tasks = ((*batch, chunk) for batch in batches for chunk in chunks)
    with contextlib.closing(map_ahead(fill, tasks, workers, _BATCHES_AHEAD * len(chunks))) as done:
        yield from (batch for batch in done if batch is not None)


def _blank_batch(labels: np.ndarray, mask: np.ndarray, size: int) -> Batch:
    return Batch(np.zeros((len(mask), size, size, 3), np.uint8), labels.astype(np.int32), mask)


class TrainLoader:
    """Augmented batches. Each depends on the seed and the step, not on workers, cache or shards."""

    def __init__(
        self,
        source: Source,
        transform: Transform,
        *,
        batch_size: int,
        seed: int,
        balanced: bool,
        shard: tuple[int, int] = (0, 1),
        workers: int = 0,
        cache_bytes: int = 2 << 30,
    ) -> None:
        if not len(source):
            raise UserError("The training split has no images.")
        self.source, self.transform, self.seed = source, transform, seed
        self.workers, self.cache_bytes = workers, cache_bytes
        self._positions = _share(batch_size, shard)
        self.steps_per_epoch = max(1, len(source) // batch_size)
        self._sampler = (
            BalancedSampler(source.labels, batch_size, seed)
            if balanced
            else ShuffledSampler(len(source), batch_size, seed)
        )
        form = transform.augment if transform.crops else "square"
        self._pixels = _shared_pixels(source, form, transform.size)

    def batches(self, start_step: int, stop_step: int) -> Generator[Batch, None, None]:
        """The batches of these steps. `close()` ends the background work early."""

        def blank(step: int) -> tuple[int, np.ndarray, Batch]:
            indices = self._indices(step)
            mask = np.ones(len(indices), bool)
            return step, indices, _blank_batch(self.source.labels[indices], mask, size)

        def load(step: int, position: int, index: int) -> np.ndarray:
            pixels = self._pixels.get(self.source, index, self.transform.prepare, self.cache_bytes)
            return self.transform.randomise(pixels, image_rng(self.seed, step, position))

        size, steps = self.transform.size, range(start_step, stop_step)
        return _fill_ahead(map(blank, steps), self._positions, load, self.workers)

    def plan(self, step: int) -> Plan:
        """How to make a step's batch from the `resident` pixels."""
        generators = (image_rng(self.seed, step, position) for position in self._positions)
        turns, flips = np.array([self.transform.draw_symmetry(g) for g in generators], np.int32).T
        return Plan(self._indices(step), turns.copy(), flips.astype(bool))

    def resident(self) -> np.ndarray | None:
        """All images as uint8 [n, size, size, 3], if they fit the cache and none is cropped."""
        count, size, cache = len(self.source), self.transform.size, self._pixels
        if self.transform.crops or count * size * size * 3 > self.cache_bytes:
            return None
        if cache.stack is None:
            stack = np.empty((count, size, size, 3), np.uint8)

            def fill(chunk: slice) -> None:
                for index in range(count)[chunk]:
                    stack[index] = cache.get(self.source, index, self.transform.prepare, 0)
                    cache.images.pop(index, None)

            list(map_ahead(fill, _chunks(range(count)), self.workers))
            stack.flags.writeable = False
            cache.stack = stack
        return cache.stack

    def _indices(self, step: int) -> np.ndarray:
        return self._sampler(step)[self._positions.start : self._positions.stop]


class EvalLoader:
    """Every image once, in order. The last batch is padded with black images, and masked."""

    def __init__(
        self,
        source: Source,
        transform: Transform,
        *,
        batch_size: int,
        shard: tuple[int, int] = (0, 1),
        workers: int = 0,
        cache_bytes: int = 0,
    ) -> None:
        self.source, self.transform, self.batch_size = source, transform, batch_size
        self.workers = workers
        self._positions = _share(batch_size, shard)
        needed = len(source) * transform.size**2 * 3 // shard[1]
        self._budget = cache_bytes if needed <= cache_bytes else 0
        form = "centre" if transform.crops else "square"
        self._pixels = _shared_pixels(source, form, transform.size)

    def __len__(self) -> int:
        return -(-len(self.source) // self.batch_size)

    def __iter__(self) -> Generator[Batch, None, None]:
        def blank(step: int) -> tuple[int, np.ndarray, Batch]:
            indices = step * self.batch_size + np.array(self._positions)
            mask = indices < len(self.source)
            labels = np.where(mask, self.source.labels[indices * mask], 0)
            return step, indices, _blank_batch(labels, mask, self.transform.size)

        def load(step: int, position: int, index: int) -> np.ndarray:
            return self._pixels.get(self.source, index, self.transform.evaluate, self._budget)

        return _fill_ahead(map(blank, range(len(self))), self._positions, load, self.workers)
