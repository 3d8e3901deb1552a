"""What a Python caller may give as data or as images."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from pib_jax.data.dataset import Listing
from pib_jax.data.images import ImageLike
from pib_jax.data.readers.arrays import read_arrays
from pib_jax.data.readers.tree import find_images
from pib_jax.errors import UserError
from pib_jax.storage import local_path

# One array of pixels that is longer than this, for its width, is more likely rows of flat images.
_MOST_ELONGATED = 4


def source_or_listing(data: Any, labels: Any) -> tuple[str | None, Listing | None]:
    """A source's name, or a listing of images in memory."""
    if labels is None and isinstance(data, tuple) and len(data) == 2:
        data, labels = data
    if labels is not None:
        return None, read_arrays(each_image(data), labels)
    if data is None or isinstance(data, str | os.PathLike):
        return None if data is None else os.fspath(data), None
    raise UserError("Give a path, or images together with their labels: (images, labels).")


def each_image(images: Any) -> Sequence[ImageLike] | np.ndarray:
    if isinstance(images, str | os.PathLike):
        return list(find_images([local_path(images)]))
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
    if isinstance(images, Mapping) or not isinstance(images, Iterable):
        raise UserError(
            f"Images are paths, bytes, PIL images or arrays, not {type(images).__name__}."
        )
    parts = (each_image(one) if isinstance(one, str | os.PathLike) else [one] for one in images)
    return [image for part in parts for image in part]
