"""`pib check --deep`: near-copies and likely wrong labels, with the help of a backbone."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from pib_jax import outputs
from pib_jax.analysis import audit_page, suspects
from pib_jax.config.build import build_config
from pib_jax.data.checks import near_copies, report
from pib_jax.data.checks.groups import clusters
from pib_jax.data.dataset import Listing, Source
from pib_jax.data.inspection import inspect_listing
from pib_jax.data.readers.inventory import Inventory
from pib_jax.data.splits import SplitRule
from pib_jax.data.table import with_columns
from pib_jax.engine.devices import Devices
from pib_jax.errors import UserError
from pib_jax.models.backbone import load_backbone
from pib_jax.pipeline.model import build_engine, build_loading

logger = logging.getLogger(__name__)

_SMALL, _USUAL = 112, 224  # Image sizes.


def audit(
    listing: Listing,
    rule: SplitRule,
    folds: int | None,
    output: Path,
    backbone: str,
    image_size: int | None,
    workers: int,
) -> tuple[report.Inspection, list[str]]:
    """Writes the page and the CSV files. Returns the plain checks, and what this adds to them."""
    outputs.check(output, audit_page.PAGE, audit_page.DUPLICATES, audit_page.SUSPECTS)
    if not listing.is_own:  # A benchmark then gets the checks of a user's own data.
        listing, folds = dataclasses.replace(listing, inventory=Inventory()), folds or 0
    embed = Embedder(backbone, image_size, workers)
    found = inspect_listing(listing, rule, workers=workers, fresh=True, folds=folds)
    if reason := report.why_untrainable(found):
        raise UserError(f"{listing.name} {reason}")
    dataset = found.dataset
    before = table = dataset.table[dataset.table["split"] != ""]
    features = embed(source := dataset.source(table))
    if listing.reading.near_copies:
        alike = near_copies.by_features(features, found.sketches[table["record"]], source, workers)
        copy, group = (clusters(len(table), table[k], alike) for k in ("copy", "group"))
        table = with_columns(table, copy=copy, group=group)
    # Only a class can be disputed.
    verdicts = suspects.judge(features, table) if not dataset.outputs else suspects.none(table)
    audit_page.write(output, dataset, table, verdicts)
    logger.info("Wrote %s.", output / audit_page.PAGE)
    more = []
    if extra := len(set(before["group"])) - len(set(table["group"])):
        more.append(
            f"The backbone led to {extra:,} more pair(s) of near-copies. For a run to keep those "
            f"together too, set data.group={output / audit_page.DUPLICATES}."
        )
    if disputed := int(verdicts.disputed.sum()):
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
