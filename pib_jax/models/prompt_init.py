"""Starting values for prompts."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from pib_jax.structs import Tree

STANDARD_DEVIATION = 0.02
_BLENDED_IMAGES = 10


def normal(prompts: Tree, rng: np.random.Generator) -> Tree:
    return _fill(prompts, lambda _, shape: rng.normal(0, STANDARD_DEVIATION, shape))


def xavier(prompts: Tree, rng: np.random.Generator, patch: int) -> Tree:
    """VPT's choice: uniform, with the fans of the patch embedding."""

    def draw(_: int, shape: tuple[int, ...]) -> np.ndarray:
        bound = math.sqrt(6 / (3 * patch**2 + shape[1]))
        return rng.uniform(-bound, bound, shape)

    return _fill(prompts, draw)


def from_tokens(
    prompts: Tree, rng: np.random.Generator, tokens: list[np.ndarray], start: Callable[..., Any]
) -> Tree:
    """From `tokens[block]`, the patch tokens [images, patches, D] that enter each block."""
    return _fill(prompts, lambda block, shape: start(np.float32(tokens[block]), shape[0], rng))


def drawn(images: np.ndarray, length: int, rng: np.random.Generator, blend: bool) -> np.ndarray:
    """Some of the images' tokens.

    A drawn token outlives tuning, and would give its image away in an export. With `blend`, each
    becomes the mean of the tokens that are most like it, one from each of several images.
    """
    rows = images.reshape(-1, images.shape[-1])
    chosen = rng.choice(rows, length, replace=length > len(rows))
    return np.stack([_blended(row, images) for row in chosen]) if blend else chosen


def _blended(token: np.ndarray, images: np.ndarray) -> np.ndarray:
    far = np.einsum("ipd,ipd->ip", images, images) - 2 * images @ token
    nearest = np.argsort(far.min(axis=1), kind="stable")[:_BLENDED_IMAGES]
    return images[nearest, far.argmin(axis=1)[nearest]].mean(axis=0)


def shrunk(prompts: Tree, spread: float) -> Tree:
    """Scaled as one, so that the median block's standard deviation is at most `spread`.

    Deep prompts enter through a LayerNorm, so their scale decides only how far a step moves them.
    """
    typical = np.median([tokens.std() for tokens in jax.tree.leaves(prompts)])
    factor = np.float32(spread / max(typical, spread))
    return jax.tree.map(lambda tokens: factor * tokens, prompts)


def block_of(path: tuple[str, ...]) -> int:
    """Deep prompts lie at ("block7", "tokens"); shallow ones at ("tokens",), before block 0."""
    return int(path[0].removeprefix("block")) if len(path) > 1 else 0


def _fill(prompts: Tree, draw: Callable[[int, tuple[int, ...]], np.ndarray]) -> Tree:
    slots = sorted(flatten_dict(prompts).items())
    return unflatten_dict({at: np.float32(draw(block_of(at), old.shape)) for at, old in slots})
