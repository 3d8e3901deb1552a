"""Where a ViT's patches lie: a learned table at another size, or DINOv3's rotations."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def resize_positions(
    positions: np.ndarray, grid: tuple[int, int], prefix: int = 1, antialias: bool = False
) -> np.ndarray:
    """Resizes a [prefix + n², D] table as PyTorch's bicubic filter does. The prefix rows stay."""
    old = math.isqrt(len(positions) - prefix)
    if (old, old) == grid:
        return positions
    down, across = (_mixing(old, new, antialias) for new in grid)
    plane = positions[prefix:].reshape(old, old, -1)
    resized = np.einsum("yr,xc,rcd->yxd", down, across, plane, optimize=True)
    rows = resized.reshape(math.prod(grid), -1).astype(positions.dtype)
    return np.concatenate([positions[:prefix], rows])


def _mixing(old: int, new: int, antialias: bool) -> np.ndarray:
    """[new, old], along one axis."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    if antialias:  # The filter widens as it shrinks, and is cut off at the edges.
        mix = _cubic((np.arange(old) - centres) / max(old / new, 1), -0.5)
        return mix / mix.sum(axis=1, keepdims=True)
    taps, mix = np.floor(centres) + np.arange(-1, 3), np.zeros((new, old))
    places = np.arange(new)[:, None], np.clip(taps, 0, old - 1).astype(int)  # The edges repeat.
    np.add.at(mix, places, _cubic(taps - centres, -0.75))
    return mix


def _cubic(offset: np.ndarray, a: float) -> np.ndarray:
    t = np.minimum(np.abs(offset), 2)
    return np.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns each patch's queries and keys by its row and column. No other token is turned."""

    grid: tuple[int, int]
    prefix: int  # Tokens before the patches.
    base: float

    def angles(self, tokens: int, head_width: int) -> np.ndarray:
        """[tokens, head_width]. Channel i turns with the one half a head further on."""
        centres = ((np.arange(side) + 0.5) / side * 2 - 1 for side in self.grid)
        places = np.stack(np.meshgrid(*centres, indexing="ij"), axis=-1).reshape(-1, 2, 1)
        half = 2 * np.pi * places * self.base ** -np.arange(0, 1, 4 / head_width)
        angles = np.tile(half.reshape(len(places), -1), 2)
        return np.pad(angles, ((self.prefix, tokens), (0, 0)))[:tokens]

    def __call__(self, x: Float[Array, "B N H E"]) -> Float[Array, "B N H E"]:
        angles = self.angles(x.shape[1], x.shape[3])[:, None]
        first, second = jnp.split(x, 2, axis=-1)
        across = jnp.concatenate([-second, first], axis=-1)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        return (x * cos + across * sin).astype(x.dtype)
