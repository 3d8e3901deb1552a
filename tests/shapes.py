"""The checker that conftest.py has jaxtyping put on the models and the losses."""

import functools

import jax
import numpy as np
from beartype import beartype


def check(signature):
    """Checks only the annotations that state a shape, and lets NumPy's arrays pass for JAX's."""
    annotations = signature.__annotations__.items()
    signature.__annotations__ = {n: hint for n, hint in annotations if "jaxtyping" in repr(hint)}
    if not signature.__annotations__:
        return signature
    checked = beartype(signature)

    def as_jax(value):
        return jax.device_put(value) if isinstance(value, np.ndarray) else value

    @functools.wraps(signature)
    def call(*values, **named):
        return checked(*map(as_jax, values), **{name: as_jax(v) for name, v in named.items()})

    return call
