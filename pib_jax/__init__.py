"""Prompted Information Bottlenecks: adapt a frozen vision transformer to a new task."""

import importlib
from typing import TYPE_CHECKING, Any

from pib_jax.errors import RunError, UserError

if TYPE_CHECKING:
    from pib_jax.api import Model, fit, load, pretrained
    from pib_jax.estimator import Classifier, Regressor

__version__ = "0.6.0"
__all__ = ["Classifier", "Model", "Regressor", "RunError", "UserError", "fit", "load", "pretrained"]


def __getattr__(name: str) -> Any:
    """JAX is imported only when something needs it."""
    if name in ("Model", "fit", "load", "pretrained"):
        return getattr(importlib.import_module("pib_jax.api"), name)
    if name in ("Classifier", "Regressor"):
        return getattr(importlib.import_module("pib_jax.estimator"), name)
    if name in ("config", "extend", "losses"):
        return importlib.import_module(f"pib_jax.{name}")
    raise AttributeError(f"module 'pib_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
