"""`data.augment=auto`: a linear probe finds out whether a mirror or a turn keeps the labels.

The probe learns from upright images. If it still recognises held-out ones after the change, then
the change keeps their labels, and the backbone's features bear it.
"""

import itertools
import logging
from collections.abc import Callable

import jax
import numpy as np

from pib_jax.data.dataset import Dataset, Source, Subset
from pib_jax.data.loader import EvalLoader
from pib_jax.engine.loading import Loading, with_progress
from pib_jax.engine.model import Engine
from pib_jax.evaluation.probe import fit_probe

logger = logging.getLogger(__name__)

Change = Callable[[np.ndarray], np.ndarray]
"""Of a batch of pixels."""

_FOLDS = 3  # Every image is judged by a probe that did not learn from it.
_LARGEST_BATCH = 64  # One device takes the whole batch here.
_SURE = 0.01  # The p-value below which a difference is believed.
_TOLERATED_LOSS = 0.1  # Of what the probe gets right beyond chance.
_CHANGES: dict[str, tuple[str, Change]] = {
    "flip": ("mirrored", lambda pixels: pixels[:, :, ::-1]),
    "d4": ("turned", lambda pixels: np.rot90(pixels, axes=(1, 2))),
}


def sample_size(images: int, classes: int) -> int:
    """Enough to see a loss of a tenth, and ten of each class, up to 5,000."""
    return min(images, max(600, 10 * classes), 5000)


def choose_augmentation(dataset: Dataset, engine: Engine, loading: Loading) -> str:
    """`none`, `flip` or `d4`, from the training and validation images."""
    source, (bare, head) = _sample(dataset), engine.bare()
    loader = EvalLoader(
        source,
        loading.transform,
        batch_size=min(loading.batch_size, _LARGEST_BATCH),
        workers=loading.decoders,
        cache_bytes=loading.cache_bytes,
    )
    # No collective, so every host comes to its answer alone.
    forward = jax.jit(lambda frozen, x: bare.model.apply(frozen, head, x, None, True).features)

    def embed(change: Change) -> np.ndarray:
        batches = with_progress(loader, "Choosing the augmentation")
        rows = [np.asarray(forward(bare.frozen, change(batch.image))) for batch in batches]
        return np.concatenate(rows)[: len(source)]

    return judge(embed, source.labels)


def judge(embed: Callable[[Change], np.ndarray], labels: np.ndarray) -> str:
    """`embed` gives the images' features after a change. In doubt, the answer is `none`."""
    upright, chosen = embed(lambda pixels: pixels), "none"
    fold = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS
    classes = int(labels.max()) + 1
    probes = [
        fit_probe(upright[fold != number], labels[fold != number], classes, balanced=True)
        for number in range(_FOLDS)
    ]

    def recognised(features: np.ndarray) -> np.ndarray:
        logits = np.empty((len(labels), classes))
        for number, probe in enumerate(probes):
            logits[fold == number] = features[fold == number] @ probe["kernel"] + probe["bias"]
        return logits.argmax(axis=1) == labels

    before, chance = recognised(upright), np.bincount(labels).max() / len(labels)
    findings = [f"{100 * before.mean():.0f}% of {len(labels):,} upright images"]
    if _at_least(before.sum(), len(labels), chance) < _SURE:
        for augment, (word, change) in _CHANGES.items():
            after = recognised(embed(change))
            findings.append(f"{100 * after.mean():.0f}% when {word}")
            if not keeps_labels(before, after, labels, chance):
                break
            chosen = augment
    logger.info("A probe recognises %s, so data.augment=%s.", ", ".join(findings), chosen)
    return chosen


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


def _at_least(successes: int, trials: int, probability: float) -> float:
    from scipy import stats

    return float(stats.binomtest(successes, trials, probability, alternative="greater").pvalue)


def _sample(dataset: Dataset) -> Source:
    """As many of each class as can be, so that a rare one has its say."""
    pool = dataset.train_and_val()
    order = np.random.default_rng(0).permutation(len(pool))
    by_class = (order[pool.labels[order] == label] for label in np.unique(pool.labels))
    dealt = [
        index for row in itertools.zip_longest(*by_class) for index in row if index is not None
    ]
    return Subset(pool, dealt[: sample_size(len(pool), len(dataset.classes))])
