"""Batches for training and evaluation, decoded ahead of their use."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pib_jax.data.dataset import Source
from pib_jax.data.loading import patches
from pib_jax.data.loading.cache import BASE_BYTES, fits, shared_cache
from pib_jax.data.loading.sampler import BalancedSampler, ShuffledSampler, image_seeds
from pib_jax.data.loading.transforms import Cut, Transform
from pib_jax.data.pool import map_ahead
from pib_jax.errors import UserError
from pib_jax.structs import Batch

_CHUNK = 8  # Images per task of the pool.
_BATCHES_AHEAD = 3

Filled = TypeVar("Filled", bound=tuple[Any, ...])


class Plan(NamedTuple):
    """Image i is `np.rot90(pixels[indices[i]], turns[i])`, then mirrored if `flips[i]`."""

    indices: np.ndarray  # int32 [B]
    turns: np.ndarray  # int32 [B]
    flips: np.ndarray  # bool [B]


def _share(batch_size: int, shard: tuple[int, int]) -> range:
    """The positions in a global batch that a shard holds."""
    index, count = shard
    if batch_size < 1 or batch_size % count:
        raise UserError(f"The batch size must be a positive multiple of {count}, not {batch_size}.")
    return range(batch_size)[index * batch_size // count :][: batch_size // count]


def _fill_ahead(
    batches: Iterable[tuple[Filled, Callable[[int], Any]]], rows: int, workers: int
) -> Generator[Filled, None, None]:
    """Sets each row of a batch's first field to `load(row)`. `close()` ends the work early."""
    starts = range(0, rows, _CHUNK)

    def fill(task: tuple[Filled, Callable[[int], Any], int]) -> Filled | None:
        batch, load, start = task
        for row in range(start, min(start + _CHUNK, rows)):
            batch[0][row] = load(row)
        return batch if start == starts[-1] else None

    tasks = ((batch, load, start) for batch, load in batches for start in starts)
    with contextlib.closing(map_ahead(fill, tasks, workers, _BATCHES_AHEAD * len(starts))) as done:
        yield from filter(None, done)


def _blank_batch(labels: np.ndarray, mask: np.ndarray, transform: Transform) -> Batch:
    images = np.empty((len(mask), *transform.input.shape), np.uint8)
    return Batch(images, labels.astype(np.int32), mask)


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
        cache_bytes: int = BASE_BYTES,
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
        self._pixels = shared_cache(source, form, transform.input)

    def batches(self, start_step: int, stop_step: int) -> Generator[Batch, None, None]:
        transform, mask = self.transform, np.ones(len(self._positions), bool)
        return self._augmented(
            range(start_step, stop_step),
            lambda labels: _blank_batch(labels, mask, transform),
            lambda cut, _: transform.finish(cut),
        )

    def cuts(
        self, start_step: int, stop_step: int
    ) -> Generator[tuple[list[Cut], np.ndarray], None, None]:
        """For a device to finish: the cuts and the labels that make up each of `batches`."""
        return self._augmented(
            range(start_step, stop_step),
            lambda labels: (list[Any]([None] * len(labels)), labels),
            lambda cut, image: patches.limit(cut, image, self.transform),
        )

    def _augmented(
        self, steps: range, blank: Callable[[np.ndarray], Filled], finish: Callable[..., Any]
    ) -> Generator[Filled, None, None]:
        def begin(step: int) -> tuple[Filled, Callable[[int], Any]]:
            indices, seeds = self._indices(step), self._seeds(step)

            def load(row: int) -> Any:
                image = self._prepared(int(indices[row]), self.cache_bytes)
                return finish(self.transform.cut(image, np.random.default_rng(seeds[row])), image)

            return blank(self.source.labels[indices]), load

        return _fill_ahead(map(begin, steps), len(self._positions), self.workers)

    def plan(self, step: int) -> Plan:
        """How to make a step's batch from the `resident` pixels."""
        drawn = [(0, False)] * len(self._positions)
        if self.transform.augment != "none":
            generators = map(np.random.default_rng, self._seeds(step))
            drawn = [self.transform.draw_symmetry(rng) for rng in generators]
        turns, flips = np.array(drawn, np.int32).T
        return Plan(self._indices(step), turns.copy(), flips.astype(bool))

    def resident(self) -> np.ndarray | None:
        """All images in one uint8 array, if they fit the cache and none is cropped."""
        shape, cache = (len(self.source), *self.transform.input.shape), self._pixels
        if self.transform.crops or not fits(math.prod(shape), self.cache_bytes):
            return None

        def take(index: int) -> np.ndarray:
            pixels = cache.images.pop(index, None)
            return self._prepared(index, 0) if pixels is None else pixels

        if cache.stack is None:
            ((stack,),) = _fill_ahead(
                [((np.empty(shape, np.uint8),), take)], shape[0], self.workers
            )
            stack.flags.writeable = False
            cache.stack = stack
        return cache.stack

    def _prepared(self, index: int, budget: int) -> np.ndarray:
        return self._pixels.get(self.source, index, self.transform.prepare, budget)

    def _seeds(self, step: int) -> list[Any]:
        return image_seeds(self.seed, step, self._positions)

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
        self.workers, self.cache_bytes = workers, cache_bytes
        self._positions = _share(batch_size, shard)
        form = "centre" if transform.crops else "square"
        self._pixels = shared_cache(source, form, transform.input)

    def __len__(self) -> int:
        return -(-len(self.source) // self.batch_size)

    def __iter__(self) -> Generator[Batch, None, None]:
        source, transform = self.source, self.transform

        def begin(step: int) -> tuple[Batch, Callable[[int], Any]]:
            indices = step * self.batch_size + np.array(self._positions)
            mask = indices < len(source)

            def load(row: int) -> Any:
                index, budget = int(indices[row]), self.cache_bytes
                return (
                    self._pixels.get(source, index, transform.evaluate, budget) if mask[row] else 0
                )

            labels = np.where(mask, source.labels[indices * mask], 0)
            return _blank_batch(labels, mask, transform), load

        return _fill_ahead(map(begin, range(len(self))), len(self._positions), self.workers)
