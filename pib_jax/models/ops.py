"""For `pipeline/clock.py`, until it calls `Kernels.matmul`."""

from typing import Any

from pib_jax.models.kernels import Kernels, Linear


def dense(x: Any, kernel: Any, bias: Any, out: Any) -> Any:
    return Kernels(kernel.dtype).dense(x, Linear(kernel, bias), out)
