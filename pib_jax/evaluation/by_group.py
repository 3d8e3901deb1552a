"""Scores in which a group of images, such as a part's photos, gets one verdict."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pib_jax.data.dataset import Dataset
from pib_jax.data.readers.column_names import called
from pib_jax.data.table import FOLDS, distinct_within, members
from pib_jax.errors import UserError
from pib_jax.evaluation import operating_point, verdicts
from pib_jax.evaluation.operating_point import Positives
from pib_jax.store.thresholds import Thresholds
from pib_jax.targets.answers import verdict
from pib_jax.targets.base import S
from pib_jax.targets.classification import probabilities

OWN = "own"
"""Stands for the groups that were kept together in a split."""


def of_files(pattern: str, given: Sequence[Path], files: Sequence[Path]) -> list[str]:
    try:
        return verdicts.groups_of_files(pattern, given, files)
    except ValueError as error:
        raise UserError(str(error)) from None


def numbers_in(dataset: Dataset, group: str) -> np.ndarray:
    """For each row of the table. `group` is as `data.group` takes it."""
    column = dataset.group_name.partition(" or ")[0]
    if group == OWN or group.lower().endswith(".csv") or called([column], group):
        given = dataset.table["given_group"]
        return np.unique_inverse(given.astype(str))[1] if all(given) else dataset.table["group"]
    paths = [path.replace(os.sep, "/") for path in dataset.relative_paths(dataset.table)]
    try:
        return np.unique_inverse(verdicts.group_names(group, paths))[1]
    except ValueError as error:
        raise UserError(str(error)) from None


def whole_and_new(
    dataset: Dataset, split: str, group: str, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The group of each image of a split, and whether that group counts.

    It does not if any of its images lies in another split or fold, or is not `counted`.
    """
    numbers, table = numbers_in(dataset, group), dataset.table
    here = {"trainval": table["trainval"], FOLDS: table["fold"] >= 0}.get(
        split, table["split"] == split
    )
    barred = np.concatenate([numbers[~here & (table["split"] != "")], numbers[here][~counted]])
    if split == FOLDS:
        places = distinct_within(numbers, table["fold"])
        barred = np.union1d(barred, np.flatnonzero(places > 1))
    if not (new := ~np.isin(numbers[here], barred)).any():
        raise UserError(
            f"By {group}, no group of these images is new to the model. Train with "
            "--config.data.group, which keeps each in one split."
        )
    return numbers[here], new


def combined(scores: S, numbers: np.ndarray, target: Positives | None = None) -> S:
    """A row for each group. It has the label that is to be caught if any of its images has."""
    rows, foreign = members(numbers), scores.foreign
    wanted = [target.among(scores.labels)] if target else []
    logits, labels = scores.of_groups(rows, *wanted)
    return dataclasses.replace(
        scores,
        logits=logits,
        labels=labels,
        temperature=1.0,
        groups=None if scores.groups is None else scores.groups[[some[0] for some in rows]],
        foreign=None if foreign is None else np.array([foreign[some].any() for some in rows]),
        balanced=False,
        counted=None,
    )


def summary(
    scores: Any, numbers: np.ndarray, thresholds: Thresholds, classes: Sequence[str]
) -> dict[str, Any]:
    """What `evaluate` reports of the groups."""
    point = thresholds["operating_point"]
    groups = combined(scores, numbers, target := Positives.of(point, classes) if point else None)
    found = {"count": len(groups.labels), **groups.summary()}
    if point and target:
        chances = probabilities(scores.logits, scores.temperature)
        each, marks = operating_point.labels_at(scores, point, classes), scores.foreign
        parts = (
            (chances[r], each[r], None if marks is None else marks[r]) for r in members(numbers)
        )
        labels = np.array([verdict(*part, thresholds, classes).label for part in parts])
        found["operating_point"] = operating_point.cost(groups, target, labels)
    return found
