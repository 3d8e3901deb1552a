"""Batches for training and evaluation, decoded ahead of their use."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pib_jax.data.dataset import Part, Source
from pib_jax.data.loading import patches
from pib_jax.data.loading.cache import BASE_BYTES, PixelCache, fits, shared_cache
from pib_jax.data.loading.sampler import BalancedSampler, ShuffledSampler, first_draws, image_seeds
from pib_jax.data.loading.transforms import Cut, Transform
from pib_jax.data.pool import map_ahead
from pib_jax.errors import UserError
from pib_jax.structs import Batch

_CHUNK = 8  # Images per task of the pool.
_BATCHES_AHEAD = 3

Filled = TypeVar("Filled", bound=tuple[Any, ...])


class Plan(NamedTuple):
    """An image is `np.rot90(pixels[index], turns)`, and is then mirrored where `flips`."""

    indices: np.ndarray  # int32 [steps, B]
    turns: np.ndarray  # int32 [steps, B]
    flips: np.ndarray  # bool [steps, B]


@dataclasses.dataclass(eq=False)
class _Loader:
    source: Source
    transform: Transform
    _: dataclasses.KW_ONLY
    batch_size: int
    shard: tuple[int, int] = (0, 1)  # Which share of each batch to load, and of how many.
    workers: int = 0
    cache_bytes: int = 0

    def __post_init__(self) -> None:
        size, (index, count) = self.batch_size, self.shard
        if size < 1 or size % count:
            raise UserError(f"The batch size must be a positive multiple of {count}, not {size}.")
        self._positions = range(index * size // count, (index + 1) * size // count)
        self._whole, self._rows = self.source, np.arange(len(self.source))
        if isinstance(self.source, Part):
            self._whole, self._rows = self.source.source, self.source.indices

    def _cache(self, cropped_form: str) -> PixelCache:
        form = cropped_form if self.transform.crops else "stretched"
        return shared_cache(self._whole, form, self.transform.input)

    def _blank_batch(self, labels: np.ndarray, mask: np.ndarray) -> Batch:
        images = np.empty((len(mask), *self.transform.input.shape), np.uint8)
        return Batch(images, labels, mask)

    def _fill_ahead(
        self, batches: Iterable[tuple[Filled, Callable[[int], Any]]], rows: int = 0
    ) -> Generator[Filled, None, None]:
        """Sets each row of a batch's first field to `load(row)`. `close()` ends the work early."""
        starts = range(0, rows or len(self._positions), _CHUNK)

        def fill(task: tuple[Filled, Callable[[int], Any], int]) -> Filled | None:
            batch, load, start = task
            for row in range(start, min(start + _CHUNK, starts.stop)):
                batch[0][row] = load(row)
            return batch if start == starts[-1] else None

        tasks = ((batch, load, start) for batch, load in batches for start in starts)
        ahead = _BATCHES_AHEAD * len(starts)
        with contextlib.closing(map_ahead(fill, tasks, self.workers, ahead)) as done:
            yield from filter(None, done)


@dataclasses.dataclass(eq=False, kw_only=True)
class TrainLoader(_Loader):
    """Augmented batches. Each depends on the seed and the step, not on workers, cache or shards."""

    seed: int
    balanced: bool
    cache_bytes: int = BASE_BYTES
    truths: np.ndarray | None = None  # What a batch has for labels, if not the source's own.

    def __post_init__(self) -> None:
        if not len(self.source):
            raise UserError("The training split has no images.")
        super().__post_init__()
        self.steps_per_epoch = max(1, len(self.source) // self.batch_size)
        kind = BalancedSampler if self.balanced else ShuffledSampler
        self._sampler = kind(self.source.labels, self.batch_size, self.seed)
        self.labels = self.source.labels if self.truths is None else self.truths
        self._pixels = self._cache(self.transform.augment)

    def batches(self, start_step: int, stop_step: int) -> Generator[Batch, None, None]:
        return self._augmented(
            range(start_step, stop_step),
            lambda labels: self._blank_batch(labels, np.ones(len(labels), bool)),
            lambda cut, _: self.transform.finish(cut),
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
                image = self._prepared(int(self._rows[indices[row]]), self.cache_bytes)
                return finish(self.transform.cut(image, np.random.default_rng(seeds[row])), image)

            return blank(self.labels[indices]), load

        return self._fill_ahead(map(begin, steps))

    def plan(self, steps: range) -> Plan:
        """How to make these steps' batches from the `resident` pixels."""
        drawn = np.zeros((len(steps), len(self._positions)), np.int32)
        if self.transform.augment != "none":
            drawn = first_draws(self.seed, steps, self._positions)
        return Plan(np.stack([*map(self._indices, steps)]), *self.transform.symmetry(drawn))

    def resident(self) -> np.ndarray | None:
        """All images in one uint8 array, if they fit the cache and none is cropped."""
        shape, cache = (len(self._whole), *self.transform.input.shape), self._pixels
        if self.transform.crops or not fits(math.prod(shape), self.cache_bytes):
            return None

        def take(index: int) -> np.ndarray:
            pixels = cache.images.pop(index, None)
            return self._prepared(index, 0) if pixels is None else pixels

        if cache.stack is None:
            ((stack,),) = self._fill_ahead([((np.empty(shape, np.uint8),), take)], shape[0])
            stack.flags.writeable = False
            cache.stack = stack
        return cache.stack if self._whole is self.source else cache.stack[self._rows]

    def _prepared(self, index: int, budget: int) -> np.ndarray:
        return self._pixels.get(self._whole, index, self.transform.prepare, budget)

    def _seeds(self, step: int) -> list[Any]:
        return image_seeds(self.seed, step, self._positions)

    def _indices(self, step: int) -> np.ndarray:
        return self._sampler(step)[self._positions.start : self._positions.stop]


class EvalLoader(_Loader):
    """Every image once, in order. The last batch is padded with black images, and masked."""

    def __len__(self) -> int:
        return -(-len(self.source) // self.batch_size)

    def __iter__(self) -> Generator[Batch, None, None]:
        source, cache = self.source, self._cache("centre")

        def begin(step: int) -> tuple[Batch, Callable[[int], Any]]:
            indices = step * self.batch_size + np.array(self._positions)
            mask = indices < len(source)

            def load(row: int) -> Any:
                if not mask[row]:
                    return 0
                index = int(self._rows[indices[row]])
                return cache.get(self._whole, index, self.transform.evaluate, self.cache_bytes)

            return self._blank_batch(np.where(mask, source.labels[indices * mask], 0), mask), load

        return self._fill_ahead(map(begin, range(len(self))))
