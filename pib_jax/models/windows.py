"""Swin's shifted windows: cutting a token grid up, joining it again, and the position bias."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pib_jax.models.kernels.attention import append

MASKED = -100.0


@dataclasses.dataclass(frozen=True)
class Windows:
    grid: int  # Tokens along one side of the image.
    size: int
    shift: int
    table_size: int  # The window that the bias table was trained for; at least `size`.
    # Shallow prompts, after the grid's tokens. As in VPT, they visit every window, with no bias,
    # and take the mean of what they gather.
    prompts: int = 0

    @property
    def count(self) -> int:
        return (self.grid // self.size) ** 2

    def split(self, x: Float[Array, "B N *D"]) -> Float[Array, "G n *D"]:
        side, width, real = self.grid // self.size, math.prod(x.shape[2:]), self.grid**2
        plane = self._roll(x[:, :real].reshape(-1, self.grid, self.grid, width), -self.shift)
        cells = plane.reshape(-1, side, self.size, side, self.size, width).swapaxes(2, 3)
        groups = cells.reshape(-1, self.size**2, *x.shape[2:])
        return append(groups, x[:, real:]) if self.prompts else groups

    def join(self, x: Float[Array, "G n D"]) -> Float[Array, "B N D"]:
        side, width, real = self.grid // self.size, x.shape[-1], self.size**2
        cells = x[:, :real].reshape(-1, side, side, self.size, self.size, width).swapaxes(2, 3)
        plane = self._roll(cells.reshape(-1, self.grid, self.grid, width), self.shift)
        tokens = plane.reshape(-1, self.grid**2, width)
        gathered = x[:, real:].reshape(len(tokens), self.count, self.prompts, width).mean(axis=1)
        return append(tokens, gathered) if self.prompts else tokens

    def places(self) -> np.ndarray:
        """[windows, n]: which of the grid's tokens `split` puts where."""
        plane = np.arange(self.grid**2).reshape(self.grid, self.grid)
        return self._cut(np.roll(plane, -self.shift, axis=(0, 1)))

    def members(self) -> np.ndarray:
        """`places`, and then those of the shallow prompts."""
        prompts = np.tile(self.grid**2 + np.arange(self.prompts), (self.count, 1))
        return np.concatenate([self.places(), prompts], axis=1)

    def bias(self, table: Float[Array, "T H"]) -> Float[Array, "W H n n"]:
        """The relative position bias, and the mask between parts that the shift wrapped round."""
        row, column = np.divmod(np.arange(self.size**2), self.size)
        reach = self.table_size - 1
        index = (row[:, None] - row + reach) * (2 * reach + 1) + column[:, None] - column + reach
        bias = table[index].transpose(2, 0, 1)[None]
        if self.shift:
            wrapped = np.arange(self.grid) >= self.grid - self.shift
            part = self._cut(2 * wrapped[:, None] + wrapped)  # [windows, n]
            apart = part[:, None, :, None] != part[:, None, None, :]
            bias = bias + np.float32(MASKED) * apart
        return jnp.pad(bias, ((0, 0), (0, 0), (0, self.prompts), (0, self.prompts)))

    def _cut(self, plane: np.ndarray) -> np.ndarray:
        side = self.grid // self.size
        return plane.reshape(side, self.size, side, self.size).swapaxes(1, 2).reshape(side**2, -1)

    @staticmethod
    def _roll(x: Array, shift: int) -> Array:
        return jnp.roll(x, (shift, shift), axis=(1, 2)) if shift else x
