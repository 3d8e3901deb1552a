"""Attention in which prompts are extra keys and values.

G is the number of groups that attend within themselves: images, or Swin's windows.
K is a number of keys. E is the width of a head.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models.ops import product
from pib_jax.models.tuning import Tuning

KeysValues = tuple[Array, Array]
Parts = tuple[KeysValues, ...]


class AttentionInputs(NamedTuple):
    """What a block attends with, recorded for diagnostics. Prompts come after the real tokens."""

    query: Array  # [G, N + M, H, E]
    key: Array  # [G, N + M, H, E]
    bias: Array | None  # [windows or 1, H, N, N], among the real tokens; prompts have none.


def cudnn_takes(head_width: int) -> bool:
    """The limits are those of Ampere, the first cards with fused attention."""
    return head_width % 8 == 0 and head_width <= 128


def attend(
    query: Float[Array, "G N H E"],
    tokens: KeysValues,
    prompts: KeysValues | None,
    bias: Float[Array, "W H N K"] | None,
    tuning: Tuning,
) -> Float[Array, "G N H E"]:
    """Softmax attention over the tokens' keys and the prompts'.

    `prompts` are [1, M, H, E], or one set per image. `bias` repeats every W groups.
    """
    _, queries, _, head_width = query.shape
    if tuning.attention != "xla" and bias is None and queries > 1:
        key, value = tokens if prompts is None else map(append, tokens, prompts)
        return attend_padded(query, in_eights(key), in_eights(value), key.shape[1], tuning)
    parts = (tokens, prompts) if prompts else (tokens,)
    query, parts = jax.tree.map(
        lambda x: x.astype(jnp.float32).transpose(2, 0, 1, 3), (query * head_width**-0.5, parts)
    )
    bias = None if bias is None else bias.swapaxes(0, 1)
    mixed = _attend(query, parts, bias, tuning.dtype, tuning.keep_attention)
    return mixed.astype(tuning.stored).transpose(1, 2, 0, 3)


def attend_padded(query: Array, key: Array, value: Array, keys: int, tuning: Tuning) -> Array:
    """Attention over the first `keys` keys, through JAX's own call.

    To be differentiated, cuDNN needs even lengths. The caller has seen to that.
    """
    (groups, queries, *_), cudnn = query.shape, tuning.attention == "cudnn"
    mixed = jax.nn.dot_product_attention(
        (query if cudnn else in_eights(query)).astype(tuning.dtype),
        key.astype(tuning.dtype),
        value.astype(tuning.dtype),
        key_value_seq_lengths=jnp.full(groups, keys, jnp.int32) if keys < key.shape[1] else None,
        implementation="cudnn" if cudnn else "xla",
    )
    return mixed[:, :queries].astype(tuning.stored)


def in_eights(x: Float[Array, "G K ..."]) -> Array:
    """Padded for tensor cores. Left to XLA, that would cost a copy of the attention weights."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % 8), *[(0, 0)] * (x.ndim - 2)])


def append(groups: Float[Array, "G N ..."], extra: Float[Array, "B M ..."]) -> Array:
    """Appends `extra`, which is shared (B = 1) or per image, to each of an image's groups."""
    copies = (len(extra), len(groups) // len(extra), *extra.shape[1:])
    extra = jnp.broadcast_to(extra[:, None], copies).reshape(-1, *extra.shape[1:])
    return jnp.concatenate([groups, extra], axis=1)


# Below, heads come first, and the keys stay in two parts that share one softmax. So the prompts
# are never copied for each image, and XLA's CPU code meets no concatenation, which it runs slowly.


def _stacked(x: Array, part: Array) -> Array:
    """[H, ·, N, ·] as one matrix for each head and part [H, P, K, E].

    With two batch axes, XLA's CPU code would multiply in float32 whatever the operands are.
    """
    return x.reshape(part.shape[0] * part.shape[1], -1, x.shape[-1])


def _against(rows: Array, part: Array, equation: str, dtype: Any) -> Array:
    """Multiplies [H, G, N, ·] by a part; groups that share a part go as one matrix."""
    result = product(equation, _stacked(rows, part), _stacked(part, part), dtype)
    return result.reshape(*rows.shape[:3], -1)


def _onto(part: Array, weights: Array, rows: Array, dtype: Any) -> Array:
    """Σ over queries of weights [H, G, N, K] × rows [H, G, N, E], in the shape of `part`."""
    result = product("pnk,pne->pke", _stacked(weights, part), _stacked(rows, part), dtype)
    return result.reshape(part.shape)


def _logits(query: Array, parts: Parts, bias: Array | None, dtype: Any) -> list[Array]:
    first, *rest = (_against(query, key, "pne,pke->pnk", dtype) for key, _ in parts)
    if bias is not None:
        first = (first.reshape(len(bias), -1, *bias.shape[1:]) + bias[:, None]).reshape(first.shape)
    return [first, *rest]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _attend(query: Array, parts: Parts, bias: Array | None, dtype: Any, keep: bool) -> Array:
    return _forward(query, parts, bias, dtype, keep)[0]


def _forward(query: Array, parts: Parts, bias: Array | None, dtype: Any, keep: bool) -> Any:
    query, parts = jax.tree.map(lambda x: x.astype(dtype), (query, parts))
    logits = _logits(query, parts, bias, dtype)
    peak = functools.reduce(jnp.maximum, (x.max(axis=-1, keepdims=True) for x in logits))
    weights = [jnp.exp(x - peak) for x in logits]
    if dtype != jnp.float32:  # The products round them anyway, so only that copy is stored.
        weights = jax.lax.optimization_barrier([x.astype(dtype) for x in weights])
    sums = (x.sum(axis=-1, keepdims=True, dtype=jnp.float32) for x in weights)
    total = functools.reduce(jnp.add, sums)
    pairs = zip(weights, parts, strict=True)
    mixed = sum(_against(x, value, "pnk,pke->pne", dtype) for x, (_, value) in pairs) / total
    return mixed, (query, parts, bias, weights if keep else peak, total, mixed)


def _backward(dtype: Any, keep: bool, saved: Any, grad: Array) -> tuple[Array, Parts, Array | None]:
    if not keep:  # Or XLA finds the forward pass's weights, and keeps those.
        saved, grad = jax.lax.optimization_barrier((saved, grad))
    query, parts, bias, unscaled, total, mixed = saved
    if not keep:
        peak = unscaled
        unscaled = [jnp.exp(x - peak).astype(dtype) for x in _logits(query, parts, bias, dtype)]
    grad = grad / total  # Cheaper than dividing the weights.
    mean_pull = (grad * mixed).sum(axis=-1, keepdims=True)
    grad_query, grad_parts, grad_bias = jnp.zeros_like(grad), [], None
    for weights, (key, value) in zip(unscaled, parts, strict=True):
        grad_logits = weights * (_against(grad, value, "pne,pke->pnk", dtype) - mean_pull)
        if bias is not None and grad_bias is None:  # Dead code, unless the backbone trains.
            grad_bias = grad_logits.reshape(len(bias), -1, *bias.shape[1:]).sum(axis=1)
        grad_query += _against(grad_logits, key, "pnk,pke->pne", dtype)
        grad_parts.append(
            (_onto(key, grad_logits, query, dtype), _onto(value, weights, grad, dtype))
        )
    return grad_query, tuple(grad_parts), grad_bias


_attend.defvjp(_forward, _backward)
