"""From any of Pillow's modes to the 8-bit sRGB that a viewer shows.

An export carries a copy of this file's code, so it imports nothing from pib_jax.
"""

import functools
import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageCms

BACKGROUND = (255, 255, 255)
"""What shows through transparent pixels."""
FULL_SIZE = 1 << 26
"""An image of more pixels is shrunk, a strip at a time, so that it is never in memory twice."""

_STRIP = 1 << 22  # Pixels.
_STRAY = 8  # In spans of the other values.
_SAME_COLOUR = 2  # Of 255. The many profiles of sRGB differ by their rounding.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLES, _EXTRA_SAMPLES = 258, 262, 277, 338  # TIFF tags.
_Box = tuple[int, int, int, int]


class DecodeError(OSError, ValueError):
    """Says why the bytes or values are no usable image."""

    def __init__(self, cause: str, deep_values: tuple[float, float] | None = None) -> None:
        super().__init__(cause)
        self.deep_values = deep_values  # The least and greatest, if it only lacks a range.


def has_further_bands(image: Image.Image) -> bool:
    """Whether a TIFF has more than colour and a declared transparency, such as infrared."""
    tags = _tags(image)
    colours = 1 if tags.get(_PHOTOMETRIC) in (0, 1, 3) else 4 if image.mode == "CMYK" else 3
    return tags.get(_SAMPLES, 1) > colours and tags.get(_EXTRA_SAMPLES) not in ((1,), (2,))


def to_rgb(
    image: Image.Image, pixel_range: Sequence[float] = (), low: Image.Image | None = None
) -> Image.Image:
    """The colours on white, before any RGB or grey profile. `low` has deep colour's low bytes."""
    if not image.width or not image.height:
        raise DecodeError(f"it has no pixels, being {image.width} by {image.height}")
    about: dict[str, Any] = {}
    part: Callable[[_Box], Image.Image] = functools.partial(_part, image)
    if low or image.mode.startswith("I") or image.mode == "F":
        part, about["deep_values"] = _eight_bits(image, low, pixel_range)
    if _is_hidden_by_mistake(image):
        about["dropped"] = "alpha"
    opaque = "dropped" in about or (has_further_bands(image) and _EXTRA_SAMPLES not in _tags(image))
    if (factor := _shrinks_by(image)) == 1:
        result = _flattened(part((0, 0, *image.size)), opaque)
    else:
        result = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
        for box in _strips(image):
            result.paste(_flattened(part(box), opaque).reduce(factor), (0, box[1] // factor))
        about["full_size"] = image.size
    if result is not image or low:
        result.info = {k: v for k, v in image.info.items() if k != "transparency"} | about
    return result


def _tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _shrinks_by(image: Image.Image) -> int:
    return math.ceil(math.sqrt(image.width * image.height / FULL_SIZE))


def _strips(image: Image.Image) -> Iterator[_Box]:
    rows = math.ceil(_STRIP / image.width / (factor := _shrinks_by(image))) * factor
    for top in range(0, image.height, rows):
        yield 0, top, image.width, min(top + rows, image.height)


def _part(image: Image.Image, box: _Box) -> Image.Image:
    return image if box == (0, 0, *image.size) else image.crop(box)


def _is_hidden_by_mistake(image: Image.Image) -> bool:
    """A wholly transparent picture is its writer's slip. One of a single colour is a blank."""
    if image.mode not in ("RGBA", "LA") or image.getbbox():
        return False
    return image.getcolors(1) is None


def _flattened(image: Image.Image, opaque: bool) -> Image.Image:
    if image.mode == "CMYK" and (transform := _to_screen(image.info.get("icc_profile"), "CMYK")):
        return transform.point(image)
    if image.has_transparency_data and not opaque:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(
    image: Image.Image, low: Image.Image | None, pixel_range: Sequence[float]
) -> tuple[Callable[[_Box], Image.Image], tuple[float, float]]:
    """Scales by the bit depth, where Pillow clips grey to white. Also gives the extremes."""

    def values(box: _Box) -> np.ndarray:
        found = np.asarray(_part(image, box))
        if low:
            return found[..., :3].astype(np.uint16) << 8 | np.asarray(_part(low, box))[..., :3]
        return found

    def scaled(box: _Box) -> Image.Image:
        deep = values(box)
        levels = (deep.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
        pixels = np.rint(levels.clip(0, 255)).astype(np.uint8)
        if _tags(image).get(_PHOTOMETRIC) == 0:  # Zero is white.
            pixels = 255 - pixels
        if (clear := image.info.get("transparency")) is not None:
            pixels[np.atleast_3d(deep == clear).all(2)] = BACKGROUND[0]
        result = Image.fromarray(pixels)
        if image.mode == "RGBA":
            result.putalpha(_part(image, box).getchannel("A"))
        return result

    top = 1 if image.mode == "F" else 4095 if _tags(image).get(_BITS_PER_SAMPLE) == (12,) else 65535
    black, white = pixel_range or (0, top)
    ends = np.array([(one.min(), one.max()) for one in map(values, _strips(image))], float)
    least, most = float(ends.min()), float(ends.max())
    if math.isnan(least):
        raise DecodeError("some of its values are NaN")
    extremes = _without_strays(map(values, _strips(image)), least, most)
    if not pixel_range and (least < 0 or most > top):
        cause = f"its values run from {least:g} to {most:g}, outside 0 to {top}"
        raise DecodeError(f"{cause}; give black and white as data.pixel_range", extremes)
    # Over the whole range, the high bytes of a colour are its eight bits.
    return functools.partial(_part, image) if low and not pixel_range else scaled, extremes


def _without_strays(strips: Iterable[np.ndarray], least: float, most: float) -> tuple[float, float]:
    """A stuck pixel, or the value that means "no data", lies far from all the others."""
    inner = (one[(one > least) & (one < most)] for one in strips)
    ends = [float(end) for one in inner if one.size for end in (one.min(), one.max())]
    if len(set(ends)) < 2:
        return least, most
    low, high = min(ends), max(ends)
    reach = _STRAY * (high - low)
    return low if least < low - reach else least, high if most > high + reach else most


def in_srgb(image: Image.Image) -> Image.Image:
    """Applies an RGB image's profile. The result's `info` keeps the image as `unconverted`."""
    profile = image.info.get("icc_profile")
    grey = isinstance(profile, bytes) and profile[16:20] == b"GRAY"
    if not (transform := _to_screen(profile, "L" if grey else "RGB")):
        return image
    source = image.getchannel(0) if grey else image
    if grey and ImageChops.difference(source.convert("RGB"), image).getbbox():
        return image
    result = transform.point(source)
    result.info = image.info | {"icc_profile": None, "unconverted": image}
    return result


@functools.lru_cache(64)
def _to_screen(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that changes nothing. Viewers ignore one that is broken or unfit."""
    if not isinstance(profile, bytes):
        return None
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    samples = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.point(samples), int) - np.asarray(samples.convert("RGB"))
    return transform if np.abs(change).max() > _SAME_COLOUR else None
