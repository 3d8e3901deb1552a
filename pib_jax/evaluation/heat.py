"""Heat maps: which patches speak for a class, a label or a higher number.

A patch head's own scores are its heat map. Under any other head, in each block and attention head,
a patch's evidence is its value vector, less the image's mean one, times the gradient of the output.
That is the first-order loss if the others read the mean in its place. Only evidence for the output
counts, and every block has the same weight.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from pib_jax.engine.model import Engine
from pib_jax.models.classifier import Classifier
from pib_jax.models.vit import prefix_tokens
from pib_jax.structs import Tree
from pib_jax.targets.classification import Classification

_BATCH = 4

Evidence = Callable[[jax.Array, jax.Array], jax.Array]
"""A `Target.evidence`."""


def has_heat_maps(engine: Engine, trainable: Tree) -> bool:
    """An architecture of the user's own may record no values."""
    model, pixels = engine.model, jax.ShapeDtypeStruct((1, *engine.model.input.shape), np.uint8)
    known = model.built_in or model.by_patch
    return known or bool(_value_shapes(model, engine.frozen, trainable, pixels))


def heat_maps(
    engine: Engine,
    trainable: Tree,
    pixels: Sequence[np.ndarray],
    labels: Sequence[int],
    evidence: Evidence = Classification.evidence,
) -> Iterator[np.ndarray]:
    """For each image and output, float32 [height, width], from 0 to 1."""
    model, size = engine.model.in_float32(), min(len(labels), _BATCH)
    for start in range(0, len(labels), _BATCH):
        rows = np.minimum(np.arange(start, start + size), len(labels) - 1)
        batch = np.stack([pixels[row] for row in rows.tolist()]), np.asarray(labels)[rows]
        find = _patch_scores if model.by_patch else functools.partial(_evidence, evidence)
        grids = jax.device_get(find(model, engine.frozen, trainable, *batch))
        for row in range(min(size, len(labels) - start)):
            total = sum(_enlarge(grid[row], model) for grid in grids)
            total = np.exp(total - np.max(total)) if model.by_patch else total
            yield np.asarray(total / max(np.max(total), 1e-30), np.float32)


def _enlarge(grid: np.ndarray, model: Classifier) -> np.ndarray:
    """A cubic lets the peak lie between two patches that both see a thin flaw."""
    how = Image.Resampling.BICUBIC if model.by_patch else Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(grid).resize(model.input.shape[1::-1], how))


@functools.partial(jax.jit, static_argnums=0)
def _patch_scores(
    model: Classifier, frozen: Tree, trainable: Tree, pixels: jax.Array, labels: jax.Array
) -> list[jax.Array]:
    scores = model.patch_scores(trainable, model.apply(frozen, trainable, pixels).layers[-1])
    return [scores[jnp.arange(len(labels)), :, :, labels]]


def _value_shapes(model: Classifier, frozen: Tree, trainable: Tree, pixels: Tree) -> list[Tree]:
    blocks = jax.eval_shape(model.in_float32().record, frozen, trainable, pixels)[1]
    return [block["values"] for block in blocks] if all("values" in b for b in blocks) else []


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evidence(
    evidence: Evidence,
    model: Classifier,
    frozen: Tree,
    trainable: Tree,
    pixels: jax.Array,
    labels: jax.Array,
) -> list[jax.Array]:
    """For each size of grid, the sum over the blocks that have it."""
    chosen = jax.nn.one_hot(labels, model.classes, dtype=bool)

    def explained(nudges: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        output, blocks = model.record(frozen, trainable, pixels, nudges)
        return evidence(output.logits, chosen), [block["values"] for block in blocks]

    zeros = [jnp.zeros(one.shape) for one in _value_shapes(model, frozen, trainable, pixels)]
    grids: dict[int, jax.Array] = {}
    for slope, values in zip(*jax.grad(explained, has_aux=True)(zeros), strict=True):
        count = values.shape[1] - model.tuning.shallow_length
        first = prefix_tokens(model.architecture, count)
        slope, values = slope[:, first:count], values[:, first:count]
        by_head = (slope * (values - values.mean(axis=1, keepdims=True))).sum(axis=3)
        grid = model.input.laid_out(jax.nn.relu(by_head).sum(axis=2))
        grids[count] = grids.get(count, 0) + grid / (grid.mean(axis=(1, 2), keepdims=True) + 1e-30)
    return [*grids.values()]
