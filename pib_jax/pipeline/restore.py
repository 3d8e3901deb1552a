"""A finished run, restored for inference on whatever devices are here."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pib_jax.config.build import nest
from pib_jax.config.keys import check_setting
from pib_jax.config.presets import AS_PROBE
from pib_jax.data import catalog
from pib_jax.data.dataset import Dataset, Listing, Source
from pib_jax.data.reopen import Growth
from pib_jax.engine.devices import Devices
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.evaluation.explanation import Pictures, training_pictures
from pib_jax.evaluation.inference import Predictor
from pib_jax.models.backbone import load_backbone
from pib_jax.pipeline import assemble, rules
from pib_jax.pipeline.data import list_data, open_data, recall_data
from pib_jax.pipeline.inherit import as_numbers
from pib_jax.pipeline.model import build_engine, build_loading
from pib_jax.pipeline.seen import Seen, seen_in
from pib_jax.store import extensions, seals
from pib_jax.store.checkpoints import fitted, named
from pib_jax.store.folds import OutOfFold
from pib_jax.store.result import Result, unscored_refit
from pib_jax.store.run_folder import RunFolder
from pib_jax.structs import Tree
from pib_jax.targets import stored_target
from pib_jax.train.initial import blank_trainable

logger = logging.getLogger(__name__)

# The loss terms and the rules may include a user's own, whose file inference should not need.
_FOR_INFERENCE = {"train.remat": False, "loss.terms": (), "train.rules": ()}
NO_DATA = "imported:"  # How the `data.source` of an imported run begins, if its task is unknown.


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    folder: RunFolder
    settings: Mapping[str, Any]
    result: Result
    predictor: Predictor
    given: Listing | None = None  # Images in memory, which the run's folder lacks.

    @property
    def engine(self) -> Engine:
        return self.predictor.engine

    @property
    def loading(self) -> Loading:
        return self.predictor.loading

    @property
    def trainable(self) -> Tree:
        """The selected epoch's weights, in NumPy."""
        return self.predictor.trainable

    @property
    def classes(self) -> tuple[str, ...]:
        return self.predictor.classes

    @property
    def temperature(self) -> float:
        """Divides the logits, so that confidence matches accuracy on the validation split."""
        return self.predictor.temperature

    def with_predictor(self, **changes: Any) -> "TrainedRun":
        return dataclasses.replace(self, predictor=dataclasses.replace(self.predictor, **changes))

    def lacks(self) -> str:
        """A sentence, if the run cannot mark foreign images."""
        if self.predictor.detector:
            return ""
        tuned = self.engine.model.adapts_backbone
        return rules.lacks(self.folder, self.result, self.predictor.bank, tuned)

    def dataset(
        self,
        other: str | None = None,
        listing: Listing | None = None,
        classes: Sequence[str] = (),
        growth: Growth = Growth.UNSPLIT,
    ) -> Dataset:
        """The run's own data, wherever it now lies; or other data, labelled with its classes.

        `classes` may add more after the run's own. With them, `other` is read whole.
        `growth` is what `other` may have gained, and still be the run's own data.
        """
        moved = {} if other is None else {"data.source": other}
        config = nest({**self.settings, "data.target": self.result["target"], **moved})
        if listing is None and "imported_from" in self.result:
            listing = self._by_number(config)
        if listing is None and other is None:
            try:
                if not self.given:
                    catalog.locate(config.data.source, config.data.root)
            except UserError as error:
                raise UserError(
                    f"{error} If the run's data has moved, give its new place as --data or --root."
                ) from None
            return recall_data(config, self.folder, self.given, Growth.ANY)
        resplit = config.data.folds or config.data.cross_validate
        if not (listing or classes) and (resplit or self.folder.images.split().by_name):
            with contextlib.suppress(UserError):  # Then these are other images.
                dataset = recall_data(config, self.folder, growth=growth)
                logger.info("%s is the run's own data, so its saved split applies.", other)
                return dataset
        return open_data(config, listing, classes or self.classes)

    def dataset_to_score(self, other: str | None, listing: Listing | None, split: str) -> Dataset:
        """Images that `other` has gained since the run are test images, like its own."""
        if split != "test":
            return self.dataset(other, listing)
        whole = self.classes if other and unscored_refit(self.result) else ()
        return self.dataset(other, listing, whole, Growth.NONE)

    def _by_number(self, config: ConfigDict) -> Listing:
        """The data, with an imported model's numbers for its classes."""
        if (source := config.data.source).startswith(NO_DATA):
            raise UserError(f"{self.folder.path} was imported without its data. Give --data=PATH.")
        listing = list_data(config, other=True)
        if (numbers := as_numbers(listing, source, len(self.classes))) is None:
            raise UserError(
                f"{source} has {len(listing.classes)} named classes, and the imported model has "
                f"{len(self.classes)} numbered ones. Label the images with those numbers."
            )
        return dataclasses.replace(listing, classes=numbers)

    def pictures(self, dataset: Dataset | None = None) -> Pictures:
        """`dataset` is the run's own, if it is already open."""
        bank, pixel_range = self.predictor.bank, self.settings["data.pixel_range"]
        return training_pictures(bank, pixel_range, lambda: dataset or self.dataset())

    def has_split_of(self, dataset: Dataset) -> bool:
        """Whether this is the run's data, divided as the run had it."""
        same = dataset.fingerprint == self.result["data"]["fingerprint"]
        return (
            same
            and dataset.folds == self.result.get("folds", 0)
            and not unscored_refit(self.result)
        )

    def seen_in(self, dataset: Dataset) -> Seen:
        """Images in memory, and files that no table names, are found by opening its data."""
        own, in_files = None, self.result["data"]["variant"] in ("folders", "manifest")
        if self.given or (in_files and not self.folder.images.path.is_file()):
            with contextlib.suppress(UserError):
                own = self.dataset()
        return seen_in(dataset, self.folder, own=own)


def restore(
    path: Path | str,
    overrides: dict[str, Any] | None = None,
    sets_thresholds: bool = False,
    one_device: bool = False,
) -> TrainedRun:
    """`overrides` are config keys, for a backbone or data that moved, or another precision.

    Only a caller that `sets_thresholds` may open a run that has lost its own. A model that serves
    wants `one_device`, and leaves a machine's other cards alone.
    """
    folder = RunFolder(path)
    folder.require_finished()
    changes = {name: check_setting(name, value) for name, value in (overrides or {}).items()}
    stored, result = folder.model_settings() | changes, folder.result()
    folder.require_intact(result)
    if not sets_thresholds:
        rules.require_present(folder)
    probe = result["model"]["candidate"] == "probe"
    config = nest(stored | _FOR_INFERENCE | (AS_PROBE if probe else {}) | changes)
    extensions.warn_if_edited(folder.path, result)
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
    devices = Devices.for_inference(one_device)
    target = stored_target(result)
    engine = build_engine(config, backbone, target.outputs, devices)
    start = assemble.build_start(config, assemble.build_step_spec(config, engine.model))
    blank, file = blank_trainable(engine.model, start), folder.path / result["model"]["file"]
    weights = fitted(folder.model_weights(), blank, file)
    stored_rules = rules.stored(folder, result["model"]["sha256"] or seals.digest(named(weights)))
    model = target, engine, build_loading(config, devices), weights
    folded = functools.partial(OutOfFold.load, folder.path) if "folds" in result else None
    predictor = Predictor(*model, rules.temperature(folder, result), *stored_rules, folded)
    return TrainedRun(folder, stored, result, predictor)


def pick_split(dataset: Dataset, name: str) -> Source:
    if name not in dataset.splits:
        raise UserError(f"{dataset.name} has no {name} split; it has {', '.join(dataset.sizes)}.")
    return dataset.splits[name]
