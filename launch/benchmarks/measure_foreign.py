"""Compares the foreign mark with a search for the three nearest training images.

python launch/benchmarks/measure_foreign.py OWN OTHER FEATURES.npz

OWN and OTHER are folders with VTAB-style lists. The images are embedded once, into FEATURES.npz.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import pib_jax
from pib_jax.evaluation import centres, foreign, limits
from pib_jax.store.thresholds import FeatureBank

OWN = {"train800": 800, "val200": 200, "test": 700}
OTHERS, DRAWS = 400, 20


def listed(folder: str, split: str, count: int) -> tuple[list[Path], list[int]]:
    rows = [line.split() for line in Path(folder, f"{split}.txt").read_text().splitlines()[:count]]
    return [Path(folder, name) for name, _ in rows], [int(label) for _, label in rows]


def embed(own: str, other: str) -> dict[str, np.ndarray]:
    parts = [listed(own, split, count) for split, count in OWN.items()]
    paths, labels = ([x for part in column for x in part] for column in zip(*parts, strict=True))
    rng, found = np.random.default_rng(0), {"labels": np.array(labels)}
    shades = [(shade, noise) for noise in (0, 2, 5, 10) for shade in (0, 30, 100, 128, 200, 255)]
    frames = [np.uint8((shade + rng.normal(0, n, (64, 64, 3))).clip(0, 255)) for shade, n in shades]
    sets = {"own": paths, "other": listed(other, "test", OTHERS)[0], "frames": frames}
    with tempfile.TemporaryDirectory() as run:
        bare = {"backbone": "dinov2_s14", "image_size": 112, "precision": "float32"}
        model = pib_jax.fit(paths[:40], labels[:40], workdir=run, probe_only=True, **bare)
        for name, images in sets.items():
            pixels = model.preprocess(images)
            found[name], found[f"{name}_contrast"] = model.embed(pixels), foreign.contrast(pixels)
    return found


def marks(data: dict[str, np.ndarray], train: np.ndarray, val: np.ndarray) -> list[dict]:
    """By the summary, and by the nearest images: whether each image of each set is foreign."""
    known, labels, groups = centres.unit(data["own"][train]), data["labels"][train], train
    bank = centres.summarised(FeatureBank(np.float16(known), labels, train, train, 0), groups)
    least = np.quantile(data["own_contrast"][train], 0.02, method="higher") / 2

    def ours(features: np.ndarray) -> np.ndarray:
        return centres.distances(bank.summary, features)

    def nearest(features: np.ndarray) -> np.ndarray:
        return 1 - np.sort(centres.unit(features) @ known.T)[:, -3:].mean(axis=1)

    first, second = (limits.Sample(far(data["own"][val]), None) for far in (ours, nearest))
    limit = limits.choose(first, limits.of_training(bank, groups), 0.05, False, None)["distance"]
    names = "own", "other", "frames"
    return [
        {name: (far(data[name]) > at) | (data[f"{name}_contrast"] < least) for name in names}
        for far, at in ((ours, limit), (nearest, second.limit(0.05)))
    ]


def main(own: str, other: str, file: str) -> None:
    if not Path(file).exists():
        np.savez(file, **embed(own, other))
    data, rng, rows = dict(np.load(file)), np.random.default_rng(0), {}
    labels = data["labels"]

    def note(name: str, values: list) -> None:
        rows.setdefault(name, []).append([100 * np.mean(one) for one in values])

    for draw in range(DRAWS):
        train, val, test = np.split(rng.permutation(len(labels)), [800, 1000])
        both = marks(data, train, val)
        note("Own images", [one["own"][test] for one in both])
        note("Draws over 5%", [one["own"][test].mean() > 0.05 for one in both])
        note("Other photos", [one["other"] for one in both])
        note("Plain frames", [one["frames"][:6] for one in both])
        note("Noisy frames", [one["frames"][6:] for one in both])
        new = labels == draw % (labels.max() + 1)
        both = marks(data, train[~new[train]], val[~new[val]])
        note("A left-out class", [one["own"][new] for one in both])
    print(f"{'Marked, in percent':<20}{'Summary':>9}{'Nearest':>9}")
    for name, values in rows.items():
        print(f"{name:<20}" + "".join(f"{value:9.1f}" for value in np.mean(values, axis=0)))


if __name__ == "__main__":
    main(*sys.argv[1:])
