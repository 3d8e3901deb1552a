"""Small distinct images, and folders of them."""

import io
import zlib

import numpy as np
from PIL import Image

from pib_jax.data.table import new_table


def noise(seed, width=8, height=8):
    seed = zlib.crc32(str(seed).encode())
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def write_image(path, seed=None, **size):
    """The pixels depend on `seed`, or else on the last three parts of the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(path.parts[-3:] if seed is None else seed, **size)).save(path)
    return path


def write_classes(root, counts):
    """`counts` maps a folder, such as `train/cat`, to its number of images."""
    for folder, count in counts.items():
        for number in range(count):
            write_image(root / folder / f"{number}.png", f"{folder}/{number}")
    return root


def splits_of(listing):
    """The images of each split that a reader was given."""
    given = listing.table["given_split"]
    return {s: listing.source(listing.table[given == s]) for s in dict.fromkeys(given.tolist())}


def contents(listing, split):
    """The path below the listing's root, and the class name, of each image of a split."""
    source = splits_of(listing)[split]
    prefix = f"{listing.root}/" if hasattr(listing, "root") else ""
    return [
        (source.name(i).removeprefix(prefix), listing.classes[source.labels[i]])
        for i in range(len(source))
    ]


def names(source):
    return [source.name(index) for index in range(len(source))]


def pixels(source):
    return [source[index][0].tobytes() for index in range(len(source))]


def table_of(labels, groups):
    """Of distinct images."""
    numbers = [str(number) for number in range(len(labels))]
    return new_table(numbers, label=labels, group=groups, digest=numbers)
