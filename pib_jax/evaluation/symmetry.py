"""Automatic augmentation: a probe finds out whether a mirror, a turn or a shift keeps the labels.

The probe learns from upright images. If it still recognises held-out ones after a mirror or a
turn, then the change keeps their labels, and the backbone's features bear it.
"""

import logging
from collections.abc import Callable

import numpy as np

from pib_jax.evaluation.ridge import Labels, Ridge
from pib_jax.evaluation.survey import Change, Embed

logger = logging.getLogger(__name__)

SHIFT = 0.08  # Of the side.
LEAST_SAMPLE = 300
_SURE = 0.01  # The p-value below which a difference is believed.
_TOLERATED_LOSS = 0.1  # Of what the probe gets right beyond chance.
_TOLERATED_CONFUSION = 0.5  # Of a class with any one other, for each image that it gets right.
_TOLERATED_BY_SHIFT = 0.07  # In the share of the labels' variance that the probe explains.
_LEAST_EXPLAINED, _TOLERATED_BY_FIT = 0.15, 0.2  # That share, and the part of it that may go.
_REASONS = {
    "none": "A mirror might change a label",
    "flip": "Mirrors keep the labels, but turns might not",
    "d4": "Mirrors and turns keep the labels",
}
_CHANGES: dict[str, Change] = {
    "flip": lambda pixels: pixels[:, :, ::-1],
    # A rectangle only gets half turns.
    "d4": lambda x: np.rot90(x, 1 if x.shape[1] == x.shape[2] else 2, axes=(1, 2)),
}

Test = Callable[[np.ndarray], bool]
"""Whether the labels hold for these features of changed images. There is none if it cannot tell."""


def judge(embed: Embed, upright: np.ndarray, labels: Labels) -> str:
    """`none`, `flip` or `d4`, given the upright images' features. In doubt, it is `none`."""
    probe, chosen = Ridge(upright, labels), "none"
    bears = (
        _by_classes(probe, upright, labels.classes) if labels.columns is None else _by_fit(probe)
    )
    for augment, change in _CHANGES.items():
        if not (bears and bears(embed(change))):
            break
        chosen = augment
    logger.info("%s, so data.augment=%s.", _REASONS[chosen], chosen)
    return chosen


def _by_classes(probe: Ridge, upright: np.ndarray, labels: np.ndarray) -> Test | None:
    answers = probe.labels(upright)
    before, chance = answers == labels, np.bincount(labels).max() / len(labels)
    if _at_least(before.sum(), len(labels), chance) >= _SURE or confuses(answers, labels):
        return None
    return lambda changed: keeps_labels(before, probe.labels(changed) == labels, labels, chance)


def _by_fit(probe: Ridge) -> Test | None:
    """For numbers, grades and sets. Their answers are seldom exactly right, so nearness counts."""
    if probe.explained < _LEAST_EXPLAINED:
        return None
    return lambda changed: probe.explains(changed) >= (1 - _TOLERATED_BY_FIT) * probe.explained


def confuses(answers: np.ndarray, labels: np.ndarray) -> bool:
    """Whether some class is often taken for one other. A mirror may be all that lies between the
    two, as between a left and a right turn, and a probe that is blind to it would see no harm."""
    for label in np.unique(labels):
        given = answers[labels == label]
        mistaken = np.bincount(given[given != label], minlength=1).max()
        if mistaken > _TOLERATED_CONFUSION * (given == label).sum():
            return True
    return False


def keeps_labels(before: np.ndarray, after: np.ndarray, labels: np.ndarray, chance: float) -> bool:
    """From which images the probe got right. One class that suffers is enough to say no."""
    lost, gained = before & ~after, after & ~before
    tolerated = _TOLERATED_LOSS * (before.sum() - chance * len(labels))
    if lost.sum() - gained.sum() > tolerated + np.sqrt((lost | gained).sum()):  # A standard error.
        return False
    for members in (labels == label for label in np.unique(labels)):
        down, up = lost[members].sum(), gained[members].sum()
        if down - up > before[members].sum() / 2 and _at_least(down, down + up, 0.5) < _SURE:
            return False
    return True


def judge_shift(embed: Embed, upright: np.ndarray, labels: Labels) -> float:
    """`SHIFT`, or 0 if the labels are harder to learn from shifted images, as positions are."""
    if len(upright) < LEAST_SAMPLE // 3:
        return 0.0
    rng = np.random.default_rng(0)

    def shifted(pixels: np.ndarray) -> np.ndarray:
        most = np.rint(SHIFT * np.array(sides := pixels.shape[1:3])).astype(int)
        offsets = rng.integers(-most, most + 1, (len(pixels), 2))
        places = (
            (np.arange(side) + offset[:, None]).clip(0, side - 1)
            for side, offset in zip(sides, offsets.T, strict=True)
        )
        moves = zip(pixels, *places, strict=True)
        return np.stack([image[rows][:, columns] for image, rows, columns in moves])

    before, after = (Ridge(features, labels).explained for features in (upright, embed(shifted)))
    chosen = SHIFT if before - after <= _TOLERATED_BY_SHIFT else 0.0
    logger.debug("Explained variance: %.2f, and %.2f after small shifts.", before, after)
    effect = "keep the labels" if chosen else "make the labels harder to tell"
    logger.info("Small shifts %s, so data.shift=%g.", effect, chosen)
    return chosen


def _at_least(successes: int, trials: int, probability: float) -> float:
    from scipy import stats

    return float(stats.binomtest(successes, trials, probability, alternative="greater").pvalue)
