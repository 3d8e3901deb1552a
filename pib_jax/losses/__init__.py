"""The PIB objective as pure float32 functions with static shapes, for use in any JAX loop."""

from pib_jax.losses.terms import compression, cross_entropy, path_penalty, sufficiency
from pib_jax.losses.total import Coefficients, Losses, depth_schedule, objective

__all__ = [
    "Coefficients",
    "Losses",
    "compression",
    "cross_entropy",
    "depth_schedule",
    "objective",
    "path_penalty",
    "sufficiency",
]
