"""The floating-point operations of a backbone's matrix products, for one image.

Recomputed attention, the regularisers, PEFT weights and the prompts' own projections are left out.
"""

from typing import NamedTuple


class BlockOperations(NamedTuple):
    """Of one block's forward pass."""

    projection: float  # Each of query, key, value and output.
    mlp: float  # With any layer between this block and the one before.
    attention: float
    values: float = 0  # Tokens times width: the size of the block's output.
    weights: float = 0  # In its matrices.

    @classmethod
    def of(cls, tokens: int, keys: int, width: int, mlp_width: int) -> "BlockOperations":
        """`keys` is how many each token attends to."""
        values = tokens * width
        weights = 4 * width**2 + 2 * width * mlp_width
        return cls(2 * values * width, 4 * values * mlp_width, 4 * values * keys, values, weights)

    @property
    def dense(self) -> float:
        return 4 * self.projection + self.mlp


class Operations(NamedTuple):
    embedding: float
    blocks: tuple[BlockOperations, ...]
    class_token: bool = False  # Whether the head reads that token alone.

    @property
    def dense(self) -> float:
        """The blocks' linear layers in a forward pass, which are most of the work."""
        return sum(block.dense for block in self.blocks)

    def times(self, tiles: int) -> "Operations":
        blocks = (
            BlockOperations._make([*(tiles * part for part in block[:-1]), block.weights])
            for block in self.blocks
        )
        return Operations(tiles * self.embedding, tuple(blocks), self.class_token)

    @property
    def attention(self) -> float:
        return sum(block.attention for block in self.blocks)

    @property
    def evaluation(self) -> float:
        """With a class token, the last block needs only its keys and values."""
        last = self.blocks[-1]
        spared = last.dense + last.attention - 2 * last.projection if self.class_token else 0
        return self.embedding + self.dense + self.attention - spared

    @property
    def training(self) -> float:
        """No frozen weight gets a gradient, and nothing below the first block's attention does."""
        spared = 3 * self.blocks[0].projection + 2 * self.blocks[0].attention
        return self.embedding + 2 * self.dense + 3 * self.attention - spared
