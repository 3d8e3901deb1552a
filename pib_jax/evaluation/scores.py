"""Scores a model on a stream of batches."""

from collections.abc import Iterable

import numpy as np

from pib_jax.data.dataset import Source
from pib_jax.engine.model import Engine
from pib_jax.structs import Batch, Tree
from pib_jax.targets.base import S, Target


def score(
    target: Target[S], engine: Engine, trainable: Tree, batches: Iterable[Batch], source: Source
) -> S:
    """`source` has the batches' labels. The features, which are far larger, are let go."""
    logits = np.concatenate([seen.logits for seen in engine.predict(trainable, batches)])
    return target.score(logits, target.truths(source))
