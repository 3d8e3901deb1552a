"""What is timed. Imports neither JAX nor PyTorch."""

import dataclasses
from typing import Any, Protocol

import numpy as np

SPEED_FORMAT = 1
CLASSES = 100

_VIT_B16 = {"width": 768, "depth": 12, "heads": 12, "mlp_width": 3072, "patch": 16}
_DINOV2 = {"depth": 12, "patch": 14, "layer_scale": True}
SHAPES: dict[str, dict[str, Any]] = {
    "vit_b16_in21k": _VIT_B16,
    "mae_b16": _VIT_B16,
    "moco_v3_b16": _VIT_B16,
    "dinov2_s14": {"width": 384, "heads": 6, "mlp_width": 1536, **_DINOV2},
    "dinov2_b14": {"width": 768, "heads": 12, "mlp_width": 3072, **_DINOV2},
    "swin_b_in22k": {
        "width": 128,
        "depths": (2, 2, 18, 2),
        "heads": (4, 8, 16, 32),
        "windows": (7, 7, 7, 7),
    },
}
"""The architectures behind the short names. Speed does not depend on the weights' values."""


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
        shape = (self.batch_size, self.image_size, self.image_size, 3)
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        return pixels, np.arange(self.batch_size, dtype=np.int32) // 2 % CLASSES


class Contender(Protocol):
    """One implementation of one case, ready to run."""

    def run(self, steps: int) -> None:
        """Returns when the device has finished them."""

    def describe(self) -> dict[str, Any]:
        """`peak_memory_mb` so far, and whatever else it knows."""


def matrix_operations(case: Case, vit: dict[str, Any]) -> float:
    """The floating-point operations in the matrix products that a prompted ViT needs per image.

    Recomputed attention, the regularisers and the prompts' own projections are not counted.
    """
    width, depth = vit["width"], vit["depth"]
    tokens = (case.image_size // vit["patch"]) ** 2 + 1
    square = 2 * tokens * width**2  # One of the four attention projections.
    dense = 4 * square + 4 * tokens * width * vit["mlp_width"]
    attention = 4 * tokens * (tokens + case.prompt_length) * width
    embedding = 2 * (tokens - 1) * 3 * vit["patch"] ** 2 * width
    if case.kind == "eval":  # The last block needs keys and values, and then one token.
        return embedding + (depth - 1) * (dense + attention) + 2 * square
    # No weight gets a gradient, and nothing below the first block's attention does.
    return embedding + depth * (2 * dense + 3 * attention) - 3 * square - 2 * attention
