"""Whether the files alone give the labels away, as when one class came from another camera."""

from collections.abc import Sequence

import numpy as np

from pib_jax.data.reading import caution

_STRONG = 0.7  # How far from chance to certainty a class must be told.
_LEAST_SURPRISE = 9.0  # In nats. Chance gives as much about once in 8,000 times.
_NAMED = 3


def about_shortcuts(table: np.ndarray, classes: Sequence[str]) -> None:
    rows = table[np.unique(table["group"], return_index=True)[1]]
    rows = rows[np.argsort(rows["digest"], kind="stable")]  # No order of the classes breaks a tie.
    width, height = rows["width"], rows["height"]
    formats = np.unique(np.char.replace(rows["format"], b"MPO", b"JPEG"), return_inverse=True)[1]
    by_size = [(width, 1.0 * width * height), (width, width / height), (width,), (height,)]
    told = {
        "file format": _told(rows["label"], [formats]),
        "image size": np.concatenate([_told(rows["label"], keys) for keys in by_size]),
    }
    if not any(map(len, told.values())):
        told = {"file format and image size": _told(rows["label"], [*by_size[0], formats])}
    if facts := [fact for fact, labels in told.items() if len(labels)]:
        labels = np.unique(np.concatenate([*told.values()]))
        names = ", ".join(repr(classes[label]) for label in labels[:_NAMED])
        more = f" and {len(labels) - _NAMED:,} more" * (len(labels) > _NAMED)
        caution(
            f"The {' and '.join(facts)} alone can predict the label ({names}{more}). A model may "
            "learn where a file came from, and then fail on new photos whatever its score."
        )


def _told(labels: np.ndarray, keys: Sequence[np.ndarray]) -> np.ndarray:
    """The classes that lie together when the images are sorted by `keys`, the last one first."""
    ranked, sizes = labels[np.lexsort(keys)], np.bincount(labels)
    pairs = (sizes - 1).clip(1)  # Of neighbours, if all of a class lie side by side.
    found = np.bincount(ranked[1:][ranked[1:] == ranked[:-1]], minlength=len(sizes)) / pairs
    chance, sure = (sizes / len(labels)).clip(1e-9, 1 - 1e-9), found.clip(1e-9, 1 - 1e-9)
    surprise = sure * np.log(sure / chance) + (1 - sure) * np.log((1 - sure) / (1 - chance))
    beyond_chance = pairs * surprise > _LEAST_SURPRISE + np.log(len(sizes))
    return np.flatnonzero(beyond_chance & (found - chance > _STRONG * (1 - chance)))
