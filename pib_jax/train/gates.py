"""Other rules for training the gates.

As published, a gate minimises the penalty that it weighs, so it only switches off the larger of its
two. Under these rules the objective holds the gates constant, and they have a loss of their own.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from pib_jax.losses import Losses
from pib_jax.losses.terms import EPS
from pib_jax.losses.total import normalised
from pib_jax.models.classifier import BACKBONE_COLLECTIONS
from pib_jax.structs import Batch, Tree
from pib_jax.train.devices import AXIS

GATED = ("compression", "sufficiency")
_NUDGE = 0.01  # Of the weights' norm: large enough to show in bfloat16.


def relative_loss(logits: Float[Array, "L"], raw: Mapping[str, Array]) -> Array:
    """Least where a gate is c / (c + s), each relative to its mean over the layers.

    A gate then leans toward the penalty on which its layer lags, and neither end is free.
    """
    c, s = (jax.lax.stop_gradient(normalised(raw[name])) for name in GATED)
    return -(c * jax.nn.log_sigmoid(logits) + s * jax.nn.log_sigmoid(-logits)).sum()


def held_out_loss(
    trainable: Tree,
    batch: Batch,
    losses_of: Callable[[Tree, Batch], Losses],
    weights: Mapping[str, Any],
    divisors: Mapping[str, Any] | None,
) -> Array:
    """How a step on one half's gated penalties would change the other half's task loss.

    To first order that is minus the penalties' slope along the task loss's gradient. It is taken
    by a central difference, as in DARTS (Liu et al., 2019): the blocks have no forward-mode rule.
    Without `divisors`, each penalty is divided by its mean over the layers.
    """
    now = jax.lax.stop_gradient(trainable)
    learnt, held_out = (Batch(*(part[start::2] for part in batch)) for start in (0, 1))
    moving = {name: now[name] for name in BACKBONE_COLLECTIONS if name in now}
    uphill = jax.grad(lambda part: losses_of(now | part, held_out).task)(moving)
    uphill = jax.lax.pmean(uphill, AXIS)
    reach = _NUDGE * optax.tree.norm(moving) / jnp.maximum(optax.tree.norm(uphill), 1e-12)
    above, below = (
        losses_of(now | optax.tree.add_scale(moving, sign * reach, uphill), learnt).raw
        for sign in (1, -1)
    )
    divisors = divisors or {n: jnp.maximum((above[n] + below[n]).mean() / 2, EPS) for n in GATED}
    c, s = (
        weights[name] * (above[name] - below[name]) / (2 * _NUDGE * divisors[name])
        for name in GATED
    )
    gates = jax.nn.sigmoid(trainable["gates"])
    return -(gates * c + (1 - gates) * s).sum()
