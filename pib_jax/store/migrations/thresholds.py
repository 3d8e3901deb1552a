"""The thresholds of a run of version 2 or earlier.

Its limit for foreign images was on the mean cosine distance to the three nearest training images.
"""

from pathlib import Path
from typing import Any

import numpy as np

from pib_jax.storage import read_json
from pib_jax.store.thresholds import LEAST_GROUPS, promised_share

Record = dict[str, Any]

_NEIGHBOURS, _ROWS = 3, 1024


def thresholds_v2(path: Path, record: Record) -> Record:
    """A refit had those of its source, which were made for other weights."""
    try:
        limit, point = record["foreign"], record["operating_point"]
        if (train := read_json(path.with_name("config.json"))["train"]).get("refit_of"):
            # Only a probe sees its training images as it will see new ones.
            limit = _unfitted(limit, None) if limit and train.get("probe_only") else None
            return {**record, "foreign": limit, "operating_point": None}
        limit = _unfitted(limit, limit["distance"]) if limit else None
        return {**record, "foreign": limit, "operating_point": point and point | {"weights": None}}
    except (KeyError, TypeError):
        return record  # The caller says that it is damaged.


def _unfitted(limit: Record, distance: float | None) -> Record | None:
    if (size := limit["val_images"]) < LEAST_GROUPS:
        return None
    return {
        "distance": None,
        "share": limit["share"],
        "at_most": promised_share(limit["share"], size),
        "val_images": size,
        "marked": None,
        "weights": None,
        "former_distance": distance,
    }


def bursts(features: np.ndarray) -> np.ndarray:
    """The features came without groups. These join each image to its nearest, as its kin are."""
    from scipy import sparse

    rows = np.arange(len(features))
    nearest = _nearest(features, rows)[0][:, 0]
    links = sparse.coo_array((np.ones(len(rows)), (rows, nearest)), shape=(len(rows),) * 2)
    return sparse.csgraph.connected_components(links)[1]


def former_distances(features: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """What the former limit measured, from each training image to those of other groups."""
    return _nearest(features, groups)[1].mean(axis=1)


def _nearest(features: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each image's nearest in other groups, and their cosine distances."""
    features, places, distances = features.astype(np.float32), [], []
    for start in range(0, len(features), _ROWS):
        part = slice(start, start + _ROWS)
        far = np.where(groups[part, None] == groups, 2, 1 - features[part] @ features.T)
        places.append(np.argpartition(far, range(_NEIGHBOURS))[:, :_NEIGHBOURS].copy())
        distances.append(np.take_along_axis(far, places[-1], axis=1))
    return np.concatenate(places), np.concatenate(distances)
