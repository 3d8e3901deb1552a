"""Starting values for prompts."""

import math
from collections.abc import Callable

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from pib_jax.structs import Tree

STANDARD_DEVIATION = 0.02


def normal(prompts: Tree, rng: np.random.Generator) -> Tree:
    return _fill(prompts, lambda _, shape: rng.normal(0, STANDARD_DEVIATION, shape))


def xavier(prompts: Tree, rng: np.random.Generator, patch: int) -> Tree:
    """VPT's choice: uniform, with the fans of the patch embedding."""

    def draw(_: int, shape: tuple[int, ...]) -> np.ndarray:
        bound = math.sqrt(6 / (3 * patch**2 + shape[1]))
        return rng.uniform(-bound, bound, shape)

    return _fill(prompts, draw)


def from_tokens(prompts: Tree, rng: np.random.Generator, tokens: list[np.ndarray]) -> Tree:
    """Rows drawn from `tokens[block]`, the patch tokens [rows, D] that enter each block."""

    def draw(block: int, shape: tuple[int, ...]) -> np.ndarray:
        return rng.choice(tokens[block], shape[0], replace=shape[0] > len(tokens[block]))

    return _fill(prompts, draw)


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
