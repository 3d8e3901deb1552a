"""From a config to a final `Setup`. Every choice and every check is called from here."""

import dataclasses
import logging
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import flatten, longest_prompt, open_keys, updated
from pib_jax.config.presets import AS_PROBE, Settings
from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.data.dataset import Dataset, Listing, Source
from pib_jax.engine import hosts
from pib_jax.engine.devices import Devices
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.evaluation import survey, symmetry
from pib_jax.models.backbone import Backbone, load_backbone
from pib_jax.pipeline import assemble, baseline, choices, cost, refit, sizing
from pib_jax.pipeline.clock import Clock
from pib_jax.pipeline.data import (
    describe_data,
    list_data,
    open_data,
    open_other_tests,
    reading_of,
    recall_data,
    store_images,
)
from pib_jax.pipeline.inherit import inherited_weights
from pib_jax.pipeline.model import build_loading, build_model, place
from pib_jax.pipeline.request import with_choices
from pib_jax.store.result import BackboneRecord, Inputs
from pib_jax.store.run_folder import RunFolder, defining
from pib_jax.train.initial import blank_trainable
from pib_jax.train.loop import Job

logger = logging.getLogger(__name__)

_MOST_READING = 0.25  # Of `train.minutes`. The first check of a large data set may take far longer.


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is ready to train. Its folder is locked, and says what this does."""

    settings: Mapping[str, Any]  # Every key has its final value.
    dataset: Dataset
    job: Job
    test: Source | None  # None if the run must not look at it.
    other_tests: dict[str, Dataset]
    inputs: Inputs
    operations: float  # Of the whole run.
    chose: bool  # Whether any key was left to be chosen.
    timed: bool  # Whether the clock has just sized it.
    probe: baseline.Baseline | None  # If that took fitting it first.


def resolve(
    config: ConfigDict,
    folder: RunFolder,
    clock: Clock,
    data: Dataset | Listing | None = None,
    backbone: Backbone | None = None,
) -> Setup:
    """Lists the data once, loads the backbone once, and makes or recalls the automatic choices.

    `data` and `backbone` spare loading what the config names, where the caller has them. On several
    hosts, the first makes the choices and the others take them, and one host's refusal stops all.
    """
    left_open = open_keys(config)
    with hosts.all_hosts_or_none():
        devices = Devices.choose(config.train.devices)
    devices.connect()

    with hosts.all_hosts_or_none():
        folder.moved_inputs(flatten(config))
        if folder.started:
            config = with_choices(config, folder.settings())
        assemble.check_early(config, devices)
        refit.check_settings(config)
        if folder.started and hosts.is_primary():
            folder.lock()
        # What does not fit the backbone is refused before the data is fetched or read.
        if config.model.backbone:
            backbone = backbone or _load(config, clock)
        assemble.check_fit(config, backbone, devices)
        dataset = _open_on_the_clock(config, folder, data, clock)
        classes = len(dataset.classes)
        with clock.stopped():
            other_tests = open_other_tests(config, dataset.classes)

    sized = None

    def for_data_and_budget() -> Settings:
        nonlocal sized
        made = choices.for_data(config, dataset)
        if config.train.steps is not None:
            return made | choices.for_budget(config, dataset.sizes, classes, devices, backbone)
        sized = sizing.size_model(config, dataset, devices, backbone, clock)
        return made | sized.model(config)

    asked = config = _choose(config, for_data_and_budget)
    if config.train.probe_only:  # If the budget chose this, the method's own keys give way.
        config = updated(config, AS_PROBE)
    if made := {name: config[name] for name in left_open if config[name] is not None}:
        logger.info("%s", choices.describe(made, dataset))  # Before any weights are fetched.

    with hosts.all_hosts_or_none():
        assemble.check_early(config, devices)
        backbone = (backbone or _load(config, clock)).first(config.model.blocks)
        model = build_model(config, backbone, classes, devices)
    engine = place(model, backbone, devices, config.train.batch_size, hosts.true_on_all_hosts)
    with hosts.all_hosts_or_none():
        inherited = _inheritance(config, engine, dataset)
    config = _choose(config, lambda: _for_engine(config, engine, dataset, sized))
    timed, probe = config.train.steps is None and config.train.use_clock, None
    if config.train.steps is None:
        config, probe = _choose_length(config, engine, dataset, folder, sized, clock)

    settings = flatten(with_choices(asked, flatten(config)))
    with hosts.all_hosts_or_none():
        job = assemble.build_job(config, engine, dataset)
    job = dataclasses.replace(job, start=job.start._replace(inherited=inherited))
    job = refit.with_same_probe(config, job)
    identity = [dataset.fingerprint, backbone.fingerprint, engine.precision, defining(settings)]
    hosts.require_same_on_all_hosts(identity, "data, backbone, precision or settings")
    inputs = Inputs(
        classes=list(dataset.classes),
        data=describe_data(dataset),
        backbone=describe_backbone(config, engine),
    )
    with hosts.all_hosts_or_none():
        if hosts.is_primary():
            folder.lock()
            folder.moved_inputs(settings)
            store_images(folder, dataset, settings)
            inputs = folder.claim(settings, inputs)
            folder.warn_of_edited_extensions(inputs)
    _warn_of_doubts(config, job, dataset)
    for name, other in other_tests.items():
        if count := folder.images.count_seen(other.contents["test"]):
            logger.warning("%s repeats %d training or validation images.", name, count)

    work = cost.workload(config, cost.Sizes.in_use(config, dataset.sizes))
    each = backbone.operations(config.data.image_size, longest_prompt(config))
    about = inputs, work.operations(each), bool(left_open), timed, probe
    test = dataset.splits.get("test") if config.train.test else None
    return Setup(types.MappingProxyType(settings), dataset, job, test, other_tests, *about)


def _load(config: ConfigDict, clock: Clock) -> Backbone:
    with clock.stopped():  # It may be a download.
        return load_backbone(config.model.backbone, config.model.heads)


def _open_on_the_clock(
    config: ConfigDict, folder: RunFolder, data: Dataset | Listing | None, clock: Clock
) -> Dataset:
    """A benchmark's download does not count, nor does the test split's share of the reading."""
    before, dataset = clock.spent, _open(config, folder, data)
    seconds, sizes = clock.spent - before, dataset.sizes
    own = sizes["train"] + sizes.get("val", 0)
    counted = seconds * own / (own + sizes.get("test", 0)) * (config.data.source not in TASKS)
    clock.excuse(seconds - min(counted, _MOST_READING * clock.allowed))
    return dataset


def _open(config: ConfigDict, folder: RunFolder, data: Dataset | Listing | None) -> Dataset:
    if folder.started:
        return recall_data(config, folder, data)
    if config.train.refit_of:
        return recall_data(config, RunFolder(config.train.refit_of), data)
    if not isinstance(data, Dataset):
        data = open_data(config, listing=list_data(config, reading_of(config), data))
    dataset = data
    if (split := config.data.train_split) not in dataset.splits:
        raise UserError(f"{dataset.name} has no {split} split. Use data.train_split=train.")
    if len(dataset.classes) < 2:
        raise UserError(f"{dataset.name} has only the class {dataset.classes[0]!r}; it takes two.")
    return dataset


def _choose(config: ConfigDict, rules: Callable[[], Settings]) -> ConfigDict:
    """Fills in those of the open keys that `rules` decides on the first host."""
    with hosts.all_hosts_or_none():
        made = rules() if open_keys(config) and hosts.is_primary() else {}
    return with_choices(config, hosts.gather(made)[0])


def _for_engine(
    config: ConfigDict, engine: Engine, dataset: Dataset, sized: sizing.Sizing | None
) -> Settings:
    """The choices that need the backbone's weights."""
    made, still_open = choices.for_backbone(config, engine.backbone), set(open_keys(config))
    for name in made.keys() & still_open:
        logger.info("For this backbone, chose %s=%s.", name, made[name])
    made |= {"data.augment": "none", "data.shift": 0.0}
    useful = not config.train.probe_only and (sized is None or sized.repeats_images)
    if useful and still_open & {"data.augment", "data.shift"}:
        images = symmetry.sample_size(len(dataset.train_and_val()), len(dataset.classes))
        if sized:  # Each takes two passes or more.
            images = min(images, max(sized.plan.side_images // 2, symmetry.LEAST_SAMPLE))
        source = survey.sample(dataset, images)
        loading = build_loading(with_choices(config, made), engine.devices)
        embed = survey.embedder(engine, loading, source, "Choosing the augmentation")
        seen = embed, embed(lambda same: same), source.labels
        for name, judge in (("data.augment", symmetry.judge), ("data.shift", symmetry.judge_shift)):
            if name in still_open:
                made[name] = judge(*seen)
    return made


def _choose_length(
    config: ConfigDict,
    engine: Engine,
    dataset: Dataset,
    folder: RunFolder,
    sized: sizing.Sizing | None,
    clock: Clock,
) -> tuple[ConfigDict, baseline.Baseline | None]:
    """Only the first host has `sized`. The probe goes first, so that its time is known."""
    planned, probe = _choose(config, lambda: sized.length() if sized else {}), None
    if config.train.use_clock and engine.model.adapts_backbone:
        with hosts.all_hosts_or_none():
            draft = assemble.build_job(planned, engine, dataset)
            if hosts.is_primary():
                folder.lock()  # A folder that cannot be had is refused before this long work.
        probe = baseline.fit(flatten(planned), draft, dataset, clock)
        steps = sizing.timed_steps(planned, draft, clock)
        planned = _choose(config, lambda: sized.length(steps) if sized else {})
    if not config.train.probe_only:
        length = planned.train.epochs, planned.train.steps
        logger.info("Chose train.epochs=%d, train.steps=%d.", *length)
    return planned, probe


def _inheritance(config: ConfigDict, engine: Engine, dataset: Dataset) -> dict[str, np.ndarray]:
    if not config.train.init_from:
        return {}
    start = assemble.build_start(config, assemble.build_step_spec(config, engine.model))
    source = RunFolder(config.train.init_from)
    weights = inherited_weights(source, engine, blank_trainable(engine.model, start), dataset)
    if source.thresholds()["operating_point"] and not config.train.refit_of:
        logger.warning("Its operating point is not inherited. Ask again with `pib threshold`.")
    return weights


def describe_backbone(config: ConfigDict, engine: Engine) -> BackboneRecord:
    return BackboneRecord(
        name=config.model.backbone,
        licence=engine.backbone.licence,
        fingerprint=engine.backbone.fingerprint,
        pixel_mean=list(engine.model.pixel_mean),
        pixel_std=list(engine.model.pixel_std),
    )


def _warn_of_doubts(config: ConfigDict, job: Job, dataset: Dataset) -> None:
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
    if job.val is None and config.train.select == "best" and job.schedule.epochs:
        logger.warning("There is no validation split to choose by, so the last epoch is kept.")
