"""Why an image got its label: a heat map and the nearest training images, and their pictures."""

import dataclasses
import functools
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from pib_jax.data.checks.scan import content_of
from pib_jax.data.dataset import ArraySource, Dataset, InRange, Source, StoredSource
from pib_jax.errors import UserError
from pib_jax.pages import html
from pib_jax.store.thresholds import FeatureBank

_THUMBNAIL, _PICTURE = 192, 448
_GLOW = np.array([255, 214, 10])


class Neighbour(NamedTuple):
    path: str
    label: str
    distance: float  # Cosine, between features.


@dataclasses.dataclass(frozen=True)
class Explanation:
    path: str | None  # None for an image in memory.
    label: Any  # As `Model.predict` gives it,
    text: str  # and as a table does.
    confidence: float
    foreign: bool | None
    explained: str  # The class, label or number that the heat map is for,
    probability: float  # and its probability. A number's is NaN.
    pixels: np.ndarray = dataclasses.field(repr=False)  # uint8, as the model saw them.
    heat: np.ndarray = dataclasses.field(repr=False)  # [height, width], from 0 to 1.
    nearest: tuple[Neighbour, ...]

    def picture(self, side: int = _PICTURE) -> Image.Image:
        """The image, dimmed where it is cold and glowing where it is hot. `side` is the longer."""
        width, height = (max(side * n // max(self.heat.shape), 1) for n in self.heat.shape[::-1])
        size, smooth = (width, height), Image.Resampling.BICUBIC
        grey = np.asarray(Image.fromarray(self.pixels).convert("L").resize(size, smooth))[..., None]
        heat = np.asarray(Image.fromarray(self.heat).resize(size, smooth)).clip(0, 1)[..., None]
        glow = 0.7 * heat**2
        dimmed = (1 - glow) * grey * (0.45 + 0.3 * heat)
        return Image.fromarray((dimmed + glow * _GLOW).astype("u1"))


Pictures = Callable[[str], Image.Image | None]
"""A training image by its name, or None if it is no longer at hand."""


def training_pictures(
    bank: FeatureBank | None, pixel_range: Sequence[float], open_data: Callable[[], Dataset]
) -> Pictures:
    """Finds the bank's images by their content: where they were, or else in the run's data."""
    digests = dict(zip(bank.names.tolist(), bank.contents.tolist(), strict=True)) if bank else {}

    @functools.cache
    def own_data() -> Dataset | None:
        try:
            return open_data()
        except UserError:
            return None

    def find(name: str) -> Image.Image | None:
        file: StoredSource = ArraySource([name], [0])
        file = InRange(file, pixel_range) if pixel_range else file
        if content_of(file, 0) == digests[name]:
            return file[0][0]
        if data := own_data():
            for split, contents in data.contents.items():
                for row in np.flatnonzero(contents == digests[name]).tolist():
                    return data.splits[split][row][0]
        return None

    return find


def short_name(name: str) -> str:
    return "/".join(Path(name).parts[-2:])


def _tile(image: Image.Image | None, name: str, *caption: str) -> str:
    lines = [html.tag("div", line) for line in caption]
    if image is None:
        return html.tag("figure", html.tag("figcaption", *lines, "This image is not at hand."))
    buffer = io.BytesIO()
    ImageOps.contain(image, (_THUMBNAIL,) * 2).save(buffer, "JPEG", quality=88)
    return html.figure(buffer.getvalue(), short_name(name), *lines, kind="jpeg")


def gallery(source: Source, captions: Mapping[int, Sequence[str]]) -> str:
    """The images of these indices, each above its lines and the end of its path."""
    tiles = (
        _tile(source[index][0], source.name(index), *lines, short_name(source.name(index)))
        for index, lines in captions.items()
    )
    return html.tag("div", *tiles, kind="gallery")


def gallery_row(one: Explanation, pictures: Pictures, caption: Sequence[str], nearest: int) -> str:
    """The image as the model saw it, its heat map, and its nearest training images."""
    tiles = [
        _tile(Image.fromarray(one.pixels), "The image", *caption),
        _tile(one.picture(_THUMBNAIL), "Its heat map", f"Evidence for {one.explained}"),
    ]
    for path, label, distance in one.nearest[:nearest]:
        lines = f"Trained as {label}", f"Distance {distance:.3f}", short_name(path)
        tiles.append(_tile(pictures(path), path, *lines))
    return html.tag("div", *tiles, kind="gallery")
