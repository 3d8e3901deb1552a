"""Logits and features of unlabelled images, streamed through a finished run."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pib_jax.data.images import ImageError, ImageLike, as_image
from pib_jax.data.pool import map_ahead
from pib_jax.structs import Batch
from pib_jax.train.feed import transform_of
from pib_jax.train.restore import TrainedRun
from pib_jax.train.scores import probabilities


class Classified(NamedTuple):
    number: int  # The image's place among those given.
    probabilities: np.ndarray  # Calibrated.
    features: np.ndarray


def classify(
    run: TrainedRun,
    images: Sequence[ImageLike] | np.ndarray,
    on_unreadable: Callable[[int, ImageError], None],
) -> Iterator[Classified]:
    """Each readable image, in order."""
    transform = transform_of(run.config)
    # Powers of two keep the number of compiled shapes small, whatever counts a server is sent.
    fitting = 1 << max(len(images) - 1, 0).bit_length()
    size = run.engine.batch_size(min(run.config.train.batch_size, fitting))

    def load(number: int) -> tuple[int, np.ndarray | ImageError]:
        try:
            return number, transform.evaluate(as_image(images[number]))
        except ImageError as error:
            return number, error

    def readable() -> Iterator[tuple[int, np.ndarray]]:
        for number, pixels in map_ahead(load, range(len(images)), run.config.data.workers, size):
            if isinstance(pixels, ImageError):
                on_unreadable(number, pixels)
            else:
                yield number, pixels

    for logits, features, numbers in run.engine.predict(run.trainable, _batches(readable(), size)):
        yield from map(Classified, numbers, probabilities(logits, run.temperature), features)


def _batches(images: Iterable[tuple[int, np.ndarray]], size: int) -> Iterator[Batch]:
    """An image's number travels in the label's place."""
    images = iter(images)
    while chunk := list(itertools.islice(images, size)):
        numbers, pixels = zip(*chunk, *chunk[:1] * (size - len(chunk)), strict=True)
        yield Batch(np.stack(pixels), np.array(numbers, np.int32), np.arange(size) < len(chunk))
