"""Whether heat maps find a pasted traffic sign that alone decides an image's class.

python launch/benchmarks/measure_heat.py SIGNS BACKGROUNDS WORKDIR

SIGNS holds GTSRB as list files, and BACKGROUNDS holds CIFAR-100 in the same form.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import pib_jax

SIZE, SIGN, PATCH, HIDDEN = 112, 28, 14, 6
CLASSES = {"stop": 14, "no entry": 17, "ahead only": 35}


def listed(folder: Path, name: str) -> list[tuple[Path, int]]:
    rows = map(str.split, (folder / name).read_text().splitlines())
    return [(folder / path, int(label)) for path, label in rows]


def resized(path: Path, side: int) -> np.ndarray:
    return np.array(Image.open(path).convert("RGB").resize((side, side), Image.Resampling.BICUBIC))


def scenes(
    signs: list[tuple[Path, int]], backgrounds: Iterator[Path], each: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, str, np.ndarray]]:
    """Pixels, the class, and the sign's top left corner."""
    for name, number in CLASSES.items():
        for sign in rng.choice([path for path, label in signs if label == number], each):
            image, (y, x) = resized(next(backgrounds), SIZE), rng.integers(SIZE - SIGN, size=2)
            image[y : y + SIGN, x : x + SIGN] = resized(sign, SIGN)
            yield image, name, np.array([y, x])


def without(image: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """These patches take the image's mean colour."""
    side = SIZE // PATCH
    grid = np.isin(np.arange(side**2), patches).reshape(side, side, 1)
    return np.where(grid.repeat(PATCH, 0).repeat(PATCH, 1), np.uint8(image.mean((0, 1))), image)


if __name__ == "__main__":
    signs, photos, workdir = map(Path, sys.argv[1:])
    rng, backgrounds = np.random.default_rng(1), (path for path, _ in listed(photos, "test.txt"))
    train = scenes(listed(signs, "test.txt"), backgrounds, 250, rng)
    images, labels, _ = zip(*train, strict=True)
    settings = {"backbone": "dinov2_s14", "image_size": SIZE, "epochs": 5, "augment": "none"}
    quick = {"test_fraction": 0, "probe": False, "report": False}
    model = pib_jax.fit(images, labels, workdir=workdir, **settings, **quick)

    test = scenes(listed(signs, "train800val200.txt"), backgrounds, 50, rng)
    images, labels, corners = zip(*test, strict=True)
    found, side = model.explain(images), SIZE // PATCH
    peaks = np.array([np.unravel_index(one.heat.argmax(), one.heat.shape) for one in found])
    hits = ((peaks >= corners) & (peaks < np.add(corners, SIGN))).all(axis=1)
    right = np.array([one.label for one in found]) == labels
    print(f"{right.mean():.1%} of {len(found)} are right. Peaks on the sign: {hits.mean():.1%}.")
    heat = [one.heat.reshape(side, PATCH, side, PATCH).mean((1, 3)).ravel() for one in found]
    choices = {
        "no": [[] for _ in found],
        "the hottest": [np.argsort(-row)[:HIDDEN] for row in heat],
        "random": [rng.permutation(side**2)[:HIDDEN] for _ in found],
    }
    for name, patches in choices.items():
        after = model.classify(list(map(without, images, patches)))
        left = [now.probabilities[one.label] for now, one in zip(after, found, strict=True)]
        print(f"With {name} patches hidden, the mean confidence is {np.mean(left):.3f}.")
