"""Frozen layers. `params` holds their weights, and `peft` and `prompts` hold what trains."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models import ops
from pib_jax.models.tuning import Tuning


def adapt(module: nn.Module, tuning: Tuning, site: str, x: Array, y: Array) -> Array:
    """Passes a site's output `y` through each PEFT method that names the site."""
    for name, method in tuning.peft:
        if site in method.sites:
            slot = f"{site}_{name}"
            if module.is_initializing() and not module.has_variable("peft", slot):
                fresh = method.init(module.make_rng("params"), x.shape[-1], y.shape[-1])
                module.put_variable("peft", slot, fresh)
            y = method.apply(module.get_variable("peft", slot), x, y, tuning.dtype)
    return y


def prompt_slot(module: nn.Module, length: int, width: int) -> Float[Array, "M D"]:
    """The module's prompts. Their starting values are set in `prompt_init`."""
    prompts = module.variable("prompts", "tokens", jnp.zeros, (length, width)).value
    if prompts.shape != (length, width):  # Flax checks the shapes of `params` alone.
        raise ValueError(f"{module.name} takes {(length, width)} prompts, not {prompts.shape}")
    return prompts


def drop(x: Array, rate: Any, noise: Array, salt: Any, shape: tuple[int, ...]) -> Array:
    """Dropout with a mask of `shape` per image. A key per image hides the device count."""
    keep = jax.vmap(
        lambda key: jax.random.bernoulli(jax.random.fold_in(key, salt), 1 - rate, shape)
    )
    return jnp.where(keep(noise), x / (1 - rate), 0.0)


def patchify(images: Float[Array, "B Y X 3"], patch: int) -> Float[Array, "B N P"]:
    """Row-major patches, each flattened by row, column and channel."""
    batch, height, width, _ = images.shape
    cells = images.reshape(batch, height // patch, patch, width // patch, patch * 3)
    return cells.swapaxes(2, 3).reshape(batch, -1, patch * patch * 3)


class Dense(nn.Module):
    features: int
    dtype: jnp.dtype
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        y = ops.frozen_matmul(x, kernel.astype(self.dtype))
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y


class Norm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return ops.standardise(x, self.eps) * scale + bias
