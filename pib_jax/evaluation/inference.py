"""Logits and features of unlabelled images, streamed through a model."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pib_jax.data.images import ImageError, ImageLike
from pib_jax.data.pool import map_ahead
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine
from pib_jax.evaluation.scores import probabilities
from pib_jax.structs import Batch, Tree


class Classified(NamedTuple):
    number: int  # The image's place among those given.
    probabilities: np.ndarray  # Calibrated.
    features: np.ndarray


def classify(
    engine: Engine,
    loading: Loading,
    trainable: Tree,
    temperature: float,
    images: Sequence[ImageLike] | np.ndarray,
    on_unreadable: Callable[[int, ImageError], None],
) -> Iterator[Classified]:
    """Each readable image, in order."""
    # Powers of two keep the number of compiled shapes small, whatever counts a server is sent.
    fitting = 1 << max(len(images) - 1, 0).bit_length()
    size = engine.devices.round_up(min(loading.batch_size, fitting))

    def load(number: int) -> tuple[int, np.ndarray | ImageError]:
        try:
            return number, loading.transform.read(images[number])
        except ImageError as error:
            return number, error

    def readable() -> Iterator[tuple[int, np.ndarray]]:
        for number, pixels in map_ahead(load, range(len(images)), loading.workers, size):
            if isinstance(pixels, ImageError):
                on_unreadable(number, pixels)
            else:
                yield number, pixels

    for logits, features, numbers in engine.predict(trainable, _batches(readable(), size)):
        yield from map(Classified, numbers, probabilities(logits, temperature), features)


def _batches(images: Iterable[tuple[int, np.ndarray]], size: int) -> Iterator[Batch]:
    """An image's number travels in the label's place."""
    images = iter(images)
    while chunk := list(itertools.islice(images, size)):
        numbers, pixels = zip(*chunk, *chunk[:1] * (size - len(chunk)), strict=True)
        yield Batch(np.stack(pixels), np.array(numbers, np.int32), np.arange(size) < len(chunk))
