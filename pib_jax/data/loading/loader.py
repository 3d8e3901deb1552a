"""Batches for training and evaluation, decoded ahead of their use."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pib_jax.data.dataset import Source
from pib_jax.data.loading import patches
from pib_jax.data.loading.cache import BASE_BYTES, fits, shared_cache
from pib_jax.data.loading.sampler import BalancedSampler, ShuffledSampler, image_rng, image_seeds
from pib_jax.data.loading.transforms import Cut, Transform
from pib_jax.data.pool import map_ahead
from pib_jax.errors import UserError
from pib_jax.structs import Batch

_CHUNK = 8  # Images per task of the pool.
_BATCHES_AHEAD = 3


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
        self._pixels = shared_cache(source, form, transform.size)

    def batches(self, start_step: int, stop_step: int) -> Generator[Batch, None, None]:
        """The batches of these steps. `close()` ends the background work early."""

        def blank(step: int) -> tuple[int, np.ndarray, Batch]:
            indices = self._indices(step)
            mask = np.ones(len(indices), bool)
            return step, indices, _blank_batch(self.source.labels[indices], mask, size)

        def load(step: int, position: int, index: int) -> np.ndarray:
            return self.transform.randomise(
                self._prepared(index), image_rng(self.seed, step, position)
            )

        size, steps = self.transform.size, range(start_step, stop_step)
        return _fill_ahead(map(blank, steps), self._positions, load, self.workers)

    def cuts(
        self, start_step: int, stop_step: int
    ) -> Generator[tuple[list[Cut], np.ndarray], None, None]:
        """For a device to finish: the cuts and the labels that make up each of `batches`."""
        transform, chunks = self.transform, _chunks(self._positions)

        def tasks() -> Generator[tuple[np.ndarray, list[Any], slice], None, None]:
            for step in range(start_step, stop_step):
                indices, seeds = self._indices(step), image_seeds(self.seed, step, self._positions)
                yield from ((indices, seeds, chunk) for chunk in chunks)

        def cut(task: tuple[np.ndarray, list[Any], slice]) -> tuple[np.ndarray, list[Cut]]:
            indices, seeds, chunk = task
            images = map(self._prepared, indices[chunk].tolist())
            return indices, [
                patches.limit(transform.cut(image, np.random.default_rng(seed)), image, transform)
                for image, seed in zip(images, seeds[chunk], strict=True)
            ]

        ahead = _BATCHES_AHEAD * len(chunks)
        with contextlib.closing(map_ahead(cut, tasks(), self.workers, ahead)) as done:
            while parts := list(itertools.islice(done, len(chunks))):
                yield [cut for _, cuts in parts for cut in cuts], self.source.labels[parts[0][0]]

    def plan(self, step: int) -> Plan:
        """How to make a step's batch from the `resident` pixels."""
        drawn = [(0, False)] * len(self._positions)
        if self.transform.augment != "none":
            seeds: list[Any] = image_seeds(self.seed, step, self._positions)
            drawn = [self.transform.draw_symmetry(np.random.default_rng(seed)) for seed in seeds]
        turns, flips = np.array(drawn, np.int32).T
        return Plan(self._indices(step), turns.copy(), flips.astype(bool))

    def resident(self) -> np.ndarray | None:
        """All images as uint8 [n, size, size, 3], if they fit the cache and none is cropped."""
        count, size, cache = len(self.source), self.transform.size, self._pixels
        if self.transform.crops or not fits(count * size * size * 3, self.cache_bytes):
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

    def _prepared(self, index: int) -> np.ndarray:
        return self._pixels.get(self.source, index, self.transform.prepare, self.cache_bytes)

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
        self._pixels = shared_cache(source, form, transform.size)

    def __len__(self) -> int:
        return -(-len(self.source) // self.batch_size)

    def __iter__(self) -> Generator[Batch, None, None]:
        def blank(step: int) -> tuple[int, np.ndarray, Batch]:
            indices = step * self.batch_size + np.array(self._positions)
            mask = indices < len(self.source)
            labels = np.where(mask, self.source.labels[indices * mask], 0)
            return step, indices, _blank_batch(labels, mask, self.transform.size)

        def load(step: int, position: int, index: int) -> np.ndarray:
            return self._pixels.get(self.source, index, self.transform.evaluate, self.cache_bytes)

        return _fill_ahead(map(blank, range(len(self))), self._positions, load, self.workers)
