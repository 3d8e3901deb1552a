"""Tells an image that is unlike the training images: far from them in features, or blank."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pib_jax.data.dataset import Dataset, Part, Source
from pib_jax.data.shots import ranked_in_class
from pib_jax.data.table import FOLDS
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine, Predictions
from pib_jax.evaluation import centres, limits
from pib_jax.evaluation.patch_probe import pooled_logits
from pib_jax.evaluation.probe import head_logits
from pib_jax.store import seals
from pib_jax.store.checkpoints import named
from pib_jax.store.folds import OutOfFold
from pib_jax.store.thresholds import FeatureBank, ForeignLimit, Summary
from pib_jax.structs import Batch, Tree
from pib_jax.targets import Target

PLAIN = 1.0  # The contrast below which a frame is blank, for a run that kept no features.
_CONTRAST_SIDE = 32  # Contrast is measured on about this many rows and columns.
_CONTRAST_UNIT = 1e-3  # It travels through the devices as a whole number of these.
_KNOWN_BATCH = 1024  # Bounds the table of distances to the bank.


@dataclasses.dataclass(frozen=True)
class Detector:
    summary: Summary
    limit: float
    least_contrast: float

    def __call__(self, features: Any, contrasts: Any) -> tuple[Any, Any]:
        """Each image's distance, and whether it is foreign. It takes NumPy's or JAX's arrays."""
        far = centres.distances(self.summary, features)
        return far, ~(far <= self.limit) | (contrasts < self.least_contrast)


def nearest(bank: FeatureBank, features: np.ndarray, count: int) -> list[tuple[int, float]]:
    """For one image, rows of the bank and their cosine distances."""
    far = np.maximum(1 - centres.unit(features) @ bank.columns, 0)
    return [(int(row), float(far[row])) for row in np.argsort(far, kind="stable")[:count]]


def contrast_step(size: int) -> int:
    return max(size // _CONTRAST_SIDE, 1)


def contrast(pixels: Any) -> Any:
    """The standard deviation of each image's most varied channel.

    Features alone miss a blank frame if some class is nearly blank, as open water is.
    """
    step = contrast_step(pixels.shape[-2])
    return pixels[..., ::step, ::step, :].std(axis=(-3, -2)).max(axis=-1)


@dataclasses.dataclass(frozen=True)
class Viewer:
    """A trained model that reports each image's contrast beside its logits and features."""

    target: Target[Any]
    engine: Engine
    loading: Loading
    trainable: Tree
    keep: bool = False  # Caches the decoded images.
    # By split, what `view_all` gave for a model that differs from this one in its head at most.
    # Under a patch head, the patches take the logits' place.
    known: Mapping[str, Predictions] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def digest(self) -> str:
        """Of its weights."""
        return seals.digest(named(self.trainable))

    def view_all(
        self, dataset: Dataset, split: str, label: str, rows: np.ndarray | None = None
    ) -> Predictions:
        return Predictions.joined(self._view(dataset, split, label, rows))

    def knowing(self, dataset: Dataset, splits: Sequence[str], label: str) -> "Viewer":
        """So that any head can be tried on these splits without running the backbone again."""
        views = (self._view(dataset, s, label, None, self.engine.model.by_patch) for s in splits)
        known = dict(zip(splits, map(Predictions.joined, views), strict=True))
        return dataclasses.replace(self, known={**self.known, **known})

    def build_bank(
        self, dataset: Dataset, split: str, most: int, among: np.ndarray | None = None
    ) -> FeatureBank:
        """Of a large split, each class gives its first images in the order of their digests."""
        source, contents = dataset.splits[split], dataset.contents[split]
        rows = np.arange(len(source)) if among is None else among
        order, rank = ranked_in_class(source.labels[rows], contents[rows])
        rows = np.sort(rows[order[np.argsort(rank, kind="stable")[:most]]])
        viewed = self._view(dataset, split, "Feature bank", rows)
        seen = [(centres.unit(features).astype(np.float16), c) for _, features, c in viewed]
        features, contrasts = map(np.concatenate, zip(*seen, strict=True))
        names = np.array([source.name(row) for row in rows.tolist()])
        least = float(np.quantile(contrasts, 0.02, method="higher")) / 2
        columns = features, source.labels[rows], names, contents[rows]
        answers = np.array(dataset.answers(dataset.rows[split][rows])) if dataset.outputs else None
        bank = FeatureBank(*columns, least, self.digest, answers=answers)
        return centres.summarised(bank, _groups(dataset, bank.contents))

    def choose_limit(
        self,
        bank: FeatureBank,
        dataset: Dataset,
        held_out: np.ndarray | OutOfFold | None,
        share: float,
    ) -> ForeignLimit | None:
        """`held_out` is a mask of the validation images that count, or what the folds found."""
        if not bank.summary:
            return None
        val, tuned = None, self.engine.model.adapts_backbone
        if isinstance(held_out, OutOfFold):
            blank, known = held_out.contrasts < bank.least_contrast, held_out.distances >= 0
            val = limits.of_held_out(held_out.distances, blank, dataset.groups(FOLDS), known)
        elif held_out is not None:
            seen = self.view_all(dataset, "val", "Calibration")
            far, blank = (
                centres.distances(bank.summary, seen.features),
                seen.labels < bank.least_contrast,
            )
            val = limits.of_held_out(far, blank, dataset.groups("val"), held_out)
        elif tuned:
            return None
        training = limits.of_training(bank, _groups(dataset, bank.contents))
        return limits.choose(val, training, share, tuned, bank.weights)

    def score(
        self, dataset: Dataset, split: str, label: str, detector: Detector | None = None
    ) -> Any:
        source, logits, marks = dataset.splits[split], [], []
        for batch, features, contrasts in self._view(dataset, split, label):
            logits.append(batch)
            marks += [detector(features, contrasts)[1]] if detector else []
        scores = self.target.score(
            np.concatenate(logits), self.target.truths(source), dataset.groups(split)
        )
        return dataclasses.replace(scores, foreign=np.concatenate(marks) if marks else None)

    def _view(
        self, dataset: Dataset, split: str, label: str, rows: Any = None, patches: bool = False
    ) -> Iterator[Predictions]:
        """The contrast takes the label's place, so that it is gathered from every host."""
        assert split != FOLDS, "The model has learnt from these images."
        source: Source = dataset.splits[split]
        rows = np.arange(len(source)) if rows is None else rows
        if known := self.known.get(split):
            for part in np.split(rows, range(_KNOWN_BATCH, len(rows), _KNOWN_BATCH)):
                features, head = known.features[part], self.trainable["head"]
                if self.engine.model.by_patch:
                    logits = pooled_logits(head, known.logits[part])
                else:
                    logits = head_logits(head, features)
                yield Predictions(logits, features, known.labels[part])
            return
        source = source if len(rows) == len(source) else Part(source, rows)
        batches = _with_contrast(self.loading.batches(source, label, self.keep))
        for seen in self.engine.predict(self.trainable, batches, patches):
            yield seen._replace(labels=seen.labels * _CONTRAST_UNIT)


def _groups(dataset: Dataset, contents: np.ndarray) -> np.ndarray:
    """Of the images with these digests."""
    if not dataset.is_own:
        return np.arange(len(contents))
    known = dict(dataset.table[["digest", "group"]].tolist())
    return np.array([known[content] for content in contents.tolist()])


def _with_contrast(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        yield batch._replace(label=np.rint(contrast(batch.image) / _CONTRAST_UNIT).astype(np.int32))
