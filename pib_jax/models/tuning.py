"""How a backbone is adapted and computed: everything that is fixed when a step compiles."""

import dataclasses
from typing import Any, Protocol

import flax.linen as nn
import jax.numpy as jnp

from pib_jax.models.peft import Peft
from pib_jax.models.prompt_transform import PromptTransform
from pib_jax.structs import Tree


@dataclasses.dataclass(frozen=True)
class Tuning:
    prompt_lengths: tuple[int, ...] = ()  # One per block, 0 where it has none; or empty.
    shallow_length: int = 0  # Prompts that enter once and flow through every block.
    prompt_dropout: float = 0.0
    drop_path: float = 0.0  # The last block's rate; it rises linearly from 0 in the first.
    peft: tuple[tuple[str, Peft], ...] = ()
    mean_token: bool = False  # The head also reads the mean patch token.
    dtype: Any = jnp.float32  # Of the matrix products' operands.
    # "xla" keeps tokens' and prompts' keys apart, which suits a CPU. The other two join and pad
    # them for a ViT on tensor cores: "cudnn" for the fused kernel, and "padded" for XLA's own.
    attention: str = "xla"
    keep_attention: bool = False  # Keeps the attention weights for the backward pass.
    remat: bool = False
    chunk: int = 0  # The most images that go through the backbone at once; 0 is the whole batch.
    # Stores what passes between products in `dtype`, not float32. The residual stream's values
    # stay in float32. It suits accelerators, whose time goes on moving these arrays.
    narrow: bool = False
    prompt_transform: PromptTransform | None = None
    train_backbone: bool = False

    @property
    def stored(self) -> Any:
        """The dtype of the arrays between a block's products."""
        return self.dtype if self.narrow else jnp.float32

    @property
    def adapts_backbone(self) -> bool:
        """Whether these settings train anything below the head."""
        prompted = any(self.prompt_lengths) or self.shallow_length
        return bool(prompted or self.peft or self.train_backbone)

    def prompt_length(self, block: int) -> int:
        return self.prompt_lengths[block] if self.prompt_lengths else 0


class Architecture(Protocol):
    """A hashable description of a backbone, free of weights.

    It may also have `operations(size, prompts)`, which gives its cost as `Operations`.
    """

    @property
    def depth(self) -> int: ...

    @property
    def patch(self) -> int: ...

    def module(self, tuning: Tuning) -> nn.Module:
        """`(images, rng_keys, pooled_only) -> (features, one LayerState per block)`.

        `images` are normalised. `rng_keys` holds a random key per image in training, and is None
        otherwise. With `pooled_only`, nothing will read the last block's tokens.
        """

    def check_image_size(self, size: int) -> None:
        """Raises UserError, naming sizes that work, if this one does not."""

    def fit_image_size(self, params: Tree, size: int) -> Tree:
        """The frozen weights for images of this size."""
