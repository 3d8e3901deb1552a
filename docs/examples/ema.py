"""An exponential moving average of the weights, which is what is validated and kept.

pib --extension=ema.py --config=vtab --config.train.rules=ema
"""

import dataclasses
from typing import Any

import jax
import optax

from pib_jax import extend


@dataclasses.dataclass(frozen=True)
class MovingAverage:
    decay: float = 0.99

    def average(self, mean: Any, weights: Any, step: jax.Array) -> Any:
        # Corrected as Adam's moments are, so that the starting weights have no share in it.
        rate = (1 - self.decay) / (1 - self.decay ** (step + 1))
        return optax.incremental_update(weights, mean, rate)


extend.add_rule("ema", MovingAverage)
