"""Pictures with some structure, and the near-copies that cameras and editors make of them."""

import io

import numpy as np
from PIL import Image


def scene(seed, side=64):
    """Blotches of several sizes, unlike those of any other seed."""
    rng = np.random.default_rng(seed)
    layers = (Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)) for n in (6, 12, 28))
    large = [np.asarray(layer.resize((side, side), Image.Resampling.BICUBIC)) for layer in layers]
    return Image.fromarray(np.mean(large, axis=0).astype(np.uint8))


def recompressed(image, rng):
    image.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(60, 91)))
    return Image.open(file).convert("RGB")


def recropped(image, rng):
    """Keeps 85 to 95% of each side."""
    size = np.array(image.size) * rng.uniform(0.85, 0.95)
    corner = (image.size - size) * rng.random(2)
    box = (*corner, *(corner + size))
    return recompressed(image.resize(image.size, Image.Resampling.BICUBIC, box), rng)


def burst(image, rng):
    """The camera moves by up to 4% of a side, and the exposure changes."""
    width, height = image.size
    most = round(0.04 * min(image.size))
    x, y = most + rng.integers(-most, most + 1, 2)
    padded = np.pad(np.asarray(image), ((most, most), (most, most), (0, 0)), "reflect")
    exposed = padded[y : y + height, x : x + width] * rng.uniform(0.93, 1.07)
    return recompressed(Image.fromarray(exposed.clip(0, 255).astype(np.uint8)), rng)


def resized(image, rng):
    return recompressed(image.resize([round(0.75 * side) for side in image.size]), rng)


KINDS = (recompressed, recropped, burst, resized)


def write_bursts(root, scenes=24, shots=3):
    """Class folders in which `7_2.png` is the third shot of scene 7."""
    rng = np.random.default_rng(0)
    for number in range(scenes):
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        for shot in range(shots):
            burst(scene(number), rng).save(folder / f"{number}_{shot}.png")
    return root
