"""Frozen layers. `params` holds their weights, and `peft` and `prompts` hold what trains."""

import zlib
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models import ops
from pib_jax.models.peft import Context, apply_method, takes_context
from pib_jax.models.prompt_init import STANDARD_DEVIATION
from pib_jax.models.tuning import Tuning
from pib_jax.structs import Tree


class Place(NamedTuple):
    """Where in the backbone a layer lies, and in training the random keys for its noise."""

    block: Any  # Traced within a block, so that all blocks share one trace.
    blocks: Any
    keys: Array | None  # One per image.


def adapt(module: nn.Module, tuning: Tuning, site: str, x: Array, y: Array, place: Place) -> Array:
    """Passes a site's output `y` through each PEFT method that names the site, in float32."""
    stored = y.dtype
    for name, method in tuning.peft:
        if site in method.sites:
            slot = f"{site}_{name}"
            if module.is_initializing() and not module.has_variable("peft", slot):
                fresh = method.init(module.make_rng("params"), x.shape[-1], y.shape[-1])
                module.put_variable("peft", slot, fresh)
            x, y = x.astype(jnp.float32), y.astype(jnp.float32)
            weights: Tree = module.get_variable("peft", slot)
            context = Context(site, place.block, place.blocks, None, tuning.dtype)
            if place.keys is not None and takes_context(method):
                y = _by_image(method, weights, x, y, context, place.keys, slot)
            else:
                y = apply_method(method, weights, x, y, context)
    return y.astype(stored)


def _by_image(
    method: Any, weights: Tree, x: Array, y: Array, context: Context, keys: Array, slot: str
) -> Array:
    """The method sees one image and its key at a time, so the device count changes no noise."""

    def one(x: Array, y: Array, key: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(key, zlib.crc32(slot.encode())), context.block)
        return apply_method(method, weights, x, y, context._replace(key=key))

    inputs, outputs = (rows.reshape(len(keys), -1, rows.shape[-1]) for rows in (x, y))
    return jax.vmap(one)(inputs, outputs, keys).reshape(y.shape)


class _Draw(nn.Module):
    """Its own module, so that drawing prompts takes no key from the layers beside them."""

    def __call__(self, shape: tuple[int, int]) -> Array:
        return STANDARD_DEVIATION * jax.random.normal(self.make_rng("params"), shape)


def prompt_slot(module: nn.Module, length: int, width: int) -> Float[Array, "M D"]:
    """The module's prompts. A run replaces their starting values, as `model.prompt_init` says."""
    prompts = module.variable("prompts", "tokens", lambda: _Draw()((length, width))).value
    if prompts.shape != (length, width):  # Flax checks the shapes of `params` alone.
        raise ValueError(f"{module.name} takes {(length, width)} prompts, not {prompts.shape}")
    return prompts


def drop(x: Array, rate: Any, rng_keys: Array, salt: Any, shape: tuple[int, ...]) -> Array:
    """Dropout with a mask of `shape` per image. A key per image hides the device count."""
    keep = jax.vmap(
        lambda key: jax.random.bernoulli(jax.random.fold_in(key, salt), 1 - rate, shape)
    )
    return jnp.where(keep(rng_keys), x / (1 - rate), 0.0)


def patchify(images: Float[Array, "B Y X 3"], patch: int) -> Float[Array, "B N P"]:
    """Row-major patches, each flattened by row, column and channel."""
    batch, height, width, _ = images.shape
    cells = images.reshape(batch, height // patch, patch, width // patch, patch * 3)
    return cells.swapaxes(2, 3).reshape(batch, -1, patch * patch * 3)


class Dense(nn.Module):
    features: int
    dtype: jnp.dtype
    use_bias: bool = True
    out: Any = jnp.float32
    low_rank: tuple[Array, Array] | None = None  # Their product is added to the kernel.

    @nn.compact
    def __call__(self, x: Array, scale: Array | None = None, add_bias: bool = True) -> Array:
        """`scale` multiplies the output. It goes into the weights, which are the smaller array."""
        shape = (x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, shape[1:]) if self.use_bias else None
        bias = bias if add_bias else None
        down, up = self.low_rank or (None, None)
        if scale is not None:
            kernel, bias, up = jax.tree.map(lambda weights: weights * scale, (kernel, bias, up))
        if down is None or up is None:
            return ops.dense(x, kernel.astype(self.dtype), bias, self.out)
        kernel += jax.lax.stop_gradient(ops.product("ik,ko->io", down, up, self.dtype))
        y = ops.dense(x, kernel.astype(self.dtype), bias, self.out)
        return ops.with_low_rank_gradients(y, x.astype(self.dtype), down, up)


class PatchEmbedding(nn.Module):
    """Never in bfloat16, whose eight bits would drown a smooth image's detail in its brightness.

    That would double the error of all later tokens. Beside bfloat16 blocks, TF32 is fine enough.
    """

    features: int
    dtype: jnp.dtype  # Of the blocks.

    @nn.compact
    def __call__(self, patches: Array) -> Array:
        shape = (patches.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        y = jnp.matmul(
            patches, kernel, precision="highest" if self.dtype == jnp.float32 else "high"
        )
        return y + self.param("bias", nn.initializers.zeros, (self.features,))


class Norm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return ops.standardise(x, self.eps) * scale + bias
