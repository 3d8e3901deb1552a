"""Synthetic tasks like VTAB's Structured ones: triangles among discs and squares.

Python's own generator and whole-number geometry give the same pixels on every machine.
"""

import functools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pib_jax.data.dataset import ArraySource, Listing

_SIDE, _OVERSAMPLING = 64, 2
_GAP = 0.03  # Of the side: two pixels.
_SPLITS = ["train"] * 800 + ["val"] * 200 + ["test"] * 2000
_TRIANGLE = (0, 155, 205)  # Corners on a circle, in degrees from the tip.
_DISTRACTORS = ((0, 90, 180, 270), tuple(range(0, 360, 20)))


class Shape(NamedTuple):
    """Lengths are shares of the image's side, and y points down."""

    corners: tuple[int, ...]
    x: float
    y: float
    radius: float
    heading: float  # Degrees, anticlockwise from the right.


def _scatter(
    rng: random.Random, scene: list[Shape], corners: tuple[int, ...], radius: float
) -> list[Shape]:
    """The scene with one more shape, which touches no other; unchanged if there is no room."""
    for _ in range(100):
        x, y = (rng.uniform(radius, 1 - radius) for _ in range(2))
        if all(math.hypot(x - o.x, y - o.y) > radius + o.radius + _GAP for o in scene):
            return [*scene, Shape(corners, x, y, radius, rng.uniform(0, 360))]
    return scene


def _angle(rng: random.Random, label: int) -> list[Shape]:
    (triangle,) = _scatter(rng, [], _TRIANGLE, rng.uniform(0.2, 0.3))
    return [triangle._replace(heading=45 * label + rng.uniform(-10, 10))]


def _position(rng: random.Random, label: int) -> list[Shape]:
    x, y = (0.14 + 0.24 * (cell + rng.uniform(0.1, 0.9)) for cell in (label % 3, label // 3))
    return [Shape(_TRIANGLE, x, y, rng.uniform(0.12, 0.16), rng.uniform(0, 360))]


def _count(rng: random.Random, label: int) -> list[Shape]:
    scene: list[Shape] = []
    while len(scene) <= label:
        fuller = _scatter(rng, scene, _TRIANGLE, rng.uniform(0.1, 0.14))
        scene = fuller if len(fuller) > len(scene) else []  # No room was left, so start again.
    return scene


TASKS: dict[str, tuple[tuple[str, ...], Callable[[random.Random, int], list[Shape]]]] = {
    "synthetic/angle": (tuple(f"{degrees:03} degrees" for degrees in range(0, 360, 45)), _angle),
    "synthetic/position": (
        tuple(f"row {row}, column {column}" for row in "123" for column in "123"),
        _position,
    ),
    "synthetic/count": (tuple("123456"), _count),
}
"""The classes, and what places the triangles of a class."""


@functools.cache
def read_synthetic(name: str) -> Listing:
    """800 training, 200 validation and 2,000 test images of 64 by 64 pixels."""
    classes, triangles = TASKS[name]
    labels = [index % len(classes) for index in range(len(_SPLITS))]
    rng, images = random.Random(list(TASKS).index(name)), []
    for label in labels:
        scene = triangles(rng, label)
        for _ in range(int(rng.uniform(2, 6))):
            corners = _DISTRACTORS[rng.random() < 0.5]
            scene = _scatter(rng, scene, corners, rng.uniform(0.07, 0.14))
        images.append(_paint(rng, scene))
    source = ArraySource(np.stack(images), labels, name)
    return Listing(name, classes, "synthetic", source, source.table(_SPLITS))


def _paint(rng: random.Random, scene: list[Shape]) -> np.ndarray:
    """Bright shapes on a dark ground. No colour says anything about the class."""

    def colour(low: int, high: int) -> list[int]:
        return [int(rng.uniform(low, high)) for _ in range(3)]

    side = _SIDE * _OVERSAMPLING
    canvas = np.empty((side, side, 3), np.uint16)
    canvas[:] = colour(0, 70)
    for shape in scene:
        turns = np.radians(shape.heading + np.array(shape.corners))
        x = np.rint(side * (shape.x + shape.radius * np.cos(turns))).astype(int).clip(0, side - 1)
        y = np.rint(side * (shape.y - shape.radius * np.sin(turns))).astype(int).clip(0, side - 1)
        box = np.s_[y.min() : y.max() + 1, x.min() : x.max() + 1]
        rows, columns = (axis[..., None] for axis in np.ogrid[box])
        # The shape is convex, so a point is inside when it lies left of every edge.
        left = (columns - x) * (np.roll(y, -1) - y) >= (rows - y) * (np.roll(x, -1) - x)
        canvas[box][left.all(axis=-1)] = colour(100, 256)
    steps = range(_OVERSAMPLING)
    total = sum(canvas[i::_OVERSAMPLING, j::_OVERSAMPLING] for i in steps for j in steps)
    return np.asarray(total // _OVERSAMPLING**2, np.uint8)
