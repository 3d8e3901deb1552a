"""What a step reports, as clu metrics that add up over an epoch."""

from typing import Any

import flax.struct
import jax
import numpy as np
from clu import metrics

from pib_jax.errors import DivergedError

# In the order in which a fault spreads, so that the first to go is the one named.
_WATCHED = {
    "task_loss": "the task loss",
    "regulariser_loss": "the regulariser",
    "path_loss": "the path penalty",
    "train_loss": "the total loss",
    "gradient_norm": "the gradient",
    "weight_norm": "the trained weights",
}
LOGGED = frozenset(
    {*_WATCHED, "train_accuracy", "learning_rate", "val_accuracy", "val_loss", "val_score"}
    | {"val_score_loss", "epoch", "step", "layers", "gate", "format_version"}
)
"""The names that a loss term cannot take, since each has a field of its name in the log."""


@flax.struct.dataclass
class StepMeans(metrics.Metric):
    """The mean over steps of named values. Unlike clu's Average, it keeps a value's layer axis."""

    totals: dict[str, Any]
    count: Any

    @classmethod
    def from_model_output(cls, /, **values: Any) -> "StepMeans":  # type: ignore[override]
        return cls(values, np.int32(1))  # type: ignore[call-arg]

    def merge(self, other: "StepMeans") -> "StepMeans":
        return jax.tree.map(lambda mine, theirs: mine + theirs, self, other)

    def compute(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: (total / self.count).tolist() for name, total in self.totals.items()}


def check_finite(report: StepMeans, step: int) -> None:
    """Raises if any value of this step, counted from 1, is not finite."""
    bad = [name for name, value in report.totals.items() if not np.isfinite(value).all()]
    if not bad:
        return
    layered = [name for name in bad if name not in _WATCHED and report.totals[name].ndim]
    if "task_loss" not in bad and layered:
        layer = int(np.argmin(np.isfinite(report.totals[layered[0]]))) + 1
        raise diverged(step, f"{layered[0]} in prompted layer {layer}")
    raise diverged(step, next((_WATCHED[name] for name in _WATCHED if name in bad), bad[0]))


def diverged(step: int, term: str) -> DivergedError:
    return DivergedError(
        f"Training diverged at step {step}: {term} stopped being finite. The last good checkpoint, "
        "if there was one, is kept. In a new --workdir, lower train.learning_rate or set "
        "train.clip_norm."
    )
