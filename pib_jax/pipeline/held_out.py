"""The labelled images, new to a model, on which a threshold is chosen or judged."""

import dataclasses

import numpy as np

from pib_jax.data.dataset import Dataset
from pib_jax.data.folds import pooled
from pib_jax.errors import UserError
from pib_jax.evaluation import by_group, leaks
from pib_jax.evaluation.operating_point import Positives
from pib_jax.pipeline.inherit import own_leaks
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.pipeline.seen import seen_in
from pib_jax.store.run_folder import RunFolder
from pib_jax.targets.classification import ClassScores


@dataclasses.dataclass(frozen=True)
class HeldOut:
    name: str  # "val", "folds", "test" or "calibration".
    dataset: Dataset
    split: str
    counted: np.ndarray

    def view(self, scores: ClassScores, target: Positives, group: str = "") -> ClassScores:
        """Of the split's scores, the images that count; or with `group`, their groups."""
        if not group:
            return scores.among(self.counted)
        numbers, new = by_group.whole_and_new(self.dataset, self.split, group, self.counted)
        return by_group.combined(scores.among(new), numbers[new], target)

    def unscored(self) -> ClassScores:
        """Only the labels and groups mean anything. They take no time to get."""
        labels, groups = self.dataset.splits[self.split].labels, self.dataset.groups(self.split)
        return ClassScores(np.zeros((len(labels), 1)), labels, groups=groups)


def new_to_model(dataset: Dataset, split: str, folder: RunFolder) -> np.ndarray:
    """Which held-out images count. Kin of training images fare better than new ones will."""
    return own_leaks(folder, dataset, split, "train").counted


def own_split(run: TrainedRun, dataset: Dataset, split: str) -> HeldOut:
    return HeldOut(split, dataset, split, new_to_model(dataset, split, run.folder))


def calibration(run: TrainedRun, place: str) -> HeldOut:
    """Without what trained the model, and without the test images, which report the cost."""
    dataset, images = pooled(run.dataset(place, classes=run.classes)), run.folder.images
    held = images.held_out()
    barred = np.union1d(images.trained_on(), held["content"][held["split"] == b"test"])
    counted = ~leaks.kin_of(dataset, "train", seen_in(dataset, run.folder, barred).digests)
    if not counted.any():
        raise UserError(f"{place} has only the run's training and test images, or their copies.")
    return HeldOut("calibration", dataset, "train", counted)
