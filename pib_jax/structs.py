"""The records that pass between data, models, losses and training.

Axes: B batch, N tokens, M prompts, D width, H heads, L prompted layers, C classes.
This module imports no JAX, so reading data and configs stays quick.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Tree: TypeAlias = Any
"""Nested dicts of arrays."""


class Batch(NamedTuple):
    image: Any  # uint8 [B, height, width, 3]
    label: Any  # int32 [B]; in training, as `Target.encoded` gives them.
    mask: Any  # bool [B]; False marks the padding of the last evaluation batch.


class LayerState(NamedTuple):
    """A block's output, without prompts and before any norm."""

    tokens: Any  # [B, N, D]
    pooled: Any  # [B, D]: the class token, or the token mean where there is none.


class Output(NamedTuple):
    logits: Any  # float32 [B, C]
    features: Any  # float32 [B, D]: what the head reads.
    layers: tuple[LayerState, ...]  # One per block; Swin changes N and D on the way.


class ForwardPass(NamedTuple):
    """What a loss of the user's own sees of one device's images in a training step."""

    logits: Any  # float32 [B, C]
    features: Any  # float32 [B, D]
    labels: Any  # int32 [B] for classes and grades; float32 [B] for numbers, [B, C] for sets.
    images: Any  # [B, height, width, 3] from 0 to 255: uint8, unless a rule has changed them.
    # `again(images=None, training=True)` calls the model once more, with new noise or with none.
    again: Callable[..., Output]


class Tokens(NamedTuple):
    """An image's rows at a site: `prefix` tokens, the patches row by row, and any prompts."""

    total: int
    prefix: int = 0
    grid: tuple[int, int] = (0, 0)


class Context(NamedTuple):
    """Where and when a PEFT method is applied. It gets this if its `apply` takes a `context`."""

    site: str
    block: Any  # From 0, and maybe traced. A site outside the blocks counts with the nearest.
    blocks: int
    key: Any  # In training, a random key for this image, step, block and site. Otherwise None.
    dtype: Any
    # float32 `x @ kernel`, multiplied in the run's precision in both directions.
    matmul: Callable[[Any, Any], Any] = operator.matmul
    tokens: Tokens = Tokens(0)
    frozen: Tree = None  # At qkv, proj, fc1 and fc2, the layer's `kernel` and `bias`.
    shared: Tree = None  # From the method's `init_shared`.

    @property
    def training(self) -> bool:
        return self.key is not None

    @property
    def grid(self) -> tuple[int, int]:
        """The patches' rows and columns. Deep prompts come by themselves, with (0, 0)."""
        return self.tokens.grid

    @property
    def patches(self) -> slice:
        """Which of an image's tokens lie on the grid."""
        return slice(self.tokens.prefix, self.tokens.prefix + self.grid[0] * self.grid[1])


class GateStep(NamedTuple):
    """What a rule's `gate_loss` sees of one device in a training step."""

    weights: Tree  # All that trains. `gates` has a logit for each layer.
    batch: Batch
    raw: Tree  # For each regulariser, its value in each layer.
    losses_of: Callable[[Tree, Batch], Any]  # Runs the model again, and gives its `Losses`.
    term_weights: Tree  # For each regulariser, its weight in each layer.
    divisors: Tree  # What each is divided by; None if that is its mean over the layers.
    mean_over_devices: Callable[[Tree], Tree]


class TrainState(NamedTuple):
    """With the config, all that a resume needs."""

    step: Any
    trainable: Tree
    opt_state: Tree
