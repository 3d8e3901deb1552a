"""A block's self-attention, in which deep prompts are extra keys and values."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pib_jax.models.kernels.attention import append, in_eights
from pib_jax.models.layers import Sites, by_row
from pib_jax.models.positions import Rotary
from pib_jax.models.windows import Windows
from pib_jax.structs import Tree

QKV = ("query", "key", "value")


@dataclasses.dataclass(frozen=True)
class AttentionShape:
    heads: int
    windows: Windows | None = None
    rotary: Rotary | None = None
    class_only: bool = False  # Only the first token has a query, and so an output.
    padding: int = 0  # Rows after the tokens. Nothing attends to them.


class AttentionInputs(NamedTuple):
    """What a block attends with, recorded for diagnostics. Prompts come after the real tokens."""

    query: Array  # [groups, N + M, H, E]
    key: Array  # [groups, N + M, H, E]
    bias: Array | None  # [windows or 1, H, N, N]; deep prompts have none.


def split_qkv(fused: Tree) -> Tree:
    """The query, key and value layers, from their NumPy weights side by side."""
    thirds = {name: np.split(weights, 3, axis=-1) for name, weights in fused.items()}
    return {part: {name: x[i] for name, x in thirds.items()} for i, part in enumerate(QKV)}


def self_attention(
    sites: Sites, shape: AttentionShape, tokens: Float[Array, "B N D"], prompts: Array | None
) -> Float[Array, "B N_or_1 D"]:
    """Takes tokens and prompts after the norm, and gives what goes into the output layer."""
    block, kernels, windows = sites.module, sites.tuning.kernels, shape.windows
    recording = block.is_mutable_collection("intermediates")
    project = _projection(sites, shape.heads, tokens.shape[-1], recording or bool(shape.rotary))

    # Keys and values come from the context. On a GPU, a few prompts cost least as a part of it.
    context, keys = tokens, tokens.shape[1] - shape.padding
    few = prompts is None or prompts.shape[1] <= tokens.shape[1]
    plain = not (windows or shape.class_only or recording or sites.methods("qkv"))
    if joined := kernels.pads and few and plain:
        tokens = by_row(kernels.materialise)(tokens)
        context = tokens[:, :keys] if prompts is None else append(tokens[:, :keys], prompts)
        keys, prompts = context.shape[1], None
        context = by_row(kernels.materialise)(in_eights(context))

    query, key, value = project(sites, tokens, context, 1 if shape.class_only else None)
    if shape.rotary:
        query, key = shape.rotary(query), shape.rotary(key)
    if not joined:
        key, value = key[:, :keys], value[:, :keys]
    if recording:
        block.sow("intermediates", "values", value)
        value += block.get_variable("nudges", "values", 0)
    bias = None
    if windows:
        table = (2 * windows.table_size - 1) ** 2, shape.heads
        bias = windows.bias(block.param("position_bias", nn.initializers.zeros, table))
        block.sow("intermediates", "places", windows.places())
        query, key, value = map(windows.split, (query, key, value))

    parts = [[query[:, :keys], key, value]]
    parts += [] if prompts is None else [project(sites.of_prompts(prompts), prompts, prompts, None)]
    if recording:
        seen = [functools.reduce(append, x).astype(jnp.float32) for x in zip(*parts, strict=True)]
        block.sow("intermediates", "attention", AttentionInputs(seen[0], seen[1], bias))
    mixed = kernels.attend(
        query, tuple((k, v) for _, k, v in parts), bias, keys if joined else None
    )
    mixed = mixed.reshape(*mixed.shape[:2], -1)
    return windows.join(mixed) if windows else mixed


def _projection(sites: Sites, heads: int, width: int, key_bias: bool) -> Callable[..., list[Array]]:
    """The query, key and value layers.

    Unless the keys are rotated, their bias adds the same to every logit of a row, and can be left
    out. DINOv2-B's reaches 80, which would leave bfloat16 no digits for the key itself.
    """
    kernels, layers = sites.tuning.kernels, sites.weights("qkv", width, width, *QKV)
    whole, biases, out = [*layers], [layer.bias for layer in layers], kernels.activation_dtype
    layers[1] = layers[1] if key_bias else layers[1]._replace(bias=None)

    def project(sites: Sites, tokens: Array, context: Array, queries: int | None) -> list[Array]:
        """Queries for the first so many tokens, and keys and values for all of the context."""
        rows = context.reshape(-1, width)
        if sites.methods("qkv"):  # They see the three layers as one, with all its biases.
            qkv = jnp.concatenate([kernels.dense(rows, x._replace(bias=None)) for x in layers], -1)
            qkv = sites.adapt("qkv", rows, qkv + jnp.hstack(biases), whole)
            query, key, value = jnp.split(qkv, 3, -1)
            query = query.reshape(tokens.shape)[:, :queries]
            outputs = [query, key if key_bias else key - biases[1], value]
        elif tokens is context and queries is None:
            outputs = kernels.dense_each(rows, layers, out)
        else:
            query = kernels.dense(tokens[:, :queries].reshape(-1, width), layers[0], out)
            outputs = [query, *kernels.dense_each(rows, layers[1:], out)]
        return [x.reshape(len(tokens), -1, heads, width // heads).astype(out) for x in outputs]

    return project
