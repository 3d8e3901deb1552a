"""Predictions for each fold from models that lacked it, and a score that no choice flatters."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pib_jax.evaluation.probe import head_logits
from pib_jax.structs import Tree
from pib_jax.targets import Target
from pib_jax.targets.base import S


class FoldedProbe(NamedTuple):
    heads: list[Tree]  # One without each fold.
    logits: np.ndarray  # Of the images that have a fold.


def folded_probe(
    target: Target[Any],
    train: tuple[np.ndarray, np.ndarray],
    fold: np.ndarray,
    folds: int,
    c: float,
    balanced: bool,
) -> FoldedProbe:
    """From features and labels. An image whose fold is -1 trains every head."""
    (features, labels), heads = train, []
    logits = np.zeros((len(labels), target.outputs), np.float32)
    for held in (fold == number for number in range(folds)):
        heads.append(target.fit_head(features[~held], labels[~held], c, balanced))
        logits[held] = head_logits(heads[-1], features[held])
    return FoldedProbe(heads, logits[fold >= 0])


def unflattered(winner: S, fold: np.ndarray, choose: Callable[[np.ndarray], S]) -> S:
    """Each fold's predictions come from the candidate that the other folds would choose.

    The best of several candidates owes part of its score to luck, which this takes out again.
    `choose` gets a mask of images. Another's logits are brought to the winner's temperature.
    """
    logits = winner.logits.copy()
    for held in (fold == number for number in np.unique(fold)):
        if (chosen := choose(~held)) is not winner:
            scale = winner.best_temperature() / chosen.best_temperature()
            logits[held] = scale * chosen.logits[held]
    return dataclasses.replace(winner, logits=logits)
