"""What a Python caller may give as data, as images or as a path.

Wherever a call takes images, it takes one of these, or a list or generator of them:

- A file's path, its bytes, or a PIL image.
- A folder's path, for every image in it and below it, in the order of their paths.
- An array `[height, width]` or `[height, width, channels]`, with 1 to 4 channels.
- An array `[images, height, width]` or `[images, height, width, channels]`.

Arrays hold uint8 values in RGB order, so reverse the channels of OpenCV's. Shapes such as `(3, 64,
64)` and `(10, 784)` are refused, since they are usually channels first or flattened. Put such an
image in a list if you do mean it.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from pib_jax.data.cache import file_stamp
from pib_jax.data.dataset import Listing
from pib_jax.data.images import ImageLike, snapshot
from pib_jax.data.readers.arrays import read_arrays, require_order
from pib_jax.data.readers.tree import find_images
from pib_jax.errors import UserError
from pib_jax.storage import local_path

PathLike: TypeAlias = str | os.PathLike[str]
Images: TypeAlias = ImageLike | Iterable[ImageLike]
"""A path, a folder, a file's bytes, a PIL image or a uint8 array; many of those; or a batch."""

# One array of pixels that is longer than this, for its width, is more likely rows of flat images.
_MOST_ELONGATED = 4


def given_path(path: str | os.PathLike[str]) -> Path:
    return local_path(_filled(path))


def _filled(path: str | os.PathLike[str]) -> str:
    if not os.fspath(path):
        raise UserError("A path is empty. For the current folder, give '.'.")
    return os.fspath(path)


def source_or_listing(
    data: Any, labels: Any, groups: Any = None
) -> tuple[str | None, Listing | None]:
    """A source's name, or a listing of images in memory."""
    if labels is None and isinstance(data, tuple) and len(data) == 2:
        data, labels = data
    if labels is not None:
        require_order("images", data)
        return None, read_arrays(each_image(data), labels, groups)
    if groups is not None:
        raise UserError(
            "A list of groups goes with images and their labels. For the data at a path, give "
            "group= the name of a column, or a pattern."
        )
    if data is None or isinstance(data, str | os.PathLike):
        return None if data is None else _filled(data), None
    raise UserError("Give a path, or images together with their labels: (images, labels).")


def require_paths(listing: Listing) -> None:
    """For `data.group`, which would otherwise be matched against names such as `image[7]`."""
    if any(listing.images.stamp(row) is None for row in range(len(listing.images))):
        raise UserError(
            "A pattern finds groups in the images' paths, and some of these have none. Give "
            "groups= a list, with a value for each image."
        )


def each_image(images: Any) -> Sequence[ImageLike] | np.ndarray:
    """One image, a folder, a batch, or an iterable of images and folders."""
    if isinstance(images := _unbuffered(images), str | os.PathLike):
        return list(find_images([given_path(images)]))
    if isinstance(images, Image.Image | bytes):
        return [images]
    if hasattr(images, "shape") and (array := np.asarray(images)).dtype.kind not in "OUS":
        if array.ndim == 3 and len(array) == 3 and array.shape[2] > 4:
            raise UserError(
                f"An array of shape {array.shape} could be one image with its channels first, or "
                "three grey ones. Move the channels last, or give a list of images."
            )
        if array.ndim == 2 and max(array.shape) > _MOST_ELONGATED * min(array.shape):
            raise UserError(
                f"An array of shape {array.shape} looks like rows of flattened images. Reshape it "
                "to [images, height, width]; or, if it is one grey image, put it in a list."
            )
        # Three axes are one colour image if the last could be channels, and else grey images.
        return array[None] if array.ndim < 3 or (array.ndim == 3 and array.shape[2] <= 4) else array
    parts = (
        each_image(one) if isinstance(one, str | os.PathLike) else [one] for one in items(images)
    )
    return [image for part in parts for image in part]


def items(images: Any) -> list[Any]:
    """Of an iterable. One that makes them as it goes may reuse its buffer, so each is copied."""
    if isinstance(images, Mapping) or not isinstance(images, Iterable):
        raise UserError(
            f"Images are paths, bytes, PIL images or arrays, not {type(images).__name__}."
        )
    if isinstance(images, list | tuple | np.ndarray):
        return list(map(_unbuffered, images))
    found = []
    stamps: dict[Path, str | None] = {}
    for one in map(_unbuffered, images):
        if isinstance(one, str | os.PathLike):
            stamp = file_stamp(path := given_path(one))
            if stamps.setdefault(path, stamp) != stamp:
                raise UserError(f"{one} was written again before it was read. Yield its bytes.")
        found.append(one if isinstance(one, os.PathLike) else snapshot(one))
    return found


def _unbuffered(image: Any) -> Any:
    """A flat buffer holds a file, and a shaped one holds pixels."""
    if isinstance(image, bytearray | memoryview):
        return bytes(image) if memoryview(image).ndim == 1 else np.asarray(image)
    return image
