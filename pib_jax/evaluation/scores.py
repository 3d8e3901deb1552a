"""Scores a model on a stream of batches."""

from collections.abc import Iterable

import numpy as np

from pib_jax.engine.model import Engine
from pib_jax.structs import Batch, Tree
from pib_jax.targets.base import S, Target


def score(target: Target[S], engine: Engine, trainable: Tree, batches: Iterable[Batch]) -> S:
    """The features, which are far larger than the logits, are let go."""
    rows = [(logits, labels) for logits, _, labels in engine.predict(trainable, batches)]
    logits, labels = map(np.concatenate, zip(*rows, strict=True))
    return target.score(logits, labels)
