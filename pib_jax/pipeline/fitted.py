"""A model that a run has fitted, and its score on the images that choose."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from pib_jax.evaluation.foreign import Viewer
from pib_jax.pipeline.prepare import Setup
from pib_jax.store.result import PATCH_FILE
from pib_jax.structs import Tree
from pib_jax.targets import Scores
from pib_jax.train import loop

_TITLES = {"probe": "the linear probe", "start": "the starting model", "tuned": "the tuned model"}


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A model that the run may keep. It has not met the test split."""

    name: str  # A key of `_TITLES`.
    file: str  # In the run's folder, with its weights.
    model: Viewer
    validation: Scores | None
    competes: bool = True  # Or else it is only there to compare with.
    c: float | None = None  # A probe's inverse L2 weight.
    # Under cross-validation, a probe's head without each fold, and its scores for each `c`.
    fold_heads: Sequence[Tree] = ()
    by_penalty: Mapping[float, Scores] = dataclasses.field(default_factory=dict)
    outcome: loop.Outcome | None = None  # Of tuning.
    is_parent: bool = False  # Whether these are the weights of `train.init_from`.

    @property
    def merit(self) -> float | None:
        return self.validation.merit if self.validation else None

    @property
    def title(self) -> str:
        if self.file == PATCH_FILE:
            return "the patch head"
        return _TITLES["start" if self.is_parent else self.name]


def judged(setup: Setup, logits: np.ndarray) -> Scores:
    """Of the images that choose the model."""
    dataset, split, target = setup.dataset, setup.dataset.validation, setup.job.target
    scores = target.score(logits, target.truths(dataset.splits[split]), dataset.groups(split))
    return setup.job.criterion(dataclasses.replace(scores, folds=dataset.folds))


def validate(setup: Setup, model: Viewer, known: Scores | None = None) -> Scores | None:
    if setup.job.val is None:
        return None
    return judged(setup, (known or model.score(setup.dataset, "val", "Validation")).logits)
