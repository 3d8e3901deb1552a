"""A finished run, restored for inference on whatever devices are here."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pib_jax.config.build import nest
from pib_jax.config.keys import check_setting
from pib_jax.data import catalog
from pib_jax.data.dataset import Dataset, Listing, Source
from pib_jax.data.images import ImageError, ImageLike
from pib_jax.engine.devices import Devices
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.evaluation import inference, summary
from pib_jax.evaluation.scores import overlaps_of, score
from pib_jax.models.backbone import load_backbone
from pib_jax.pages.html import check_page_path
from pib_jax.pipeline import assemble
from pib_jax.pipeline.inherit import as_numbers
from pib_jax.pipeline.request import for_other_data, open_data, recall_data
from pib_jax.records.checkpoints import Checkpoints
from pib_jax.records.result import Result
from pib_jax.records.run_folder import RunFolder
from pib_jax.structs import Tree
from pib_jax.train.initial import blank_trainable

logger = logging.getLogger(__name__)

# The loss terms may include a user's own, whose file inference should not need.
_FOR_INFERENCE = {"train.devices": 0, "train.remat": False, "loss.terms": ()}
NO_DATA = "imported:"  # How the `data.source` of an imported run begins, if its task is unknown.


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    folder: RunFolder
    settings: Mapping[str, Any]
    result: Result
    engine: Engine
    loading: Loading
    trainable: Tree  # The selected epoch's weights, in NumPy.

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.result["classes"])

    @property
    def temperature(self) -> float:
        """Divides the logits, so that confidence matches accuracy on the validation split."""
        return float(self.result["temperature"])

    def dataset(self, other: str | None = None, listing: Listing | None = None) -> Dataset:
        """The run's own data, wherever it now lies; or other data, labelled with its classes."""
        if listing is None and "imported_from" in self.result:
            listing = self._by_number(other or self.settings["data.source"])
        if listing is not None:
            return catalog.open_dataset(
                listing.name,
                classes=self.classes,
                listing=dataclasses.replace(listing, reading=for_other_data(nest(self.settings))),
                skip_unreadable=self.settings["data.skip_unreadable"],
            )
        if other is not None:
            moved = nest({**self.settings, "data.source": other})
            if self.folder.split.is_file() or self.settings["data.folds"]:
                with contextlib.suppress(UserError):  # Then these are other images.
                    dataset = open_data(moved, self.folder)
                    if dataset.fingerprint == self.result["data"]["fingerprint"]:
                        logger.info("%s is the run's own data, so its saved split applies.", other)
                        return dataset
            return open_data(moved, classes=self.classes)
        try:
            catalog.locate(self.settings["data.source"], self.settings["data.root"])
        except UserError as error:
            raise UserError(
                f"{error} If the run's data has moved, give its new place as --data or --root."
            ) from None
        return recall_data(nest(self.settings), self.folder)

    def _by_number(self, source: str) -> Listing:
        """The data, with an imported model's numbers for its classes."""
        if source.startswith(NO_DATA):
            raise UserError(f"{self.folder.path} was imported without its data. Give --data=PATH.")
        how = for_other_data(nest(self.settings))
        listing = catalog.read_listing(source, self.settings["data.root"], reading=how)
        if (numbers := as_numbers(listing, source, len(self.classes))) is None:
            raise UserError(
                f"{source} has {len(listing.classes)} named classes, and the imported model has "
                f"{len(self.classes)} numbered ones. Label the images with those numbers."
            )
        return dataclasses.replace(listing, classes=numbers, strays={})

    def classify(
        self,
        images: Sequence[ImageLike] | np.ndarray,
        on_unreadable: Callable[[int, ImageError], None],
    ) -> Iterator[inference.Classified]:
        model = self.engine, self.loading, self.trainable, self.temperature
        return inference.classify(*model, images, on_unreadable)

    def evaluate(
        self, dataset: Dataset, split: str, page: Path | None = None, present_only: bool = False
    ) -> dict[str, Any]:
        """The split's scores. With `page`, they are also written there as HTML.

        With `present_only`, the model chooses among the classes that the split has.
        """
        source = pick_split(dataset, split)
        if page:
            check_page_path(page)
        batches = self.loading.batches(source, "Scoring")
        scores = score(self.engine, self.trainable, batches, dataset.groups(split))
        scores = scores.at(self.temperature)
        classes = self.classes
        if present_only:
            classes = tuple(classes[label] for label in np.unique(scores.labels))
            scores = scores.among_present()
        own = dataset.fingerprint == self.result["data"]["fingerprint"]
        if own:
            shared = overlaps_of(dataset, self.settings["data.train_split"], split, scores)
            warnings = summary.overlap_warnings([one for one in shared if one["split"] == split])
        else:
            warnings = self._overlap(dataset, split)
        for warning in warnings:
            logger.warning("%s", warning)
        if page:
            from pib_jax.evaluation.score_page import write_score_page

            title, notes = summary.page_text(self.result, dataset.name, split, own)
            write_score_page(page, title, warnings + notes, scores, classes, source)
        recall = zip(classes, scores.recall.tolist(), strict=True)
        by_class = {name: None if np.isnan(value) else value for name, value in recall}
        return {"data": dataset.name, "split": split, **scores.summary(), "recall": by_class}

    def _overlap(self, dataset: Dataset, split: str) -> list[str]:
        if not (count := self.folder.count_seen(dataset.contents[split])):
            return []
        return [
            f"{count:,} of these {len(dataset.splits[split]):,} images are among the model's "
            "training or validation images, so this score is too high."
        ]


def restore(path: Path | str, overrides: dict[str, Any] | None = None) -> TrainedRun:
    """`overrides` are config keys, for a backbone or data that moved, or another precision."""
    folder = RunFolder(path)
    folder.require_finished()
    changes = {name: check_setting(name, value) for name, value in (overrides or {}).items()}
    stored, result = folder.settings() | changes, folder.result()
    config = nest(stored | _FOR_INFERENCE | changes)
    folder.warn_of_edited_extensions(result)
    # A copy of the weights without its preprocessor file must not change the pixels' scaling.
    for name in ("pixel_mean", "pixel_std"):
        config.model[name] = tuple(result["backbone"][name])
    try:
        backbone = load_backbone(config.model.backbone, config.model.heads)
    except UserError as error:
        raise UserError(
            f"Cannot load the backbone of {folder.path}. {error} "
            "If it has moved, pass --backbone=PATH; if it is your own, --extension=FILE."
        ) from None
    if backbone.fingerprint != result["backbone"]["fingerprint"]:
        raise UserError(
            f"{config.model.backbone} is not the backbone that {folder.path} was trained on: its "
            f"fingerprint is {backbone.fingerprint}, not {result['backbone']['fingerprint']}. "
            "Pass the right one as --backbone."
        )
    devices = Devices.choose(config.train.devices)
    engine = assemble.build_engine(config, backbone, len(result["classes"]), devices)
    start = assemble.build_start(config, assemble.build_step_spec(config, engine.model))
    if not folder.checkpoints.is_dir():
        raise UserError(f"{folder.checkpoints} is missing. Copy the whole run folder.")
    with Checkpoints(folder.checkpoints, read_only=True) as checkpoints:
        weights = checkpoints.selected(blank_trainable(engine.model, start))
    return TrainedRun(
        folder, stored, result, engine, assemble.build_loading(config, devices), weights
    )


def pick_split(dataset: Dataset, name: str) -> Source:
    if name not in dataset.splits:
        raise UserError(f"{dataset.name} has no {name} split; it has {', '.join(dataset.splits)}.")
    return dataset.splits[name]
