"""Class probabilities for unlabelled images, streamed through a finished run."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from pib_jax.data.images import ImageError, decode
from pib_jax.data.pool import map_ahead
from pib_jax.structs import Batch
from pib_jax.train.feed import transform_of
from pib_jax.train.restore import TrainedRun


def classify_files(
    run: TrainedRun, paths: list[Path], on_unreadable: Callable[[ImageError], None]
) -> Iterator[tuple[Path, np.ndarray]]:
    """Each readable file, in order, with its probability for each class."""
    transform = transform_of(run.config)
    size = run.engine.batch_size(min(run.config.train.batch_size, len(paths)))

    def load(number: int) -> tuple[int, np.ndarray | ImageError]:
        try:
            return number, transform.evaluate(decode(paths[number]))
        except ImageError as error:
            return number, error

    def readable() -> Iterator[tuple[int, np.ndarray]]:
        for number, pixels in map_ahead(load, range(len(paths)), run.config.data.workers, size):
            if isinstance(pixels, ImageError):
                on_unreadable(pixels)
            else:
                yield number, pixels

    for logits, _, numbers in run.engine.predict(run.trainable, _batches(readable(), size)):
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        for number, row in zip(numbers, weights, strict=True):
            yield paths[number], row / row.sum()


def _batches(images: Iterable[tuple[int, np.ndarray]], size: int) -> Iterator[Batch]:
    """An image's number travels in the label's place."""
    images = iter(images)
    while chunk := list(itertools.islice(images, size)):
        numbers, pixels = zip(*chunk, *chunk[:1] * (size - len(chunk)), strict=True)
        yield Batch(np.stack(pixels), np.array(numbers, np.int32), np.arange(size) < len(chunk))
