"""SPT's start: k-means centres of each block's patch tokens (Wang et al., arXiv 2402.02382).

pib --extension=spt.py --config=vtab --config.method=vpt --config.train.rules=spt
"""

import dataclasses

import numpy as np
from sklearn.cluster import KMeans

from pib_jax import extend


@dataclasses.dataclass(frozen=True)
class Prototypes:
    def start_prompts(
        self, tokens: np.ndarray, length: int, rng: np.random.Generator
    ) -> np.ndarray:
        kmeans = KMeans(length, n_init=1, random_state=int(rng.integers(2**31)))
        return kmeans.fit(tokens.reshape(-1, tokens.shape[-1])).cluster_centers_


extend.add_rule("spt", Prototypes)
