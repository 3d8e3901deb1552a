"""Fits a new run into `train.minutes`: looks at the task, times the devices, asks `budget`."""

import dataclasses
import logging
import math

from ml_collections import ConfigDict

from pib_jax.config.build import longest_prompt, open_keys
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.data.dataset import Dataset
from pib_jax.engine.devices import Devices
from pib_jax.evaluation import survey
from pib_jax.models.backbone import Backbone, BackboneSpec, load_backbone, spec_of
from pib_jax.pipeline import budget, choices, cost
from pib_jax.pipeline.clock import Clock, product_rate, time_step
from pib_jax.pipeline.model import build_engine, build_loading
from pib_jax.pipeline.request import with_choices
from pib_jax.train.loop import Job

logger = logging.getLogger(__name__)

_TOLERANCE = 0.2
_TIMING_SHARE, _LONGEST_TIMING = 0.025, 10.0  # Of the run, and in seconds.
# What is left to compile after the step, as a share of the step's time; and saving and reporting.
_LATER_COMPILING, _FINISHING_SECONDS = 0.4, 4.0


@dataclasses.dataclass(frozen=True)
class Sizing:
    task: budget.Task
    plan: budget.Plan

    @property
    def repeats_images(self) -> bool:
        """Augmentation does nothing for a run that sees each image about once."""
        return self.plan.steps >= 2 * budget.per_epoch(self.task.sizes, self.task.batch)

    def model(self, config: ConfigDict) -> Settings:
        return budget.model_settings(config, self.plan, self.task)

    def length(self, steps: int | None = None) -> Settings:
        steps = self.plan.steps if steps is None else steps
        return budget.length_settings(steps, self.plan, self.task.sizes)


def nominal(config: ConfigDict, splits: dict[str, int], classes: int, devices: Devices) -> Settings:
    """For a forecast, which has no images to look at. It assumes that the task wants steps."""
    task = _task(config, splits, classes, devices)
    time = 60 * config.train.minutes, cost.nominal_rate(devices)
    made = Sizing(task, budget.plan(config, _outlines(config, None), task, *time))
    return made.model(config) | made.length()


def size_model(
    config: ConfigDict, dataset: Dataset, devices: Devices, loaded: Backbone | None, clock: Clock
) -> Sizing:
    """Looks at the images only if the answer would change the model."""
    timed, outlines = config.train.use_clock, _outlines(config, loaded)
    rate = product_rate(devices, config.train.precision) if timed else cost.nominal_rate(devices)

    def sized(late_blocks_help: bool) -> Sizing:
        task = _task(config, dataset.sizes, len(dataset.classes), devices)
        task = task._replace(late_blocks_help=late_blocks_help)
        seconds = clock.left if timed else clock.allowed
        return Sizing(task, budget.plan(config, outlines, task, seconds, rate))

    whole, halved = sized(True), sized(False)
    if timed:
        _warn_if_late(min(whole.plan.lacking_seconds, halved.plan.lacking_seconds), clock)
    if whole.model(config) == halved.model(config):
        return whole
    with clock.stopped():
        backbone = loaded or load_backbone([*outlines][-1], config.model.heads)
    trial = {name: KEYS[name].default for name in open_keys(config)}
    trial |= {"data.augment": "none", "train.batch_size": whole.plan.batch}
    looking = with_choices(config, trial)
    looking.data.image_size = survey.DEPTH_SIZE
    engine = build_engine(looking, backbone.first(0), 2, devices)
    loading = build_loading(looking, devices)
    return sized(survey.late_blocks_help(dataset, engine, loading))


def timed_steps(config: ConfigDict, job: Job, clock: Clock) -> int:
    """The steps that leave time for all that follows them. Every host must call this."""
    timing = time_step(job, min(_TIMING_SHARE * clock.allowed, _LONGEST_TIMING))
    each = job.engine.backbone.operations(config.data.image_size, longest_prompt(config))
    step = job.loading.batch_size * cost.step_workload(config).operations(each)
    forward = timing.each * each.evaluation / step
    val = len(job.val or ())
    bank = min(len(job.feed.source), config.train.feature_bank)
    after = (bank + val * bool(bank) + len(job.feed.source) * job.schedule.solve_head) * forward
    after += _LATER_COMPILING * timing.compiling + _FINISHING_SECONDS
    each_epoch = cost.validates_each_epoch(config)
    seconds = clock.left - after - val * forward * (not each_epoch)
    validation, epoch = val * forward * each_epoch, job.feed.steps_per_epoch
    _warn_if_late(budget.LEAST_STEPS * timing.each + validation - seconds, clock)
    return budget.affordable_steps(seconds, timing.each, validation, epoch)


def _warn_if_late(lacking_seconds: float, clock: Clock) -> None:
    if lacking_seconds > _TOLERANCE * clock.allowed and not clock.overrun_was_told:
        clock.overrun_was_told = True
        logger.warning(
            "train.minutes=%g is too little here: the least possible run takes about %g minutes. "
            "This will be that run. For a better model, allow more.",
            *(clock.allowed / 60, math.ceil((clock.allowed + lacking_seconds) / 6) / 10),
        )


def _task(
    config: ConfigDict, splits: dict[str, int], classes: int, devices: Devices
) -> budget.Task:
    sizes = cost.Sizes.in_use(config, splits)
    return budget.Task(sizes, classes, choices.batch_size(config, sizes.train, devices), False)


def _outlines(config: ConfigDict, loaded: Backbone | None) -> dict[str, BackboneSpec]:
    return {
        name: loaded.first(0).spec if loaded else spec_of(name, config.model.heads)
        for name in choices.possible_backbones(config)
    }
