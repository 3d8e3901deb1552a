"""The variants of PIB that the study tried: other rules for the gates, and a fixed normaliser.

As published, a gate minimises the penalty that it weighs, so it only switches off the larger of its
two. Under these rules the objective holds the gates constant, and they have a loss of their own.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from pib_jax.engine.devices import AXIS, first_copy
from pib_jax.engine.model import Engine
from pib_jax.losses import Losses
from pib_jax.losses.terms import EPS
from pib_jax.losses.total import measured_by, normalised
from pib_jax.models.classifier import BELOW_HEAD
from pib_jax.structs import Batch, Tree
from pib_jax.train.feed import TrainFeed
from pib_jax.train.optimiser import Hyper
from pib_jax.train.step import StepSpec, batch_losses

GATED = ("compression", "sufficiency")
_NUDGE = 0.01  # Of the weights' norm: large enough to show in bfloat16.
_SAMPLED_BATCHES = 4  # A divisor only sets a scale, so a rough mean will do.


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
    fitted, held_out = (Batch(*(part[start::2] for part in batch)) for start in (0, 1))
    moving = {name: now[name] for name in BELOW_HEAD if name in now}
    uphill = jax.grad(lambda part: losses_of(now | part, held_out).task)(moving)
    uphill = jax.lax.pmean(uphill, AXIS)
    reach = _NUDGE * optax.tree.norm(moving) / jnp.maximum(optax.tree.norm(uphill), 1e-12)
    above, below = (
        losses_of(now | optax.tree.add_scale(moving, sign * reach, uphill), fitted).raw
        for sign in (1, -1)
    )
    divisors = divisors or {n: jnp.maximum((above[n] + below[n]).mean() / 2, EPS) for n in GATED}
    c, s = (
        weights[name] * (above[name] - below[name]) / (2 * _NUDGE * divisors[name])
        for name in GATED
    )
    gates = jax.nn.sigmoid(trainable["gates"])
    return -(gates * c + (1 - gates) * s).sum()


def _relative(
    spec: StepSpec, frozen: Tree, trainable: Tree, hyper: Hyper, step: Any, batch: Batch, raw: Tree
) -> Array:
    return relative_loss(trainable["gates"], raw)


def _held_out(
    spec: StepSpec, frozen: Tree, trainable: Tree, hyper: Hyper, step: Any, batch: Batch, raw: Tree
) -> Array:
    def losses_of(weights: Tree, half: Batch) -> Losses:
        return batch_losses(spec, frozen, weights, hyper, step, half)[0]

    divisors = None if spec.normalise else hyper.divisors or dict.fromkeys(GATED, 1.0)
    return held_out_loss(trainable, batch, losses_of, hyper.coefficients.weights, divisors)


GATE_LOSSES = {"published": None, "relative": _relative, "held_out": _held_out}
"""For each `loss.gate_rule`, the value of `StepSpec.gate_loss`."""


def fixed_divisors(spec: StepSpec, hyper: Hyper, engine: Engine, feed: TrainFeed) -> Tree:
    """Each regulariser's mean over the layers of the bare backbone, on the run's first batches.

    No trained weight enters, so a resumed run finds the same numbers.
    """
    (bare, head), names = engine.bare(), measured_by(spec.terms)
    watching = dataclasses.replace(
        spec, model=bare.model, terms=(), output_losses=(), monitor=names
    )

    def measure(frozen: Tree, batch: Batch) -> Tree:
        return batch_losses(watching, frozen, head, hyper, 0, batch)[0].raw

    step = engine.devices.pmap(measure, in_axes=(None, 0))
    with contextlib.closing(feed.batches(head, 0, _SAMPLED_BATCHES)) as batches:
        seen = [first_copy(step(engine.frozen, batch)) for batch in batches]
    # Sufficiency is 0 where no class repeats in a batch.
    return {name: np.float32(np.abs([raw[name] for raw in seen]).mean() or 1) for name in names}
