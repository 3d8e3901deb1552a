"""A block's self-attention, in which deep prompts are extra keys and values."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models.kernels.attention import append, in_eights
from pib_jax.models.layers import Sites, by_row
from pib_jax.models.positions import Rotary
from pib_jax.models.windows import Windows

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


def self_attention(
    sites: Sites, shape: AttentionShape, tokens: Float[Array, "B N D"], prompts: Array | None
) -> Float[Array, "B N_or_1 D"]:
    """Takes tokens and prompts after the norm, and gives what goes into the output layer."""
    block, kernels, windows = sites.module, sites.tuning.kernels, shape.windows
    recording = block.is_mutable_collection("intermediates")
    real, extra = tokens.shape[1] - shape.padding, 0 if prompts is None else prompts.shape[1]
    project = _projection(sites, tokens.shape[-1], key_bias=recording or shape.rotary is not None)

    context, keys, plain = tokens, None, not (shape.class_only or recording or sites.methods("qkv"))
    if kernels.pads and plain and extra <= tokens.shape[1]:
        # Projecting a few prompts for each image costs less than joining keys and then values.
        tokens, keys = by_row(kernels.materialise)(tokens), real + extra
        context = tokens[:, :real] if prompts is None else append(tokens[:, :real], prompts)
        context, prompts = by_row(kernels.materialise)(in_eights(context)), None
    query, key, value = project(tokens, context, 1 if shape.class_only else None)

    def heads(x: Array) -> Array:
        return x.reshape(*x.shape[:2], shape.heads, -1)

    if recording:
        block.sow("intermediates", "values", heads(value[:, :real]))
        nudge: Any = block.get_variable("nudges", "values")
        value = value if nudge is None else value + nudge.reshape(value.shape)
    if keys is None:
        key, value = key[:, :real], value[:, :real]
    bias = None
    if windows:
        table = (2 * windows.table_size - 1) ** 2, shape.heads
        bias = windows.bias(block.param("position_bias", nn.initializers.zeros, table))
        block.sow("intermediates", "places", windows.places())
        query, key, value = map(windows.split, (query, key, value))
    query, key, value = map(heads, (query, key, value))
    if shape.rotary:
        query, key = shape.rotary(query), shape.rotary(key)
    own = (query[:, : key.shape[1]], key, value)
    parts = [own] if prompts is None else [own, (*map(heads, project(prompts, prompts, None)),)]
    if recording:
        seen = (functools.reduce(append, x).astype(jnp.float32) for x in zip(*parts, strict=True))
        block.sow("intermediates", "attention", AttentionInputs(next(seen), next(seen), bias))
    mixed = kernels.attend(query, tuple((k, v) for _, k, v in parts), bias, keys)
    mixed = mixed.reshape(*mixed.shape[:2], -1)
    return windows.join(mixed) if windows else mixed


def _projection(sites: Sites, width: int, key_bias: bool) -> Callable[..., list[Array]]:
    """The query, key and value layers.

    Unless the keys are rotated, their bias adds the same to every logit of a row, and can be left
    out. DINOv2-B's reaches 80, which would leave bfloat16 no digits for the key itself.
    """
    kernels, layers = sites.tuning.kernels, sites.weights("qkv", width, width, *QKV)
    biases: list[Any] = [layer.bias for layer in layers]

    def project(tokens: Array, context: Array, queries: int | None) -> list[Array]:
        """Queries for the first so many tokens, and keys and values for all of the context."""
        rows, out = context.reshape(-1, width), kernels.activation_dtype
        if sites.methods("qkv"):  # They see the three layers as one.
            qkv = jnp.concatenate([kernels.dense(rows, x._replace(bias=None)) for x in layers], -1)
            qkv = sites.adapt("qkv", rows, qkv + jnp.concatenate(biases))
            query, key, value = (x.reshape(tokens.shape) for x in jnp.split(qkv, 3, -1))
            key = key if key_bias else key - biases[1]
            return [x.astype(out) for x in (query[:, :queries], key, value)]
        copies = [x.reshape(context.shape) for x in kernels.apart(rows)]
        inputs = (copies[0] if tokens is context else tokens)[:, :queries], *copies[1:]
        used = layers[0], layers[1] if key_bias else layers[1]._replace(bias=None), layers[2]
        each = (by_row(functools.partial(kernels.dense, layer=one, out=out)) for one in used)
        return [layer(x) for layer, x in zip(each, inputs, strict=True)]

    return project
