"""A look at a sample of a task through the untuned backbone, before any training."""

import itertools
import logging
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pib_jax.data.dataset import Dataset, Source
from pib_jax.data.loading.loader import EvalLoader
from pib_jax.engine.loading import Loading, with_progress
from pib_jax.engine.model import Engine
from pib_jax.evaluation import patch_probe
from pib_jax.evaluation.ridge import Labels, Ridge
from pib_jax.models.vit import prefix_tokens
from pib_jax.structs import Output, Tree
from pib_jax.targets import Criterion, kind_of

logger = logging.getLogger(__name__)

Change = Callable[[np.ndarray], np.ndarray]
"""Of a batch of pixels."""
Embed = Callable[[Change], np.ndarray]
"""The features of a sample's images, after a change."""

BATCH = 16
DEPTH_IMAGES, DEPTH_SIZE = 128, 112  # At 56 px, the late blocks help on no task.
_DEPTH_CLASSES = 12  # With more, too few images of each would be left.
_LEAST_DEPTH_IMAGES = 64
_WORTHWHILE_GAIN = 0.1  # In the share of the labels' variance that a probe explains,
_WORTHWHILE_SHARE = 0.25  # or of what it left unexplained.
_PATCH_FOLDS = 3
_PATCH_GAIN = (
    0.75  # The most of a whole-image head's loss that a patch head may have, to be worth it.
)
_LARGEST_BATCH = 64  # One device takes the whole batch here.


class Sample(NamedTuple):
    source: Source
    labels: Labels


def sample(dataset: Dataset, images: int, classes: int | None = None) -> Sample:
    """Training and validation images: as many of each class as can be, so a rare one has its say.

    With `classes`, they come from only so many of the larger classes.
    """
    pool, rng = dataset.train_and_val(), np.random.default_rng(0)
    order, labels = rng.permutation(len(pool)), pool["label"]
    by_class = [order[labels[order] == label] for label in np.unique(labels)]
    if classes:
        by_class = [by_class[index] for index in rng.permutation(len(by_class))]
        by_class = sorted(by_class, key=lambda one: -min(len(one), images // classes))[:classes]
    dealt = [
        index for row in itertools.zip_longest(*by_class) for index in row if index is not None
    ]
    source, target = dataset.source(rows := pool[dealt[:images]]), kind_of(dataset).of(dataset)
    groups = rows["group"] if dataset.is_own else None
    return Sample(source, Labels(source.labels, groups, target.as_columns(target.truths(source))))


def embedder(
    engine: Engine,
    loading: Loading,
    source: Source,
    label: str,
    read: Callable[[Output], jax.Array] | None = None,
) -> Embed:
    """Uses no collective, so one host can come to an answer alone. `label` is for the bar."""
    bare, head = engine.bare()
    loader = EvalLoader(
        source,
        loading.transform,
        batch_size=min(loading.batch_size, _LARGEST_BATCH),
        workers=loading.decoders,
        cache_bytes=loading.cache_bytes,
    )

    @jax.jit
    def forward(frozen: Tree, pixels: jax.Array) -> jax.Array:
        output = bare.model.apply(frozen, head, pixels, None, read is None)
        return read(output) if read else output.features

    def embed(change: Change) -> np.ndarray:
        batches = with_progress(loader, label)
        rows = [np.asarray(forward(bare.frozen, change(batch.image))) for batch in batches]
        return np.concatenate(rows)[: len(source)]

    return embed


def late_blocks_help(dataset: Dataset, engine: Engine, loading: Loading) -> bool:
    """Whether a ViT's last block tells the classes apart much better than its middle one.

    It does where they are kinds of things, which the backbone knows. In doubt, the answer is yes.
    """
    source, labels = sample(dataset, DEPTH_IMAGES, _DEPTH_CLASSES)
    architecture = engine.model.architecture
    if len(source) < _LEAST_DEPTH_IMAGES:
        return True

    def read(output: Output) -> jax.Array:
        both = [output.layers[index].tokens for index in (architecture.depth // 2 - 1, -1)]
        tokens = jax.nn.standardize(jnp.stack(both, axis=1).astype(jnp.float32))  # [B, 2, N, D]
        patches = tokens[:, :, prefix_tokens(architecture, tokens.shape[2]) :]
        return jnp.concatenate([tokens[:, :, 0], patches.mean(axis=2)], axis=-1)

    features = embedder(engine, loading, source, "Choosing the blocks", read)(lambda same: same)
    middle, last = (Ridge(features[:, which], labels).explained for which in (0, 1))
    helps = last - middle > min(_WORTHWHILE_GAIN, _WORTHWHILE_SHARE * (1 - middle))
    logger.debug(
        "Explained variance: %.2f from the middle block, %.2f from the last.", middle, last
    )
    if helps:
        logger.info("The backbone already tells these classes apart, so larger images are used.")
    else:
        logger.info("This task is new to the backbone, so the time goes to more training steps.")
    return helps


def patches_help(dataset: Dataset, engine: Engine, loading: Loading) -> bool:
    """Whether a patch head does much better than a head on the mean of the same patches.

    It does where a small part of the image decides. In doubt, the answer is yes.
    """
    source, labels = sample(dataset, DEPTH_IMAGES, _DEPTH_CLASSES)
    groups = np.arange(len(source)) if labels.groups is None else labels.groups
    _, first, numbers = np.unique(groups, return_index=True, return_inverse=True)
    if len(source) < _LEAST_DEPTH_IMAGES or len(first) < _PATCH_FOLDS:
        return True
    turns = np.argsort(np.argsort(source.labels[first], kind="stable"))  # So classes are spread.
    held = turns[numbers] % _PATCH_FOLDS == np.arange(_PATCH_FOLDS)[:, None]
    target = kind_of(dataset).of(dataset)
    truths = target.truths(source)

    def loss(patches: np.ndarray) -> float:
        logits = np.zeros((len(source), target.outputs), np.float32)
        heads = patch_probe.fit_heads(target, patches, truths, ~held, True)
        for head, rows in zip(heads, held, strict=True):
            logits[rows] = patch_probe.pooled_logits(head, patches[rows])
        return float(Criterion(balanced=True)(target.score(logits, truths)).calibrated_loss)

    def read(output: Output) -> jax.Array:
        return engine.model.patches(output.layers[-1])

    patches = embedder(engine, loading, source, "Looking for small details", read)(lambda x: x)
    by_patch, whole = loss(patches), loss(patches.mean(axis=(1, 2), keepdims=True))
    logger.debug("Loss: %.3f by patch, and %.3f from the patches' mean.", by_patch, whole)
    if helps := by_patch < _PATCH_GAIN * whole:
        logger.info("Small parts of the images decide, so a patch head gets large images.")
    return helps
