"""Has jaxtyping check the shape annotations of some packages, at every call."""

import functools

import jaxtyping
import numpy as np
from beartype import beartype


def install(packages):
    """The hook decorates every function with `jaxtyped`, which is slow, so most are spared."""
    jaxtyped = jaxtyping.jaxtyped

    def sparing(function=None, **options):
        if function is None:
            return functools.partial(sparing, **options)
        return jaxtyped(function, **options) if _shapes(function) else function

    jaxtyping.jaxtyped = sparing
    jaxtyping.install_import_hook(packages, "shapes.check")


def _shapes(function):
    annotations = getattr(function, "__annotations__", {}).items()
    return {name: hint for name, hint in annotations if "jaxtyping" in repr(hint)}


def check(signature):
    """Checks only the annotations that state a shape, and lets NumPy's arrays pass for JAX's."""
    signature.__annotations__ = _shapes(signature)
    if not signature.__annotations__:
        return signature
    import jax  # Not before conftest.py has chosen its devices.

    checked = beartype(signature)

    def as_jax(value):
        return jax.device_put(value) if isinstance(value, np.ndarray) else value

    @functools.wraps(signature)
    def call(*values, **named):
        return checked(*map(as_jax, values), **{name: as_jax(v) for name, v in named.items()})

    return call
