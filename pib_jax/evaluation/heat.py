"""Heat maps: which patches speak for a class.

In each block and head, a patch's evidence is its value vector, less the image's mean one, times the
gradient of the class's log odds. That is the first-order loss if the others read the mean in its
place. Only evidence for the class counts, and every block has the same weight.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from pib_jax.engine.model import Engine
from pib_jax.models.classifier import Classifier
from pib_jax.models.vit import prefix_tokens
from pib_jax.structs import Tree

_BATCH = 4


def has_heat_maps(engine: Engine, trainable: Tree) -> bool:
    """An architecture of the user's own may record no values."""
    model, pixels = engine.model, jax.ShapeDtypeStruct((1, *engine.model.input.shape), np.uint8)
    return model.built_in or bool(_value_shapes(model, engine.frozen, trainable, pixels))


def heat_maps(
    engine: Engine, trainable: Tree, pixels: Sequence[np.ndarray], labels: Sequence[int]
) -> Iterator[np.ndarray]:
    """For each image and class, float32 [size, size], from 0 to 1."""
    model, size = engine.model.in_float32(), min(len(labels), _BATCH)
    for start in range(0, len(labels), _BATCH):
        rows = np.minimum(np.arange(start, start + size), len(labels) - 1)
        batch = np.stack([pixels[row] for row in rows.tolist()]), np.asarray(labels)[rows]
        grids = jax.device_get(_evidence(model, engine.frozen, trainable, *batch))
        for row in range(min(size, len(labels) - start)):
            total = sum(_enlarge(grid[row], model.input.shape[1::-1]) for grid in grids.values())
            yield np.asarray(total / max(np.max(total), 1e-30), np.float32)


def _enlarge(grid: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(grid).resize(size, Image.Resampling.BILINEAR))


def _value_shapes(model: Classifier, frozen: Tree, trainable: Tree, pixels: Tree) -> list[Tree]:
    blocks = jax.eval_shape(model.in_float32().record, frozen, trainable, pixels)[1]
    return [block["values"] for block in blocks] if all("values" in b for b in blocks) else []


@functools.partial(jax.jit, static_argnums=0)
def _evidence(
    model: Classifier, frozen: Tree, trainable: Tree, pixels: jax.Array, labels: jax.Array
) -> dict[int, jax.Array]:
    """By the side of a grid of patches, the sum over the blocks that have it."""
    chosen = jax.nn.one_hot(labels, model.classes, dtype=bool)

    def log_odds(nudges: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        output, blocks = model.record(frozen, trainable, pixels, nudges)
        others = jax.nn.logsumexp(output.logits, axis=1, where=~chosen)
        return output.logits.sum(where=chosen) - others.sum(), [b["values"] for b in blocks]

    zeros = [jnp.zeros(one.shape) for one in _value_shapes(model, frozen, trainable, pixels)]
    grids: dict[int, jax.Array] = {}
    for slope, values in zip(*jax.grad(log_odds, has_aux=True)(zeros), strict=True):
        count = values.shape[1] - model.tuning.shallow_length
        first = prefix_tokens(model.architecture, count)
        slope, values = slope[:, first:count], values[:, first:count]
        by_head = (slope * (values - values.mean(axis=1, keepdims=True))).sum(axis=3)
        evidence, side = jax.nn.relu(by_head).sum(axis=2), math.isqrt(count - first)
        evidence /= evidence.mean(axis=1, keepdims=True) + 1e-30
        grids[side] = grids.get(side, 0) + evidence.reshape(-1, side, side)
    return grids
