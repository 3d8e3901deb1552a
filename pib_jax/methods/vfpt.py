"""Visual Fourier Prompt Tuning (Zeng et al., arXiv 2411.01327)."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class FourierPrompts:
    """The first `share` of each block's prompts are the real part of a 2-D Fourier transform."""

    share: float = 0.5

    def init(self, key: jax.Array, prompts: list[jax.Array]) -> list[jax.Array]:
        return prompts

    def apply(self, weights: list[jax.Array]) -> list[jax.Array]:
        return [self._transformed(tokens) for tokens in weights]

    def _transformed(self, tokens: jax.Array) -> jax.Array:
        count = int(round(self.share * len(tokens), 6))  # 0.58 * 50 falls just short of 29.
        if not count:
            return tokens
        return jnp.concatenate([jnp.fft.fft2(tokens[:count]).real, tokens[count:]])
