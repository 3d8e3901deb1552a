"""mixup (Zhang et al., arXiv 1710.09412).

pib --extension=mixup.py --config=vtab --config.train.rules=mixup
"""

import dataclasses

import jax
import jax.numpy as jnp

from pib_jax import extend


@dataclasses.dataclass(frozen=True)
class Mixup:
    concentration: float = 0.2  # The paper's α.

    def change_batch(
        self, key: jax.Array, images: jax.Array, targets: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        for_share, for_partners = jax.random.split(key)
        share = jax.random.beta(for_share, self.concentration, self.concentration)
        share = jnp.maximum(share, 1 - share)  # Sufficiency goes by each row's own label.
        partners = jax.random.permutation(for_partners, len(images))
        return (
            share * images + (1 - share) * images[partners],
            share * targets + (1 - share) * targets[partners],
        )


extend.add_rule("mixup", Mixup)
