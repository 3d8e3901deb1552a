"""The variants of PIB that the study tried: other rules for the gates, and a fixed normaliser.

As published, a gate minimises the penalty that it weighs, so it only switches off the larger of its
two. Under these rules the objective holds the gates constant, and they have a loss of their own.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pib_jax.structs import Batch, GateStep

GATED = ("compression", "sufficiency")
_NUDGE = 0.01  # Of the weights' norm: large enough to show in bfloat16.
_LEAST_MEAN = 1e-8


@dataclasses.dataclass(frozen=True)
class RelativeGates:
    def gate_loss(self, step: GateStep) -> jax.Array:
        """Least where a gate is c / (c + s), each relative to its mean over the layers.

        A gate then leans toward the penalty on which its layer lags, and neither end is free.
        """
        raw, logits = jax.lax.stop_gradient(step.raw), step.weights["gates"]
        c, s = (raw[name] / jnp.maximum(raw[name].mean(), _LEAST_MEAN) for name in GATED)
        return -(c * jax.nn.log_sigmoid(logits) + s * jax.nn.log_sigmoid(-logits)).sum()


@dataclasses.dataclass(frozen=True)
class HeldOutGates:
    def gate_loss(self, step: GateStep) -> jax.Array:
        """How a step on one half's gated penalties would change the other half's task loss.

        To first order that is minus the penalties' slope along the task loss's gradient. It is a
        central difference, as in DARTS (Liu et al., 2019): the step's kernels have no forward mode.
        """
        now = jax.lax.stop_gradient(step.weights)
        fitted, held_out = (Batch(*(part[start::2] for part in step.batch)) for start in (0, 1))
        moving = {name: part for name, part in now.items() if name not in ("head", "gates")}
        uphill = jax.grad(lambda part: step.losses_of(now | part, held_out).task)(moving)
        uphill = step.mean_over_devices(uphill)
        reach = _NUDGE * optax.tree.norm(moving) / jnp.maximum(optax.tree.norm(uphill), 1e-12)
        above, below = (
            step.losses_of(now | optax.tree.add_scale(moving, sign * reach, uphill), fitted).raw
            for sign in (1, -1)
        )
        means = {n: jnp.maximum((above[n] + below[n]).mean() / 2, _LEAST_MEAN) for n in GATED}
        divisors = step.divisors or means
        c, s = (
            step.term_weights[name] * (above[name] - below[name]) / (2 * _NUDGE * divisors[name])
            for name in GATED
        )
        gates = jax.nn.sigmoid(step.weights["gates"])
        return -(gates * c + (1 - gates) * s).sum()


@dataclasses.dataclass(frozen=True)
class FixedNormaliser:
    def divisors(self, untuned: dict[str, np.ndarray]) -> dict[str, float]:
        """Sufficiency is 0 where no class repeats in a batch."""
        return {name: np.abs(values).mean() or 1 for name, values in untuned.items()}


GATE_RULES = {"relative": RelativeGates, "held_out": HeldOutGates}
"""By the value of `loss.gate_rule`."""
