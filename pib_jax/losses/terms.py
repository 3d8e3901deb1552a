"""The single terms of the objective (arXiv 2607.21973)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from pib_jax.methods.pace import consistency
from pib_jax.models.kernels.attention import in_eights
from pib_jax.models.kernels.dense import product
from pib_jax.registry import OUTPUT_LOSSES, REGULARISERS
from pib_jax.structs import LayerState

EPS = 1e-8
_UNLIKE = 0.5  # Where every pair is more alike, the batch is as good as one class.


@functools.partial(jax.jit, static_argnums=1)
def compression_per_image(
    tokens: Float[Array, "B N D"], dtype: Any = jnp.float32
) -> Float[Array, "B"]:
    """Summed squared off-diagonal entries of C = HᵀH / N, where H holds the unit-length tokens.

    The two matrix products take operands in `dtype`. Every sum is in float32.
    """
    return _compression(tokens.astype(jnp.float32), dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compression(tokens: Array, dtype: Any) -> Array:
    return _compression_and_gradient(tokens, dtype)[0]


@_compression.defjvp
def _compression_jvp(
    dtype: Any, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    value, gradient = _compression_and_gradient(primals[0], dtype)
    return value, (gradient * tangents[0]).sum(axis=(1, 2))


def _compression_and_gradient(tokens: Array, dtype: Any) -> tuple[Array, Array]:
    """Written out, the gradient takes one product and half of autodiff's passes over the tokens."""
    _, count, width = tokens.shape
    rounded = tokens.astype(dtype)  # All parts read these, so that their differences are exact.
    if dtype != jnp.float32:  # Tensor cores take rows in eights, and a zero token adds nothing.
        rounded = jax.lax.optimization_barrier(in_eights(rounded))
    rows = rounded.astype(jnp.float32)
    squared_length = jnp.square(rows).sum(axis=2, keepdims=True)  # [B, N, 1]
    zero = squared_length == 0  # Such a token gets a zero gradient.
    length = jnp.sqrt(jnp.where(zero, 1.0, squared_length))
    inverse = jnp.where(zero, 0.0, 1 / (length + EPS))
    unit = rows * inverse
    # `pull` is a quarter of the gradient with respect to `unit`, and `along` its part along `unit`.
    if count >= width:
        off_diagonal = product("bnd,bne->bde", unit, unit, dtype) * (1 - jnp.eye(width))
        excess = jnp.square(off_diagonal).sum(axis=(1, 2))
        pull = product("bnd,bde->bne", unit, off_diagonal, dtype)
        along = (pull * unit).sum(axis=2, keepdims=True)
    else:
        # ‖HᵀH‖ = ‖HHᵀ‖, and scaling that small matrix spares a normalised copy of the tokens.
        across = inverse.swapaxes(1, 2)
        cosines = product("bnd,bmd->bnm", rounded, rounded, dtype) * inverse * across
        by_token = jnp.square(cosines).sum(axis=2, keepdims=True)
        diagonal = jnp.square(unit).sum(axis=1, keepdims=True)  # [B, 1, D]
        excess = by_token.sum(axis=(1, 2)) - jnp.square(diagonal).sum(axis=(1, 2))
        pull = product("bnm,bmd->bnd", cosines * across, rounded, dtype, dtype) - unit * diagonal
        along = by_token - (jnp.square(unit) * diagonal).sum(axis=2, keepdims=True)
    gain = (excess > 0)[:, None, None] * inverse * (4 / count**2)
    gradient = (gain * (pull - rows * (along / length)))[:, :count]
    return jnp.maximum(excess / count**2, 0.0), gradient


def compression(tokens: Float[Array, "B N D"]) -> Float[Array, ""]:
    """Redundancy between a layer's feature dimensions, averaged over the batch."""
    return compression_per_image(tokens).mean()


def class_scatter(
    pooled: Float[Array, "B D"], labels: Int[Array, "B"] | Float[Array, "B B"]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The within-class and between-class scatter.

    Within: summed squared distance to the class mean, averaged over classes with two or more
    samples. Between: summed squared distance between class means, over ordered pairs.

    In place of classes it takes a likeness from 0 to 1 for each pair of samples, with 1 on the
    diagonal. Each sample then has a mean of its own, and stands for a share of a class.
    """
    # Both ignore a shift. Early class tokens are nearly equal, so removing one keeps digits.
    pooled = pooled.astype(jnp.float32)
    pooled = pooled - jax.lax.stop_gradient(pooled[0])
    peers = _likeness(labels)
    members = peers.sum(axis=1, keepdims=True)  # [B, 1]
    means = jnp.matmul(peers / members, pooled, precision="highest")  # [B, D]
    repeated = (jnp.minimum(members - 1, 1) / members).sum()
    within = jnp.square(pooled - means).sum() / jnp.maximum(repeated, 1)
    classes = (1 / members).sum()
    centre = (means / members).sum(axis=0) / classes
    # Σ over ordered pairs of ‖μk − μj‖² = 2 K Σ ‖μk − mean μ‖².
    between = 2 * classes * (jnp.square(means - centre) / members).sum()
    return within, between


def sufficiency(
    pooled: Float[Array, "B D"], labels: Int[Array, "B"] | Float[Array, "B B"]
) -> Float[Array, ""]:
    """Within-class over between-class scatter; 0 if no class repeats or only one is present."""
    within, between = class_scatter(pooled, labels)
    several = (_likeness(labels) < _UNLIKE).any()
    return jnp.where(several, within, 0.0) / (between + EPS)


def _likeness(labels: Array) -> Array:
    return (labels if labels.ndim == 2 else labels[:, None] == labels[None, :]).astype(jnp.float32)


def path_penalty(quality: Float[Array, "L"], delta: ArrayLike) -> Float[Array, ""]:
    """How far `quality` rises from each layer to the next, beyond the earlier layer's margin."""
    margins = jnp.broadcast_to(delta, quality.shape)[:-1]
    return jax.nn.relu(jnp.diff(quality.astype(jnp.float32)) - margins).sum()


def cross_entropy(
    logits: Float[Array, "B C"], labels: Int[Array, "B"], smoothing: ArrayLike = 0.0
) -> Float[Array, ""]:
    """Mean cross-entropy against (1 − smoothing) × one-hot + smoothing / C."""
    return cross_entropies(logits, soft_targets(labels, logits.shape[-1], smoothing)).mean()


def soft_targets(
    labels: Int[Array, "B"], classes: int, smoothing: ArrayLike
) -> Float[Array, "B C"]:
    return jax.nn.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes


def cross_entropies(logits: Float[Array, "B C"], targets: Float[Array, "B C"]) -> Float[Array, "B"]:
    return -(targets * jax.nn.log_softmax(logits.astype(jnp.float32))).sum(axis=-1)


class Regulariser(NamedTuple):
    """A penalty on one layer, in two steps so that it is the same on any number of devices."""

    measure: Callable[[LayerState], Array]
    """Runs on each device, and returns one row per image."""
    reduce: Callable[[Array, Array], Array]
    """Takes the rows and labels of the whole batch, and returns a scalar."""
    normalise: bool = True
    """False leaves it at its own scale, whatever the objective does with the others."""


def compression_in(dtype: Any) -> Regulariser:
    """Compression, with its matrix products in this dtype."""
    return Regulariser(
        lambda layer: compression_per_image(layer.tokens, dtype), lambda rows, _: rows.mean()
    )


REGULARISERS["compression"] = compression_in(jnp.float32)
REGULARISERS["sufficiency"] = Regulariser(lambda layer: layer.pooled, sufficiency)
OUTPUT_LOSSES["pace"] = consistency
