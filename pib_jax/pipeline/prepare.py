"""From a request to a run that is ready to train: read, plan, check and record."""

import dataclasses
import functools
import logging
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import flatten, open_keys, updated, with_choices
from pib_jax.config.presets import AS_PROBE, Settings, patch_view, probe_view
from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.engine import hosts
from pib_jax.engine.devices import Devices
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.models.backbone import Backbone, load_backbone
from pib_jax.pipeline import assemble, facts, parents, stale
from pib_jax.pipeline.clock import Clock
from pib_jax.pipeline.data import (
    describe_data,
    fold_choices,
    open_data,
    open_other_tests,
    recall_data,
    refit_data,
    store_images,
)
from pib_jax.pipeline.inherit import with_inherited_weights
from pib_jax.pipeline.model import build_loading, build_model, place
from pib_jax.pipeline.request import Request
from pib_jax.plan.cost import MOST_PATCH_VALUES, MOST_READING, patch_values
from pib_jax.store import extensions
from pib_jax.store.result import PATCH_FILE, PROBE_FILE, BackboneRecord, Inputs, RunInputs
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.settings import LOCATIONS, defining
from pib_jax.targets import Target, kind_of, stored_target
from pib_jax.train.loop import Job

logger = logging.getLogger(__name__)

_MOST_SQUEEZE = 3  # Of the images' proportions, by the resize.


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is ready to train. Its folder is locked, and says what this does."""

    config: ConfigDict  # Every key has its final value.
    folder: RunFolder
    inputs: Inputs
    dataset: Dataset
    other_tests: dict[str, Dataset]
    job: Job
    probes: dict[str, tuple[Engine, Loading]]  # How each sees the images, by its file.
    keeps_images: bool  # Whether other runs will use the decoded images.

    @property
    def validates(self) -> bool:
        """Whether folds or a validation split can choose the model."""
        return bool(self.dataset.folds) or self.job.val is not None

    @property
    def scored_split(self) -> str | None:
        """That of the headline score."""
        if self.config.train.test and "test" in self.dataset.splits:
            return "test"
        return self.dataset.validation if self.validates else None


def prepare(request: Request, clock: Clock, data: Dataset | Listing | None = None) -> Setup:
    """`data` spares reading what the config names, where the caller has it.

    On several hosts, the first makes the plan and the others take it. One's refusal stops all.
    """
    config, folder = request.config, request.folder

    @functools.cache
    def load(name: str) -> Backbone:
        if not request.config.model.backbone:
            logger.info("Loading %s. To use another, set model.backbone.", name)
        with clock.stopped():  # It may be a download.
            backbone = load_backbone(name, config.model.heads)
        if not (folder.started or config.train.refit_of):
            backbone.require_faithful()
        return backbone

    with hosts.all_hosts_or_none():
        devices = Devices.choose(config.train.devices)
    devices.connect()

    with hosts.all_hosts_or_none():
        assemble.check_early(config, devices)
        if folder.started and hosts.is_primary():
            folder.lock()
        # What does not fit the backbone is refused before the data is fetched or read.
        assemble.check_fit(config, config.model.backbone and load(config.model.backbone), devices)
        dataset = _open_on_the_clock(config, folder, data, clock)
        config = updated(
            config, {"data.pixel_range": config.data.pixel_range or dataset.pixel_range}
        )
        config = with_choices(config, fold_choices(dataset))
        with clock.stopped():
            other_tests = open_other_tests(config, dataset)
        plans = open_keys(config) and hosts.is_primary()
        choices = facts.choose(config, dataset, devices, load) if plans else {}
    config = with_choices(config, hosts.gather(choices)[0])

    with hosts.all_hosts_or_none():
        used = updated(config, AS_PROBE) if config.train.probe_only else config
        assemble.check_early(used, devices)
        target = _target(config, folder, dataset)
        backbone = load(config.model.backbone).first(config.model.blocks)
        stale.local_fingerprint(config)  # While it is loaded, for when the command is repeated.
        model = build_model(used, backbone, target.outputs, devices)
    engine = place(model, backbone, devices, config.train.batch_size, hosts.true_on_all_hosts)
    with hosts.all_hosts_or_none():
        job = assemble.build_job(used, engine, dataset, target)
        job = with_inherited_weights(job, config, folder, dataset)
    views = {PROBE_FILE: probe_view(config)}
    if config.train.patch_probe:
        views[PATCH_FILE] = patch_view(config, backbone.first(0).spec.early_blocks)
    probes = {file: _for_probe(config, job, dataset, view) for file, view in views.items()}
    settings = flatten(config)
    identity = [dataset.fingerprint, backbone.fingerprint, engine.precision, defining(settings)]
    hosts.require_same_on_all_hosts(identity, "data, backbone, precision or settings")

    with hosts.all_hosts_or_none():
        inputs = _describe(config, folder, job, dataset)
        if hosts.is_primary():
            inputs = _claim(request, settings, inputs, dataset)
    _warn_of_guesses(config, job, dataset)
    for name, other in other_tests.items():
        if count := folder.images.count_seen(other.contents["test"]):
            logger.warning("%s repeats %d training or validation images.", name, count)
    return Setup(config, folder, inputs, dataset, other_tests, job, probes, dataset is data)


def _target(config: ConfigDict, folder: RunFolder, dataset: Dataset) -> Target[Any]:
    if folder.started:
        return stored_target(folder.inputs())
    parent = config.train.init_from
    return kind_of(dataset).of(
        dataset, stored_target(RunFolder(parent).result()) if parent else None
    )


def _for_probe(
    config: ConfigDict, job: Job, dataset: Dataset, view: Settings
) -> tuple[Engine, Loading]:
    """`view` says where it sees the images otherwise than the job does."""
    config, devices = updated(config, AS_PROBE | view), job.engine.devices
    backbone = job.engine.backbone.first(config.model.blocks)
    solved = view or config.train.probe or config.train.probe_only
    if config.model.patch_head and (solved or config.model.head_init == "probe"):
        images, each = len(dataset.train_and_val()), patch_values(config, backbone.spec)
        if images * each > MOST_PATCH_VALUES:
            raise UserError(
                f"A patch head is solved for on at most {int(MOST_PATCH_VALUES / each):,} images "
                f"of {config.data.image_size} px, and there are {images:,}. Use smaller ones; or "
                "only train it, with model.patch_head=True, model.head_init=zero and "
                "train.probe=False."
            )
    if not view:
        return job.engine, job.loading
    model = build_model(config, backbone, job.target.outputs, devices)
    engine = place(model, backbone, devices, config.train.batch_size, hosts.true_on_all_hosts)
    return engine, build_loading(config, devices)


def _open_on_the_clock(
    config: ConfigDict, folder: RunFolder, data: Dataset | Listing | None, clock: Clock
) -> Dataset:
    """A benchmark's download does not count, nor does the test split's share of the reading."""
    before, dataset = clock.elapsed, _open(config, folder, data)
    seconds, sizes = clock.elapsed - before, dataset.sizes
    own = sizes["train"] + sizes.get("val", 0)
    counted = seconds * own / (own + sizes.get("test", 0)) * (config.data.source not in TASKS)
    clock.excuse(seconds - min(counted, MOST_READING * 60 * config.train.minutes))
    return dataset


def _describe(config: ConfigDict, folder: RunFolder, job: Job, dataset: Dataset) -> Inputs:
    inputs = Inputs(
        target=job.target.name,
        classes=list(dataset.names),
        data=describe_data(dataset),
        backbone=describe_backbone(config, job.engine),
    )
    if state := job.target.state:
        inputs["target_state"] = state
    if source := config.train.refit_of:
        known = folder.inputs().get("refit_of") if folder.started else None
        inputs["refit_of"] = known or parents.describe_refit(RunFolder(source))
    return inputs


def _claim(request: Request, settings: Settings, inputs: Inputs, dataset: Dataset) -> Inputs:
    """Locks the folder, and records the run or its inputs' new places."""
    folder = request.folder
    folder.lock()
    folder.require_usable()
    if folder.started:
        _require_same_run(folder, settings, inputs)
        inputs["extensions"] = folder.inputs().get("extensions", {})
    else:
        inputs["extensions"] = extensions.keep_copies(folder.path, settings)
    store_images(folder, dataset, settings)
    if request.moved or not folder.started:
        folder.record(settings, RunInputs(**inputs, given=request.given, bundled=request.bundled))
    extensions.warn_if_edited(folder.path, inputs)
    return inputs


def _require_same_run(folder: RunFolder, settings: Settings, inputs: Inputs) -> None:
    """Files may have been replaced, or another process may have begun a run here meanwhile."""
    known, stored = folder.inputs(), folder.settings()
    old, new = known["backbone"], inputs["backbone"]
    if changed := [k for k in defining(settings).keys() - LOCATIONS if settings[k] != stored[k]]:
        raise folder.another_run(", ".join(sorted(changed)))
    if known["data"]["fingerprint"] != inputs["data"]["fingerprint"]:
        raise folder.another_run("the data itself")
    if old["fingerprint"] != new["fingerprint"]:
        raise folder.another_run(f"the weights of model.backbone, which were {old['name']}'s")
    if (old["pixel_mean"], old["pixel_std"]) != (new["pixel_mean"], new["pixel_std"]):
        raise folder.another_run("the backbone's pixel statistics")


def _open(config: ConfigDict, folder: RunFolder, data: Dataset | Listing | None) -> Dataset:
    if folder.started:
        return recall_data(config, folder, data)
    if config.train.refit_of:
        return refit_data(config, data)
    dataset = data if isinstance(data, Dataset) else open_data(config, data)
    if (split := config.data.train_split) not in dataset.splits:
        raise UserError(f"{dataset.name} has no {split} split. Use data.train_split=train.")
    if len(dataset.classes) < 2 and not dataset.outputs:
        raise UserError(
            f"{dataset.name} has only the class {dataset.classes[0]!r}. Training needs two."
        )
    return dataset


def describe_backbone(config: ConfigDict, engine: Engine) -> BackboneRecord:
    return BackboneRecord(
        name=config.model.backbone,
        licence=engine.backbone.licence,
        fingerprint=engine.backbone.fingerprint,
        pixel_mean=list(engine.model.pixel_mean),
        pixel_std=list(engine.model.pixel_std),
    )


def _warn_of_guesses(config: ConfigDict, job: Job, dataset: Dataset) -> None:
    backbone, model = job.engine.backbone, job.engine.model
    for key, sentence in backbone.guesses.items():
        if not config[key]:
            logger.warning("%s", sentence)
    if backbone.pixels not in (None, used := (model.pixel_mean, model.pixel_std)):
        logger.warning(
            "Pixels are scaled with mean and std %s, not the checkpoint's %s.",
            used,
            backbone.pixels,
        )
    if dataset.variant.startswith("vtab-1k") and not config.data.source.startswith("vtab/"):
        logger.warning(
            "This looks like a VTAB-1k task, but as a plain folder it does not get VTAB-1k's "
            "settings. For those, use --config=vtab:TASK with data.root."
        )
    table, (height, width, _) = dataset.table, model.input.shape
    squeeze = np.median(np.log(table["height"] / table["width"] * width / height))
    if dataset.is_own and abs(squeeze) >= np.log(_MOST_SQUEEZE):
        logger.warning(
            "data.image_size=%s loses most of images such as these, of %dx%d px. Give its "
            "HEIGHTxWIDTH their proportions.",
            *(model.input.size, np.median(table["height"]), np.median(table["width"])),
        )
    if job.val is None and config.train.select == "best" and not config.train.probe_only:
        logger.warning("There is no validation split to choose by, so the last epoch is kept.")
