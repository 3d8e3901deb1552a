"""Tells an image that is unlike the training images: far from them in features, or blank."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pib_jax.data.dataset import Dataset, Source, Subset
from pib_jax.data.shots import ranked_in_class
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine, Predictions
from pib_jax.evaluation.probe import head_logits
from pib_jax.store.thresholds import FeatureBank, ForeignLimit
from pib_jax.structs import Batch, Tree
from pib_jax.targets import Target, rates

USUAL_SHARE, CONFIDENCE = 0.05, 0.9
NEIGHBOURS = 3  # With one, a single stray training image would vouch for all that are like it.
_CONTRAST_SIDE = 32  # Contrast is measured on about this many rows and columns.
_CONTRAST_UNIT = 1e-3  # It travels through the devices as a whole number of these.
_KNOWN_BATCH = 1024  # Bounds the table of distances to the bank.
_SLACK = 1e-4  # So that rounding does not mark the image that set the limit.


@dataclasses.dataclass(frozen=True)
class Detector:
    bank: FeatureBank
    limit: float

    def __call__(self, features: np.ndarray, contrasts: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each image's distance, and whether it is foreign."""
        far = distances(self.bank, features)
        return far, ~(far <= self.limit) | (contrasts < self.bank.least_contrast)


def unit(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=-1, keepdims=True), 1e-12)


def distances(bank: FeatureBank, features: np.ndarray) -> np.ndarray:
    """The mean cosine distance to the nearest training images (Sun et al., 2022)."""
    count = min(NEIGHBOURS, len(bank.labels))
    return 1 - np.partition(unit(features) @ bank.columns, -count)[:, -count:].mean(axis=1)


def nearest(bank: FeatureBank, features: np.ndarray, count: int) -> list[tuple[int, float]]:
    """For one image, rows of the bank and their cosine distances."""
    far = np.maximum(1 - unit(features) @ bank.columns, 0)
    return [(int(row), float(far[row])) for row in np.argsort(far, kind="stable")[:count]]


def contrast_step(size: int) -> int:
    return max(size // _CONTRAST_SIDE, 1)


def contrast(pixels: np.ndarray) -> np.ndarray:
    """The standard deviation of each image's most varied channel.

    Features alone miss a blank frame if some class is nearly blank, as open water is.
    """
    step = contrast_step(pixels.shape[-2])
    return np.asarray(pixels[..., ::step, ::step, :]).std(axis=(-3, -2)).max(axis=-1)


@dataclasses.dataclass(frozen=True)
class Viewer:
    """A trained model that reports each image's contrast beside its logits and features."""

    target: Target[Any]
    engine: Engine
    loading: Loading
    trainable: Tree
    keep: bool = False  # Caches the decoded images.
    # By split, what `view_all` gave for a model that differs from this one in its head at most.
    known: Mapping[str, Predictions] = dataclasses.field(default_factory=dict)

    def view_all(
        self, dataset: Dataset, split: str, label: str, rows: np.ndarray | None = None
    ) -> Predictions:
        return Predictions.joined(self._view(dataset, split, label, rows))

    def build_bank(self, dataset: Dataset, split: str, most: int) -> FeatureBank:
        """Of a large split, each class gives its first images in the order of their digests."""
        source, contents = dataset.splits[split], dataset.contents[split]
        order, rank = ranked_in_class(source.labels, contents)
        rows = np.sort(order[np.argsort(rank, kind="stable")[:most]])
        viewed = self._view(dataset, split, "Feature bank", rows)
        seen = [(unit(features).astype(np.float16), c) for _, features, c in viewed]
        features, contrasts = map(np.concatenate, zip(*seen, strict=True))
        names = np.array([source.name(row) for row in rows.tolist()])
        least = float(np.quantile(contrasts, 0.01, method="lower")) / 2
        return FeatureBank(features, source.labels[rows], names, contents[rows], least)

    def choose_limit(self, bank: FeatureBank, dataset: Dataset, share: float) -> ForeignLimit:
        """On the validation images. Too few of them give the distance of the farthest."""
        groups, viewed = dataset.groups("val"), self._view(dataset, "val", "Calibration")
        far = np.concatenate([distances(bank, features) for _, features, _ in viewed])
        if groups is not None:  # Kin of training images are nearer than new images will be.
            apart = ~np.isin(groups, np.asarray(dataset.groups("train")))
            far, groups = (far[apart], groups[apart]) if apart.any() else (far, groups)
        allowed = rates.allowed_misses(len(far), share, CONFIDENCE, groups)
        misses, size = max(allowed, 0), rates.effective_size(len(far), groups)
        return ForeignLimit(
            distance=float(np.sort(far)[-1 - misses]) + _SLACK,
            share=share,
            val_images=size,
            promised=allowed >= 0,
            expected_share=(misses * size / len(far) + 1) / (size + 1),
            marked=None,
        )

    def score(
        self, dataset: Dataset, split: str, label: str, detector: Detector | None = None
    ) -> Any:
        source, logits, marks = dataset.splits[split], [], []
        for batch, features, contrasts in self._view(dataset, split, label):
            logits.append(batch)
            marks += [detector(features, contrasts)[1]] if detector else []
        scores = self.target.score(np.concatenate(logits), source.labels, dataset.groups(split))
        return dataclasses.replace(scores, foreign=np.concatenate(marks) if marks else None)

    def _view(
        self, dataset: Dataset, split: str, label: str, rows: np.ndarray | None = None
    ) -> Iterator[Predictions]:
        """The contrast takes the label's place, so that it is gathered from every host."""
        source: Source = dataset.splits[split]
        rows = np.arange(len(source)) if rows is None else rows
        if known := self.known.get(split):
            for part in np.split(rows, range(_KNOWN_BATCH, len(rows), _KNOWN_BATCH)):
                features = known.features[part]
                logits = head_logits(self.trainable["head"], features)
                yield Predictions(logits, features, known.labels[part])
            return
        source = source if len(rows) == len(source) else Subset(source, rows)
        batches = _with_contrast(self.loading.batches(source, label, self.keep))
        for seen in self.engine.predict(self.trainable, batches):
            yield seen._replace(labels=seen.labels * _CONTRAST_UNIT)


def _with_contrast(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        yield batch._replace(label=np.rint(contrast(batch.image) / _CONTRAST_UNIT).astype(np.int32))
