"""Automatic augmentation: a probe finds out whether a mirror, a turn or a shift keeps the labels.

The probe learns from upright images. If it still recognises held-out ones after a mirror or a
turn, then the change keeps their labels, and the backbone's features bear it.
"""

import logging

import numpy as np

from pib_jax.evaluation.ridge import Ridge
from pib_jax.evaluation.survey import Change, Embed

logger = logging.getLogger(__name__)

SHIFT = 0.08  # Of the side.
LEAST_SAMPLE = 300
_SURE = 0.01  # The p-value below which a difference is believed.
_TOLERATED_LOSS = 0.1  # Of what the probe gets right beyond chance.
_TOLERATED_CONFUSION = 0.5  # Of a class with any one other, for each image that it gets right.
_TOLERATED_BY_SHIFT = 0.07  # In the share of the labels' variance that the probe explains.
_REASONS = {
    "none": "A mirror might change a label",
    "flip": "Mirrors keep the labels, but turns might not",
    "d4": "Mirrors and turns keep the labels",
}
_CHANGES: dict[str, tuple[str, Change]] = {
    "flip": ("mirrored", lambda pixels: pixels[:, :, ::-1]),
    "d4": ("turned", lambda pixels: np.rot90(pixels, axes=(1, 2))),
}


def judge(embed: Embed, upright: np.ndarray, labels: np.ndarray) -> str:
    """`none`, `flip` or `d4`, given the upright images' features. In doubt, it is `none`."""
    probe, chosen = Ridge(upright, labels), "none"
    answers = probe.labels(upright)
    before, chance = answers == labels, np.bincount(labels).max() / len(labels)
    findings = [f"{100 * before.mean():.0f}% of {len(labels):,} upright images"]
    if _at_least(before.sum(), len(labels), chance) >= _SURE or confuses(answers, labels):
        findings.append("too few to tell whether a mirror changes a label")
    else:
        for augment, (word, change) in _CHANGES.items():
            after = probe.labels(embed(change)) == labels
            findings.append(f"{100 * after.mean():.0f}% when {word}")
            if not keeps_labels(before, after, labels, chance):
                break
            chosen = augment
    logger.debug("A probe recognises %s.", ", ".join(findings))
    logger.info("%s, so data.augment=%s.", _REASONS[chosen], chosen)
    return chosen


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


def judge_shift(embed: Embed, upright: np.ndarray, labels: np.ndarray) -> float:
    """`SHIFT`, or 0 if the labels are harder to learn from shifted images, as positions are."""
    if len(labels) < LEAST_SAMPLE // 3:
        return 0.0
    rng = np.random.default_rng(0)

    def shifted(pixels: np.ndarray) -> np.ndarray:
        side = pixels.shape[1]
        most = round(SHIFT * side)
        places = np.arange(side) + rng.integers(-most, most + 1, (len(pixels), 2, 1))
        moves = zip(pixels, places.clip(0, side - 1), strict=True)
        return np.stack([image[rows][:, columns] for image, (rows, columns) in moves])

    before, after = (Ridge(features, labels).explained for features in (upright, embed(shifted)))
    chosen = SHIFT if before - after <= _TOLERATED_BY_SHIFT else 0.0
    logger.debug("Explained variance: %.2f, and %.2f after small shifts.", before, after)
    effect = "keep the labels" if chosen else "make the labels harder to tell"
    logger.info("Small shifts %s, so data.shift=%g.", effect, chosen)
    return chosen


def _at_least(successes: int, trials: int, probability: float) -> float:
    from scipy import stats

    return float(stats.binomtest(successes, trials, probability, alternative="greater").pvalue)
