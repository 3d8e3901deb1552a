"""The regularisers' size in the bare backbone, for a rule that scales them by it."""

import contextlib
import dataclasses

import numpy as np

from pib_jax.engine.devices import first_copy
from pib_jax.engine.model import Engine
from pib_jax.losses.total import measured_by
from pib_jax.structs import Batch, Tree
from pib_jax.train.feed import TrainFeed
from pib_jax.train.optimiser import Hyper
from pib_jax.train.rules import Rules
from pib_jax.train.step import StepSpec, batch_losses

_SAMPLED_BATCHES = 4  # A divisor only sets a scale, so a rough mean will do.


def divisors(spec: StepSpec, hyper: Hyper, engine: Engine, feed: TrainFeed) -> Tree:
    """From the run's first batches. No trained weight enters, so a resumed run finds the same."""
    (bare, head), names = engine.bare(), measured_by(spec.terms)
    watching = dataclasses.replace(
        spec, model=bare.model, terms=(), output_losses=(), monitor=names, rules=Rules()
    )

    def measure(frozen: Tree, batch: Batch) -> Tree:
        return batch_losses(watching, frozen, head, hyper, 0, batch)[0].raw

    step = engine.devices.pmap(measure, in_axes=(None, 0))
    with contextlib.closing(feed.batches(head, 0, _SAMPLED_BATCHES)) as batches:
        seen = [first_copy(step(engine.frozen, batch)) for batch in batches]
    chosen = spec.rules.divisors({name: np.array([raw[name] for raw in seen]) for name in names})
    return {name: np.float32(chosen[name]) for name in names}
