"""`pib check --deep`: near-copies and likely wrong labels, with the help of a backbone."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from pib_jax.analysis import audit_page
from pib_jax.config.build import build_config
from pib_jax.data.checks import near_copies, report
from pib_jax.data.checks.groups import clusters
from pib_jax.data.dataset import Listing, Source
from pib_jax.data.folds import deal
from pib_jax.data.inspection import inspect_listing
from pib_jax.data.readers.inventory import Inventory
from pib_jax.data.splits import SplitRule
from pib_jax.data.table import with_columns
from pib_jax.engine.devices import Devices
from pib_jax.errors import UserError
from pib_jax.models.backbone import load_backbone
from pib_jax.pipeline.model import build_engine, build_loading
from pib_jax.targets.classification import Classification, fit_temperature, probabilities

logger = logging.getLogger(__name__)

_FOLDS = 5
_C = 0.01  # A tenth of the usual probe's, so that it does not learn the wrong labels too.
_SMALL, _USUAL = 112, 224  # Image sizes.


def audit(
    listing: Listing,
    rule: SplitRule,
    output: Path,
    backbone: str,
    image_size: int | None,
    workers: int,
) -> tuple[report.Inspection, list[str]]:
    """Writes the page and the CSV files. Returns the plain checks, and what this adds to them."""
    audit_page.check_output(output)
    if not listing.is_own:  # A benchmark then gets the checks of a user's own data.
        listing = dataclasses.replace(listing, inventory=Inventory())
    embed = Embedder(backbone, image_size, workers)
    found = inspect_listing(listing, rule, workers=workers, fresh=True)
    if reason := report.why_untrainable(found.dataset):
        raise UserError(f"{listing.name} {reason}")
    dataset = found.dataset
    before = table = dataset.table[dataset.table["split"] != ""]
    features = embed(source := dataset.source(table))
    if listing.reading.near_copies:
        alike = near_copies.by_features(features, found.sketches[table["record"]], source, workers)
        copy, group = (clusters(len(table), table[k], alike) for k in ("copy", "group"))
        table = with_columns(table, copy=copy, group=group)
    chances = out_of_fold(features, table, len(dataset.classes))
    disputed = audit_page.write(output, dataset, table, chances)
    logger.info("Wrote %s.", output / audit_page.PAGE)
    more = []
    if extra := len(set(before["group"])) - len(set(table["group"])):
        more.append(
            f"The backbone led to {extra:,} more pair(s) of near-copies. For a run to keep those "
            f"together too, set data.group={output / audit_page.DUPLICATES}."
        )
    if disputed:
        page = output / audit_page.PAGE
        more.append(f"A probe strongly disputes {disputed:,} label(s); see {page}.")
    return found, more


class Embedder:
    """It loads the backbone at once, so a wrong name is refused before the images are read."""

    def __init__(self, name: str, image_size: int | None, workers: int) -> None:
        backbone, devices = load_backbone(name), Devices.choose(0)
        settings = {
            "data.source": "demo/digits",
            "method": "linear",
            "model.backbone": name,
            "data.image_size": image_size or (_SMALL if backbone.spec.small_crops else _USUAL),
            "data.augment": "none",
            "data.workers": workers,
            "train.batch_size": devices.round_up(64),
        }
        config = build_config(settings)
        self._engine = build_engine(config, backbone, 2, devices)
        self._loading = build_loading(config, devices)

    def __call__(self, source: Source) -> np.ndarray:
        batches = self._loading.batches(source, "Embedding")
        return self._engine.predict_all(self._engine.model.init(0), batches).features


def out_of_fold(features: np.ndarray, table: np.ndarray, classes: int) -> np.ndarray:
    """Each image's probabilities, from a probe that saw neither it nor its group."""
    labels, fold = table["label"].copy(), deal(table, _FOLDS, 0)
    if not fold.any():
        raise UserError("All the images are one group, so no label can be judged by the others.")
    logits, target = np.empty((len(labels), classes), np.float32), Classification(("",) * classes)
    for number in np.unique(fold):
        probe = target.fit_head(features[fold != number], labels[fold != number], _C, False)
        logits[fold == number] = features[fold == number] @ probe["kernel"] + probe["bias"]
    return probabilities(logits, fit_temperature(logits, labels))
