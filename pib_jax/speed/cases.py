"""What is timed. Imports neither JAX nor PyTorch."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pib_jax.inputs import InputSpec

SPEED_FORMAT = 1
CLASSES = 100


class Standard(NamedTuple):
    """What is timed of a recipe, unless flags say otherwise."""

    models: tuple[tuple[str, int, int], ...]  # Each a backbone, an image size and a batch size.
    train_prompts: str
    eval_prompts: str


STANDARD = {
    "paper": Standard((("vit_b16_in21k", 224, 8),), "10,50,200", "50"),
    "tuned": Standard((("dinov2_s14", 112, 16), ("dinov2_b14", 224, 8)), "10", "10"),
}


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
    recipe: str = "paper"

    @property
    def title(self) -> str:
        return (
            f"{self.kind} {self.method}, {self.recipe} recipe, {self.prompt_length} prompts: "
            f"{self.backbone} at {self.image_size} px, batch {self.batch_size}"
        )

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Case":
        """From a report."""
        return cls(**{field.name: row[field.name] for field in dataclasses.fields(cls)})

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Random pixels, and labels in pairs as in a balanced batch."""
        shape = (self.batch_size, *InputSpec(self.image_size).shape)
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        return pixels, np.arange(self.batch_size, dtype=np.int32) // 2 % CLASSES
