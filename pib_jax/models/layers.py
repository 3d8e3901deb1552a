"""Frozen layers. `params` holds their weights, and `peft` and `prompts` hold what trains."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pib_jax.models.kernels import Kernels, Linear
from pib_jax.models.peft import (
    DENSE_SITES,
    LoRA,
    Peft,
    apply_method,
    draws_noise,
    is_tokenwise,
    shared_slot,
)
from pib_jax.models.prompt_init import STANDARD_DEVIATION
from pib_jax.models.tuning import Tuning
from pib_jax.structs import Context, Tokens, Tree


class Place(NamedTuple):
    """Where in the backbone a layer lies, and in training the random keys for its noise."""

    block: Any  # Traced within a block, so that all blocks share one trace.
    blocks: Any
    keys: Array | None  # One per image.
    shared: Tree = None  # By method, the weights that its sites share.


class LinearWeights(nn.Module):
    @nn.compact
    def __call__(self, inputs: int, outputs: int, use_bias: bool = True) -> Linear:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (inputs, outputs))
        bias = self.param("bias", nn.initializers.zeros, (outputs,)) if use_bias else None
        return Linear(kernel, bias)


class Norm(nn.Module):
    eps: float
    kernels: Kernels

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return self.kernels.standardise(x, self.eps) * scale + bias


@dataclasses.dataclass(frozen=True)
class Sites:
    """The layers of a module whose outputs PEFT methods may change."""

    module: nn.Module
    tuning: Tuning
    place: Place
    tokens: Tokens
    padding: int = 0  # Rows after each image's tokens, which no method may mistake for one.

    def of_prompts(self, prompts: Float[Array, "B M D"]) -> "Sites":
        return dataclasses.replace(self, tokens=Tokens(prompts.shape[1]), padding=0)

    def methods(self, site: str) -> list[tuple[str, Peft]]:
        """Those that are applied to the site's output."""
        return [] if self._lone_lora(site) else self.tuning.peft_at(site)

    def adapt(self, site: str, x: Array, y: Array, layers: Sequence[Linear] = ()) -> Array:
        """Passes a site's output `y` through its methods, in float32. `layers` made it."""
        module, kernels, stored = self.module, self.tuning.kernels, y.dtype
        block, blocks, keys, shared = self.place
        context = Context(site, block, blocks, None, kernels.dtype, kernels.matmul, self.tokens)
        for name, method in self.methods(site):
            slot = f"{site}_{name}"
            if module.is_initializing() and not module.has_variable("peft", slot):
                fresh = method.init(module.make_rng("params"), x.shape[-1], y.shape[-1])
                module.put_variable("peft", slot, fresh)
            x, y = x.astype(jnp.float32), y.astype(jnp.float32)
            own = context._replace(frozen=_side_by_side(layers), shared=(shared or {}).get(name))
            edit = functools.partial(apply_method, method, module.get_variable("peft", slot))
            noisy = keys is not None and draws_noise(method)
            if is_tokenwise(method) and not noisy:
                y = edit(x, y, own)
            else:
                salted = _salted(keys, slot, block) if noisy else None
                y = self._by_image(edit, x, y, own, salted, is_tokenwise(method))
        return y.astype(stored)

    def _by_image(
        self, edit: Any, x: Array, y: Array, context: Context, keys: Any, tokenwise: bool
    ) -> Array:
        """One image and its key at a time, so neither its batch nor the device count matters."""
        padding = 0 if tokenwise else self.padding
        images = len(keys) if tokenwise else x.size // x.shape[-1] // (self.tokens.total + padding)

        def one(x: Array, y: Array, key: Array | None) -> Array:
            real = len(y) - padding * (context.site != "prompts")
            edited = edit(x[: len(x) - padding], y[:real], context._replace(key=key))
            return jnp.concatenate([edited, y[real:]])

        inputs, outputs = (rows.reshape(images, -1, rows.shape[-1]) for rows in (x, y))
        return jax.vmap(one)(inputs, outputs, keys).reshape(y.shape)

    def normed(self, site: str, norm: Norm, x: Array) -> Array:
        """A LayerNorm's output, as it goes into a matrix product."""
        dtype = self.tuning.kernels.activation_dtype
        return by_row(lambda rows: self.adapt(site, rows, norm(rows)).astype(dtype))(x)

    def weights(self, site: str, inputs: int, outputs: int, *names: str) -> list[Linear]:
        """The layers whose outputs, side by side, are the site's."""
        layers = [LinearWeights(name=name)(inputs, outputs) for name in names or [site]]
        if factors := self._lone_lora(site):
            pairs = zip(layers, jnp.split(factors[1], len(layers), axis=1), strict=True)
            return [layer._replace(down=factors[0], up=up) for layer, up in pairs]
        return layers

    def dense(self, site: str, x: Array, layer: Linear, out: Any = jnp.float32) -> Array:
        """A method adds to the output, so that is not rounded before it."""
        out = jnp.float32 if self.methods(site) else out
        return self.adapt(site, x, self.tuning.kernels.dense(x, layer, out), [layer])

    def _lone_lora(self, site: str) -> tuple[Array, Array] | None:
        """A LoRA that has a site to itself is left to the kernels, as a part of the layer."""
        methods = self.tuning.peft_at(site)
        # A subclass may compute something else.
        alone = site in DENSE_SITES and [type(method) for _, method in methods] == [LoRA]
        if not alone or self.module.is_initializing():
            return None
        name, lora = methods[0]
        weights: Tree = self.module.get_variable("peft", f"{site}_{name}")
        return weights["down"], vars(lora)["scale"] * weights["up"]


def _salted(keys: Any, slot: str, block: Any) -> Array:
    fold_in = jax.vmap(jax.random.fold_in, in_axes=(0, None))
    return fold_in(fold_in(keys, np.uint32(zlib.crc32(slot.encode()))), block)


def _side_by_side(layers: Sequence[Linear]) -> Tree:
    """In float32. XLA leaves this out for a method that does not read it."""
    if not layers:
        return None
    kernel = jnp.hstack([layer.kernel for layer in layers]).astype(jnp.float32)
    return {"kernel": kernel, "bias": jnp.hstack([layer.bias for layer in layers])}


def shared_weights(module: nn.Module, tuning: Tuning, width: int) -> Tree:
    """By method, those that all blocks of this width share."""
    found: Tree = {}
    for name, method in tuning.peft:
        if init := getattr(method, "init_shared", None):
            slot = shared_slot(name, width)
            if module.is_initializing():
                module.put_variable("peft", slot, init(module.make_rng("params"), width))
            found[name] = module.get_variable("peft", slot)
    return found


def by_row(layer: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Gives it a row per token. XLA's CPU code does not vectorise across a reshape."""
    return lambda x: layer(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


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


def patches_of(tokens: Tokens) -> Tokens:
    return Tokens(tokens.grid[0] * tokens.grid[1], 0, tokens.grid)


def patchify(images: Float[Array, "B Y X 3"], patch: int) -> Float[Array, "B N P"]:
    """Row-major patches, each flattened by row, column and channel."""
    batch, height, width, _ = images.shape
    cells = images.reshape(batch, height // patch, patch, width // patch, patch * 3)
    return cells.swapaxes(2, 3).reshape(batch, -1, patch * patch * 3)


def embed_patches(patches: Array, width: int, kernels: Kernels) -> Array:
    """Never in bfloat16, whose eight bits would drown a smooth image's detail in its brightness.

    That would double the error of all later tokens. Beside bfloat16 blocks, TF32 is fine enough.
    """
    layer = LinearWeights(name="patch_embed")(patches.shape[-1], width)
    precision = "highest" if kernels.dtype == jnp.float32 else "high"
    return jnp.matmul(patches, layer.kernel, precision=precision) + layer.bias
