"""What a model predicts. Each kind of target is one file here, and one row of `TARGETS`."""

from typing import Any

from pib_jax.targets.base import Criterion, Scores, Target
from pib_jax.targets.classification import Classification

__all__ = ["TARGETS", "Criterion", "Scores", "Target"]

TARGETS: dict[str, type[Target[Any]]] = {kind.name: kind for kind in (Classification,)}
"""By the name that a run stores."""
