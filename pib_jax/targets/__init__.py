"""What a model predicts. Each kind of target is one file here, and one row of `TARGETS`."""

from collections.abc import Mapping
from typing import Any

from pib_jax.data.dataset import Dataset
from pib_jax.errors import UserError
from pib_jax.targets.base import Criterion, Scores, Target
from pib_jax.targets.classification import Classification
from pib_jax.targets.multilabel import MultiLabel
from pib_jax.targets.ordinal import Ordinal
from pib_jax.targets.regression import Regression

__all__ = ["TARGETS", "Classification", "Criterion", "MultiLabel", "Regression", "Scores", "Target"]

TARGETS: dict[str, type[Target[Any]]] = {
    kind.name: kind for kind in (Classification, MultiLabel, Regression, Ordinal)
}
"""By the name that `data.target` takes, and that a run stores."""


def form_of(name: str) -> str:
    """What the readers are to look for. For `auto`, it is empty."""
    return TARGETS[name].form if name in TARGETS else ""


def kind_of(dataset: Dataset) -> type[Target[Any]]:
    return next(kind for kind in TARGETS.values() if kind.form == dataset.form)


def stored_target(record: Mapping[str, Any]) -> Target[Any]:
    """From a run's inputs or its result."""
    if record["target"] not in TARGETS:
        raise UserError(f"This run has the target {record['target']!r}. Upgrade pib_jax.")
    state = record.get("target_state", {})
    fields: Any = {k: tuple(one) if isinstance(one, list) else one for k, one in state.items()}
    return TARGETS[record["target"]](tuple(record["classes"]), **fields)
