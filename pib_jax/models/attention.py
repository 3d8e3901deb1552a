"""Attention in which prompts are extra keys and values.

G is the number of groups that attend within themselves: images, or Swin's windows.
K is the number of keys, N + M. E is the width of a head.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models.ops import product


class AttentionInputs(NamedTuple):
    """What a block attends with, recorded for diagnostics. Prompts come after the real tokens."""

    query: Array  # [G, N + M, H, E]; the real tokens alone come first.
    key: Array  # [G, N + M, H, E]
    bias: Array | None  # [windows or 1, H, N, N + M], for the real tokens' queries.


def cudnn_accepts(queries: int, keys: int, head_width: int, biased: bool, dtype: Any) -> bool:
    """Whether cuDNN's fused attention can compute and differentiate this shape."""
    odd = queries % 2 == 1 or keys % 2 == 1
    fits = head_width % 8 == 0 and head_width <= 128 and queries > 1
    return dtype == jnp.bfloat16 and fits and not (biased and odd)


def attend(
    query: Float[Array, "G N H E"],
    key: Float[Array, "G K H E"],
    value: Float[Array, "G K H E"],
    bias: Float[Array, "W H N K"] | None,
    dtype: Any,
    kernel: str,
) -> Float[Array, "G N H E"]:
    """Softmax attention. `bias` is frozen, and repeats every W groups."""
    groups, queries, _, head_width = query.shape
    if kernel == "cudnn" and cudnn_accepts(
        queries, key.shape[1], head_width, bias is not None, dtype
    ):
        if bias is not None:
            bias = jnp.tile(bias.astype(dtype), (groups // len(bias), 1, 1, 1))
        operands = (x.astype(dtype) for x in (query, key, value))
        fused = jax.nn.dot_product_attention(*operands, bias=bias, implementation="cudnn")
        return fused.astype(jnp.float32)
    heads_first = (x.swapaxes(1, 2) for x in (query * head_width**-0.5, key, value))
    return _attend(*heads_first, bias, dtype).swapaxes(1, 2)


def _logits(query: Array, key: Array, bias: Array | None, dtype: Any) -> Array:
    logits = product("ghne,ghke->ghnk", query, key, dtype)
    if bias is None:
        return logits
    return (logits.reshape(-1, *bias.shape) + bias).reshape(logits.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(query: Array, key: Array, value: Array, bias: Array | None, dtype: Any) -> Array:
    return _forward(query, key, value, bias, dtype)[0]


def _forward(
    query: Array, key: Array, value: Array, bias: Array | None, dtype: Any
) -> tuple[Array, tuple[Any, ...]]:
    query, key, value = (x.astype(dtype) for x in (query, key, value))
    weights = jax.nn.softmax(_logits(query, key, bias, dtype)).astype(dtype)
    mixed = product("ghnk,ghke->ghne", weights, value, dtype)
    return mixed, (query, key, value, weights)


def _backward(dtype: Any, saved: tuple[Any, ...], grad: Array) -> tuple[Any, ...]:
    query, key, value, weights = saved
    pull = product("ghne,ghke->ghnk", grad, value, dtype)
    grad_logits = weights * (pull - (weights * pull).sum(axis=-1, keepdims=True))
    return (
        product("ghnk,ghke->ghne", grad_logits, key, dtype),
        product("ghnk,ghne->ghke", grad_logits, query, dtype),
        product("ghnk,ghne->ghke", weights, grad, dtype),
        None,
    )


_attend.defvjp(_forward, _backward)
