"""The Vision Transformer. Its families, from supervised ViT to DINOv3, differ only in fields."""

import dataclasses
import math

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.errors import UserError
from pib_jax.inputs import InputSpec, Size, sides, size_of
from pib_jax.models.attention import QKV, AttentionShape
from pib_jax.models.block import BlockShape, append_shallow_prompts, run_block
from pib_jax.models.kernels import REFERENCE, Kernels
from pib_jax.models.layers import (
    LinearWeights,
    Norm,
    Place,
    Sites,
    embed_patches,
    patches_of,
    patchify,
    shared_weights,
)
from pib_jax.models.operations import BlockOperations, Operations
from pib_jax.models.positions import Rotary, resize_positions
from pib_jax.models.tuning import Tuning
from pib_jax.structs import LayerState, Tokens, Tree

_token_init = nn.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True)
class ViTSpec:
    width: int
    depth: int
    heads: int
    mlp_width: int
    patch: int
    eps: float = 1e-6
    gelu: str = "exact"  # Or "tanh".
    layer_scale: bool = False
    activation: str = "gelu"  # Or "quick_gelu" or "silu".
    gated: bool = False  # With "silu", the MLP is SwiGLU.
    pooling: str = "class_token"  # Or "attention", which has no class token.
    registers: int = 0  # Tokens without a position, between the class token and the patches.
    rotary_base: float = 0.0  # Above 0, rotations take the place of the table of positions.
    antialias: bool = False  # Whether that table is smoothed as it shrinks.
    embedding_norm: bool = False  # A LayerNorm before the first block.

    @property
    def class_token(self) -> bool:
        return self.pooling == "class_token"

    @property
    def prefix_tokens(self) -> int:
        """How many come before the patches."""
        return self.class_token + self.registers

    def module(self, tuning: Tuning) -> nn.Module:
        return ViT(self, tuning)

    def tokens(self, size: Size, shallow: int = 0) -> Tokens:
        grid = InputSpec(size).grid(self.patch)
        return Tokens(self.prefix_tokens + math.prod(grid) + shallow, self.prefix_tokens, grid)

    def block_shape(
        self, size: Size, shallow: int = 0, class_only: bool = False, padding: int = 0
    ) -> BlockShape:
        rotary = Rotary(self.tokens(size).grid, self.prefix_tokens, self.rotary_base)
        rotary_or_none = rotary if self.rotary_base else None
        attention = AttentionShape(self.heads, None, rotary_or_none, class_only, padding)
        form = self.gelu if self.activation == "gelu" else self.activation
        sizes = self.tokens(size, shallow), attention, self.mlp_width
        return BlockShape(*sizes, self.eps, form, self.layer_scale, self.gated)

    def check_image_size(self, size: Size) -> None:
        if any(side % self.patch for side in sides(size)):
            lower = size_of(*(max(side // self.patch, 1) * self.patch for side in sides(size)))
            upper = size_of(*(max(-(-side // self.patch), 2) * self.patch for side in sides(size)))
            raise UserError(
                f"data.image_size={size} is not a multiple of the backbone's {self.patch} px "
                f"patches. Use {lower} or {upper}."
            )

    def operations(self, size: Size, prompts: int = 0) -> Operations:
        patches = math.prod(self.tokens(size).grid)
        tokens = patches + self.prefix_tokens
        mlp_width = self.mlp_width * 3 // 2 if self.gated else self.mlp_width
        block = BlockOperations.of(tokens, tokens + prompts, self.width, mlp_width)
        embedding = 2 * patches * 3 * self.patch**2 * self.width
        pooling = 0 if self.class_token else 2 * block.projection
        return Operations(embedding + pooling, (block,) * self.depth, self.class_token)

    def fit_image_size(self, params: Tree, size: Size) -> Tree:
        if self.rotary_base:
            return params
        table = params["positions"], self.tokens(size).grid, self.class_token, self.antialias
        return {**params, "positions": resize_positions(*table)}


class ViT(nn.Module):
    spec: ViTSpec
    tuning: Tuning

    @nn.compact
    def __call__(
        self,
        images: Float[Array, "B Y X 3"],
        rng_keys: Array | None = None,
        pooled_only: bool = False,
    ) -> tuple[Float[Array, "B D"], tuple[LayerState, ...]]:
        spec, tuning, kernels = self.spec, self.tuning, self.tuning.kernels
        place = Place(0, spec.depth, rng_keys, shared_weights(self, tuning, spec.width))
        real = spec.tokens(size := size_of(*images.shape[1:3]))
        x = self._embed(images, Sites(self, tuning, place, patches_of(real)))
        count = x.shape[1]
        x = append_shallow_prompts(self, tuning, x, rng_keys, spec.depth)
        # cuDNN wants an even number of queries. One row more here spares a copy in every block.
        padding = x.shape[1] % 2 if kernels.pads else 0
        x = jnp.pad(x, ((0, 0), (0, padding), (0, 0))) if padding else x

        layers, first_is_enough = [], reads_first_token(spec, tuning)
        for index in range(spec.depth):
            class_only = pooled_only and index == spec.depth - 1 and first_is_enough
            shape = spec.block_shape(size, tuning.shallow_length, class_only, padding)
            x = run_block(self, shape, tuning, place := place._replace(block=index), x)
            tokens = kernels.materialise(x)[:, :count]
            pooled = kernels.first_token(x) if spec.class_token else tokens.mean(axis=1)
            layers.append(LayerState(tokens, pooled))

        x = layers[-1].pooled[:, None] if first_is_enough else x[:, :count]
        normed = Norm(spec.eps, kernels, name="norm")(x)
        x = Sites(self, tuning, place, real).adapt("norm", x, normed)
        features = x[:, 0] if spec.class_token else AttentionPool(shape, kernels, name="pool")(x)
        if tuning.mean_token:
            features = jnp.concatenate([features, x[:, spec.prefix_tokens :].mean(axis=1)], axis=-1)
        return features, tuple(layers)

    def _embed(self, images: Array, sites: Sites) -> Array:
        """The class token, the registers and the patches, as they enter the first block."""
        spec, kernels, patches = self.spec, self.tuning.kernels, patchify(images, self.spec.patch)

        def each(tokens: Array) -> Array:
            return jnp.broadcast_to(tokens, (len(images), *tokens.shape))

        x = sites.adapt("patch_embed", patches, embed_patches(patches, spec.width, kernels))
        if spec.class_token:
            token = self.param("class_token", _token_init, (spec.width,))
            x = jnp.concatenate([each(token[None]), x], axis=1)
        if not spec.rotary_base:
            x += self.param("positions", _token_init, x.shape[1:])
        if spec.registers:
            registers = self.param("registers", _token_init, (spec.registers, spec.width))
            before, after = jnp.split(x, [int(spec.class_token)], axis=1)
            x = jnp.concatenate([before, each(registers), after], axis=1)
        return Norm(spec.eps, kernels, name="embedding_norm")(x) if spec.embedding_norm else x


class AttentionPool(nn.Module):
    """SigLIP's pooling: one learned query attends to the tokens, and an MLP follows."""

    shape: BlockShape
    kernels: Kernels

    @nn.compact
    def __call__(self, tokens: Float[Array, "B N D"]) -> Float[Array, "B D"]:
        shape, kernels, (images, _, width) = self.shape, self.kernels, tokens.shape

        def dense(name: str, x: Array, outputs: int = width) -> Array:
            return kernels.dense(x, LinearWeights(name=name)(x.shape[-1], outputs))

        inputs = self.param("probe", _token_init, (width,))[None, None], tokens, tokens
        query, key, value = (
            dense(name, x).reshape(*x.shape[:2], shape.attention.heads, -1)
            for name, x in zip(QKV, inputs, strict=True)
        )
        mixed = REFERENCE.attend(query.repeat(images, axis=0), ((key, value),))
        x = dense("proj", mixed.reshape(-1, width))
        hidden = dense("fc1", Norm(shape.eps, kernels, name="norm")(x), shape.mlp_width)
        return x + dense("fc2", kernels.activate(hidden, shape.activation))


def reads_first_token(spec: ViTSpec, tuning: Tuning) -> bool:
    """Whether the features need nothing of the last block but its class token."""
    return spec.class_token and not tuning.mean_token and tuning.tokenwise


def prefix_tokens(architecture: object, tokens: int) -> int:
    """How many of a block's tokens come before the patches. Of an architecture that does not say,
    it is those that a square grid leaves over."""
    return getattr(architecture, "prefix_tokens", tokens - math.isqrt(tokens) ** 2)
