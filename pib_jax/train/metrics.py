"""What a step reports, as clu metrics that add up over an epoch."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import flax.struct
import jax.numpy as jnp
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
    """The mean over steps of named values. Unlike clu's Average, it keeps a value's layer axis.

    All lie in one vector, since each array that comes back from a device costs the host time.
    """

    sums: Any  # The number of steps, and then the totals.
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = flax.struct.field(pytree_node=False)

    @classmethod
    def from_model_output(cls, /, **values: Any) -> "StepMeans":  # type: ignore[override]
        return cls.of(values, np.float32(1), jnp.hstack)

    @classmethod
    def of(cls, totals: Mapping[str, Any], steps: Any, join: Any = np.hstack) -> "StepMeans":
        """Each total is a number, or has one for each layer."""
        names = sorted(totals)
        sums = join([steps, *(totals[name] for name in names)])
        return cls(sums, tuple((n, np.shape(totals[n])) for n in names))  # type: ignore[call-arg]

    @property
    def totals(self) -> dict[str, Any]:
        ends = np.cumsum([math.prod(shape) for _, shape in self.shapes])
        parts = zip(self.shapes, np.split(self.sums[1:], ends[:-1]), strict=True)
        return {name: total.reshape(shape) for (name, shape), total in parts}

    def merge(self, other: "StepMeans") -> "StepMeans":
        return StepMeans(np.float64(self.sums) + other.sums, self.shapes)  # type: ignore[call-arg]

    def compute(self) -> dict[str, Any]:  # type: ignore[override]
        steps = np.float64(self.sums[0])
        return {name: (total / steps).tolist() for name, total in self.totals.items()}


def checked_total(like: StepMeans, rows: np.ndarray, first_step: int) -> StepMeans:
    """Of steps whose sums are these rows. It raises if one is not finite. Steps count from 1."""
    for row in np.flatnonzero(~np.isfinite(rows).all(axis=1)).tolist():
        raise _fault(dataclasses.replace(like, sums=rows[row]), first_step + row)
    return dataclasses.replace(like, sums=rows.sum(axis=0))


def _fault(report: StepMeans, step: int) -> DivergedError:
    bad = [name for name, value in report.totals.items() if not np.isfinite(value).all()]
    layered = [name for name in bad if name not in _WATCHED and report.totals[name].ndim]
    if "task_loss" not in bad and layered:
        layer = int(np.argmin(np.isfinite(report.totals[layered[0]]))) + 1
        return diverged(step, f"{layered[0]} in prompted layer {layer}")
    return diverged(step, next((_WATCHED[name] for name in _WATCHED if name in bad), bad[0]))


def diverged(step: int, term: str) -> DivergedError:
    return DivergedError(
        f"Training diverged at step {step}: {term} stopped being finite. The last good checkpoint, "
        "if there was one, is kept. In a new --workdir, lower train.learning_rate or set "
        "train.clip_norm."
    )
