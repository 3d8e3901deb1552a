"""What is timed. Imports neither JAX nor PyTorch."""

import dataclasses

import numpy as np

from pib_jax.inputs import InputSpec

SPEED_FORMAT = 1
CLASSES = 100


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str  # "train" or "eval"
    method: str
    backbone: str
    image_size: int
    batch_size: int
    prompt_length: int
    precision: str
    attention: str = "auto"

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Random pixels, and labels in pairs as in a balanced batch."""
        shape = (self.batch_size, *InputSpec(self.image_size).shape)
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        return pixels, np.arange(self.batch_size, dtype=np.int32) // 2 % CLASSES
