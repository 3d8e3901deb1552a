"""The single terms of the objective (arXiv 2607.21973), and the table of regularisers."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from pib_jax.structs import LayerState

EPS = 1e-8


@jax.custom_jvp
def _gram(rows: Float[Array, "B R K"]) -> Float[Array, "B R R"]:
    return jnp.einsum("brk,bsk->brs", rows, rows, precision="highest")


@_gram.defjvp
def _gram_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Using the symmetry leaves one matrix product in the backward pass, not two.
    half = jnp.einsum("brk,bsk->brs", tangents[0], primals[0], precision="highest")
    return _gram(primals[0]), half + half.swapaxes(1, 2)


def _inverse_length(squared: Array) -> Array:
    """1 / (length + eps), with a zero gradient for a zero token."""
    zero = squared == 0
    return 1 / (jnp.where(zero, 0.0, jnp.sqrt(jnp.where(zero, 1.0, squared))) + EPS)


@jax.jit
def compression_per_image(tokens: Float[Array, "B N D"]) -> Float[Array, "B"]:
    """Summed squared off-diagonal entries of C = HᵀH / N, where H holds the unit-length tokens."""
    tokens = tokens.astype(jnp.float32)
    _, count, width = tokens.shape
    squares = jnp.square(tokens)
    inverse = _inverse_length(squares.sum(axis=2))  # [B, N]
    if count >= width:
        correlation = _gram((tokens * inverse[..., None]).swapaxes(1, 2)) / count  # [B, D, D]
        return jnp.square(correlation * (1 - jnp.eye(width))).sum(axis=(1, 2))
    # ‖HᵀH‖ = ‖HHᵀ‖, and scaling the small Gram matrix spares a normalised copy of the tokens.
    cosines = _gram(tokens) * inverse[:, :, None] * inverse[:, None, :]  # [B, N, N]
    diagonal = jnp.einsum("bn,bnd->bd", jnp.square(inverse), squares, precision="highest")
    excess = jnp.square(cosines).sum(axis=(1, 2)) - jnp.square(diagonal).sum(axis=1)
    return jnp.maximum(excess / count**2, 0.0)


def compression(tokens: Float[Array, "B N D"]) -> Float[Array, ""]:
    """Redundancy between a layer's feature dimensions, averaged over the batch."""
    return compression_per_image(tokens).mean()


def class_scatter(
    pooled: Float[Array, "B D"], labels: Int[Array, "B"]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The within-class and between-class scatter.

    Within: summed squared distance to the class mean, averaged over classes with two or more
    samples. Between: summed squared distance between class means, over ordered pairs.
    """
    # Both ignore a shift. Early class tokens are nearly equal, so removing one keeps digits.
    pooled = pooled.astype(jnp.float32)
    pooled = pooled - jax.lax.stop_gradient(pooled[0])
    peers = labels[:, None] == labels[None, :]  # [B, B]
    members = peers.sum(axis=1)
    leads = peers.argmax(axis=1) == jnp.arange(len(labels))  # One sample stands for each class.
    means = jnp.matmul(peers / members[:, None], pooled, precision="highest")  # [B, D]
    within = jnp.square(pooled - means).sum() / jnp.maximum((leads & (members > 1)).sum(), 1)
    classes = leads.sum()
    centre = (means * leads[:, None]).sum(axis=0) / classes
    # Σ over ordered pairs of ‖μk − μj‖² = 2 K Σ ‖μk − mean μ‖².
    between = 2 * classes * (jnp.square(means - centre) * leads[:, None]).sum()
    return within, between


def sufficiency(pooled: Float[Array, "B D"], labels: Int[Array, "B"]) -> Float[Array, ""]:
    """Within-class over between-class scatter; 0 if no class repeats or only one is present."""
    within, between = class_scatter(pooled, labels)
    several = (labels != labels[0]).any()
    return jnp.where(several, within, 0.0) / (between + EPS)


def path_penalty(quality: Float[Array, "L"], delta: ArrayLike) -> Float[Array, ""]:
    """How far `quality` rises from each layer to the next, beyond the earlier layer's margin."""
    margins = jnp.broadcast_to(delta, quality.shape)[:-1]
    return jax.nn.relu(jnp.diff(quality.astype(jnp.float32)) - margins).sum()


def cross_entropy(
    logits: Float[Array, "B C"], labels: Int[Array, "B"], smoothing: ArrayLike = 0.0
) -> Float[Array, ""]:
    """Mean cross-entropy against (1 − smoothing) × one-hot + smoothing / C."""
    classes = logits.shape[-1]
    targets = jax.nn.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
    return -(targets * jax.nn.log_softmax(logits.astype(jnp.float32))).sum(axis=-1).mean()


class Regulariser(NamedTuple):
    """A penalty on one layer, in two steps so that it is the same on any number of devices."""

    measure: Callable[[LayerState], Array]
    """Runs on each device, and returns one row per image."""
    reduce: Callable[[Array, Array], Array]
    """Takes the rows and labels of the whole batch, and returns a scalar."""


REGULARISERS: dict[str, Regulariser] = {
    "compression": Regulariser(
        lambda layer: compression_per_image(layer.tokens), lambda rows, _: rows.mean()
    ),
    "sufficiency": Regulariser(lambda layer: layer.pooled, sufficiency),
}
