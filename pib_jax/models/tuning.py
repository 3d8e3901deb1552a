"""How a backbone is adapted and computed: everything that is fixed when a step compiles."""

import dataclasses
from typing import Any, Protocol

import flax.linen as nn

from pib_jax.models.kernels import Kernels
from pib_jax.models.peft import Peft, is_tokenwise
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
    prompt_transform: PromptTransform | None = None
    train_backbone: bool = False
    kernels: Kernels = Kernels()  # noqa: RUF009 (it is frozen)

    @property
    def dtype(self) -> Any:
        """Of the matrix products' operands, for an architecture that has kernels of its own."""
        return self.kernels.dtype

    @property
    def adapts_backbone(self) -> bool:
        """Whether these settings train anything below the head."""
        prompted = any(self.prompt_lengths) or self.shallow_length
        return bool(prompted or self.peft or self.train_backbone)

    @property
    def tokenwise(self) -> bool:
        """Whether only attention lets tokens meet, so that a token can be left out after it."""
        return all(is_tokenwise(method) for _, method in self.peft)

    def prompt_length(self, block: int) -> int:
        return self.prompt_lengths[block] if self.prompt_lengths else 0

    def peft_at(self, *sites: str) -> list[tuple[str, Peft]]:
        return [(name, method) for name, method in self.peft if {*sites} & {*method.sites}]


class Architecture(Protocol):
    """A hashable description of a backbone, free of weights.

    A `size` is a square's side; only a `ViTSpec` is ever given a rectangle.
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

    def check_image_size(self, size: Any) -> None:
        """Raises UserError, naming sizes that work, if this one does not."""

    def fit_image_size(self, params: Tree, size: Any) -> Tree:
        """The frozen weights for images of this size."""
