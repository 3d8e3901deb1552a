"""Scores a model on a split, and finds the images that would flatter that score."""

from collections.abc import Iterable

import numpy as np

from pib_jax.data.checks.groups import overlaps
from pib_jax.data.dataset import Dataset
from pib_jax.engine.model import Engine
from pib_jax.store.result import Overlap
from pib_jax.structs import Batch, Tree
from pib_jax.targets.base import S, Target
from pib_jax.targets.classification import ClassScores


def score(target: Target[S], engine: Engine, trainable: Tree, batches: Iterable[Batch]) -> S:
    """The features, which are far larger than the logits, are let go."""
    rows = [(logits, labels) for logits, _, labels in engine.predict(trainable, batches)]
    logits, labels = map(np.concatenate, zip(*rows, strict=True))
    return target.score(logits, labels)


def overlaps_of(
    dataset: Dataset, trained: str, scored: str, scores: ClassScores | None
) -> list[Overlap]:
    """`scores` are those of the split `scored`."""
    found = []
    for split in ("val", "test") if trained == "train" else ("test",):
        kinds = overlaps(dataset, split, trained)
        rest = ~np.any(list(kinds.values()), axis=0)
        known = kinds and scores and split == scored and rest.any()
        accuracy = 100 * float(scores.right[rest].mean()) if scores and known else None
        found += [
            Overlap(split=split, what=what, images=int(shared.sum()), rest_accuracy=accuracy)
            for what, shared in kinds.items()
        ]
    return found
