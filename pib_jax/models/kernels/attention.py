"""Softmax attention over keys and values that come in parts: the tokens', and then the prompts'.

G is the number of groups that attend within themselves: images, or Swin's windows. K is a number
of keys, and E the width of a head. A bias covers the first part, and repeats every W groups.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models.kernels.dense import product

Parts = tuple[tuple[Array, Array], ...]
"""Keys and values: first [G, K, H, E], and then any that an image or the whole batch shares."""


def append(groups: Float[Array, "G N ..."], extra: Float[Array, "B M ..."]) -> Array:
    """Appends `extra`, which is shared (B = 1) or per image, to each of an image's groups."""
    copies = (len(extra), len(groups) // len(extra), *extra.shape[1:])
    extra = jnp.broadcast_to(extra[:, None], copies).reshape(-1, *extra.shape[1:])
    return jnp.concatenate([groups, extra], axis=1)


def in_eights(x: Float[Array, "G K ..."]) -> Array:
    """Padded for tensor cores. Left to XLA, that would cost a copy of the attention weights."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % 8), *[(0, 0)] * (x.ndim - 2)])


def _joined(parts: Parts) -> list[Array]:
    return [functools.reduce(append, arrays) for arrays in zip(*parts, strict=True)]


def reference_logits(
    query: Array, key: Array, bias: Array | None, dtype: Any = jnp.float32
) -> Float[Array, "G H N K"]:
    logits = product("gnhe,gkhe->ghnk", query, key, dtype) / query.shape[-1] ** 0.5
    if bias is None:
        return logits
    rows, columns = logits.shape[2] - bias.shape[2], logits.shape[3] - bias.shape[3]
    bias = jnp.pad(bias, ((0, 0), (0, 0), (0, rows), (0, columns)))
    return (logits.reshape(-1, *bias.shape) + bias).reshape(logits.shape)


def reference(
    query: Array, parts: Parts, bias: Array | None, keys: int | None, dtype: Any
) -> Array:
    key, value = (x[:, :keys] for x in _joined(parts))
    weights = jax.nn.softmax(reference_logits(query, key, bias, dtype))
    return product("ghnk,gkhe->gnhe", weights, value, dtype)


def cudnn_takes(head_width: int) -> bool:
    """The limits are those of Ampere, the first cards with fused attention."""
    return head_width % 8 == 0 and head_width <= 128


def padded(query: Array, parts: Parts, keys: int | None, dtype: Any, cudnn: bool) -> Array:
    """Through JAX's own call. To be differentiated, cuDNN needs an even number of queries."""
    (groups, queries, *_), (key, value) = query.shape, _joined(parts)
    keys = keys or key.shape[1]
    mixed = jax.nn.dot_product_attention(
        (query if cudnn else in_eights(query)).astype(dtype),
        in_eights(key).astype(dtype),
        in_eights(value).astype(dtype),
        key_value_seq_lengths=jnp.full(groups, keys, jnp.int32) if keys % 8 else None,
        implementation="cudnn" if cudnn else "xla",
    )
    return mixed[:, :queries]


def split(query: Array, parts: Parts, bias: Array | None, dtype: Any, keep: bool) -> Array:
    """The parts stay apart and share one softmax. Below, heads come first.

    So prompts are never copied for each image, and a CPU meets no concatenation, which is slow.
    """
    query, parts = jax.tree.map(
        lambda x: x.astype(jnp.float32).transpose(2, 0, 1, 3),
        (query * query.shape[-1] ** -0.5, parts),
    )
    bias = None if bias is None else bias.swapaxes(0, 1)
    return _attend(query, parts, bias, dtype, keep).transpose(1, 2, 0, 3)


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
