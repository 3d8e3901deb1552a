"""The part of augmentation that runs on a device: resizing, turning, mirroring and shifting."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from pib_jax.data.loading.loader import Plan
from pib_jax.data.loading.patches import Patches
from pib_jax.engine.devices import AXIS, Devices
from pib_jax.inputs import InputSpec
from pib_jax.structs import Batch, Tree

# The filter's weights are whole numbers of 1 / _UNIT. Every sum of weighted pixels is then a whole
# number below 2**24, which float32 holds exactly, in whatever order a device adds it up.
_UNIT = 2**15


@functools.cache
def make_finish(devices: Devices, input: InputSpec, side: int) -> Any:
    """`(patches) -> batch`, both split over this process's devices."""
    return _on_each(devices, functools.partial(finish, input=input, side=side))


@functools.cache
def make_draw(devices: Devices) -> Any:
    """`(plans, rows, labels) -> batches`. The rows, images or features, and labels are placed.

    `plans` is from `joined`, and split. Drawing several batches in one call spares the host.
    """

    def draw(plans: Int[Array, "B steps 3"], rows: jax.Array, labels: jax.Array) -> list[Batch]:
        def one(plan: Int[Array, "B 3"]) -> Batch:
            indices, turns, flips = plan.T
            chosen = rows[indices]
            if rows.ndim == 4:
                chosen = _turn_and_flip(chosen, turns, flips == 1)
            return Batch(chosen, labels[indices], jnp.ones(len(plan), bool))

        return list(map(Batch, *map(jnp.unstack, jax.vmap(one, in_axes=1)(plans))))

    return _on_each(devices, draw, placed=2)


def joined(plan: Plan) -> np.ndarray:
    return np.array(plan, np.int32).T


def _on_each(devices: Devices, function: Callable[..., Tree], placed: int = 0) -> Any:
    """Like `pmap`, but within this host: hosts may differ in their shapes and in their routes."""

    def on_device(share: Tree, *whole: jax.Array) -> Tree:
        batch = function(jax.tree.map(lambda leaf: leaf[0], share), *whole)
        return jax.tree.map(lambda leaf: leaf[None], batch)

    mesh, split = jax.sharding.Mesh(np.array(devices.local), (AXIS,)), jax.P(AXIS)
    specs = (split, *[jax.P()] * placed)
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=split)
    return jax.jit(mapped, out_shardings=jax.NamedSharding(mesh, split))


def finish(patches: Patches, input: InputSpec, side: int) -> Batch:
    """One device's batch. `side` is the one that `pack` gave."""
    pixels = jnp.asarray(patches.pixels)
    starts, heights, widths, tall, turns, flips = jnp.asarray(patches.table).T
    if side:
        size = input.shape[0]  # Only squares are cropped.
        # Each patch lies at the top left of its square. What lies beyond it gets no weight.
        row_starts = starts[:, None] + widths[:, None] * jnp.arange(side)  # [B, side]
        row = functools.partial(jax.lax.dynamic_slice_in_dim, pixels, slice_size=side)
        squares = jax.vmap(jax.vmap(row))(row_starts)  # [B, side, side, 3]
        # Like Pillow: one axis at a time, and back to 8 bits after each.
        squares = _where(tall == 1, squares.swapaxes(1, 2), squares)
        first, second = jnp.where(tall, heights, widths), jnp.where(tall, widths, heights)
        half_done = _resample("byxc,bix->byci", squares, _bicubic(first, size, side))
        images = _resample("byci,bjy->bjic", half_done, _bicubic(second, size, side))
        images = _where(tall == 1, images.swapaxes(1, 2), images)
    else:
        images = pixels.reshape(-1, *input.shape)
    images = _turn_and_flip(images, turns, flips == 1)
    return Batch(images, patches.labels, jnp.ones_like(starts, bool))


def _turn_and_flip(images: UInt8[Array, "B Y X 3"], turns: Any, flips: Any) -> jax.Array:
    """`np.rot90` of each image by its number of turns, then its mirror image where `flips`."""
    if images.shape[1] == images.shape[2]:  # A rectangle only gets half turns.
        images = _where(turns % 2 == 1, jnp.rot90(images, axes=(1, 2)), images)
    images = _where(turns >= 2, images[:, ::-1, ::-1], images)
    return _where(flips, images[:, :, ::-1], images)


def shifted(images: UInt8[Array, "B Y X 3"], keys: Array, most: Any) -> jax.Array:
    """Moves each image by up to `most` pixels down and across. Its edges fill the gap."""

    def move(image: Array, key: Array) -> Array:
        offsets = jnp.floor(jax.random.uniform(key, (2,)) * (2 * most + 1)).astype(int) - most
        rows, columns = (
            jnp.clip(jnp.arange(side) + offset, 0, side - 1)
            for side, offset in zip(image.shape[:2], offsets, strict=True)
        )
        return image[rows][:, columns]

    return jax.vmap(move)(images, keys)


def _where(chosen: jax.Array, changed: jax.Array, images: jax.Array) -> jax.Array:
    return jnp.where(chosen[:, None, None, None], changed, images)


def _bicubic(lengths: Int[Array, "B"], size: int, side: int) -> Float[Array, "B size side"]:
    """Pillow's filter from `lengths` pixels to `size`: Keys's cubic, widened where it shrinks."""
    length, source, target = lengths[:, None, None], jnp.arange(side), jnp.arange(size)[:, None]
    gap = abs((2 * source + 1) * size - (2 * target + 1) * length)  # Between the pixels' centres.
    x = gap / (2 * jnp.maximum(length, size))
    cubic = jnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights = jnp.where((x < 2) & (source < length), jnp.round(cubic * 2**18), 0)
    return jnp.round(weights * (_UNIT / weights.sum(axis=-1, keepdims=True)))


def _resample(subscripts: str, pixels: jax.Array, weights: jax.Array) -> jax.Array:
    """bfloat16 holds 8 bits: a pixel, or half of a weight. So two fast products are exact."""
    high = jnp.round(weights / 256) * 256
    pixels = pixels.astype(jnp.bfloat16)
    total = sum(
        jnp.einsum(subscripts, pixels, half.astype(pixels.dtype), preferred_element_type="float32")
        for half in (high, weights - high)
    )
    return jnp.clip(jnp.floor((total + _UNIT // 2) / _UNIT), 0, 255).astype(jnp.uint8)
