"""`--dry_run`: the runs that are left, what they lack, and how long they should take."""

import functools
import logging
from collections.abc import Iterator

import jax
from ml_collections import ConfigDict

from pib_jax.config.build import flatten, open_keys, with_choices, with_defaults
from pib_jax.config.presets import Settings
from pib_jax.data.benchmarks import preparation
from pib_jax.data.benchmarks.tasks import FULL, TASKS, VTAB
from pib_jax.engine import runtime
from pib_jax.engine.devices import Devices
from pib_jax.errors import UserError
from pib_jax.models.backbone import CUSTOM_BACKBONES, BackboneSpec, spec_of
from pib_jax.models.published import BACKBONES
from pib_jax.models.vit import ViTSpec
from pib_jax.models.weights.locate import locate
from pib_jax.pipeline.data import open_data
from pib_jax.pipeline.facts import possible_backbones
from pib_jax.pipeline.machine import machine_for
from pib_jax.plan import cost, models, planner
from pib_jax.speed.forecast import LIKELY
from pib_jax.speed.target import AssumedCards
from pib_jax.suite.executors import Executor
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.plan import Cell, Plan, Trial, shared_choices
from pib_jax.suite.reuse import FinishedRuns

logger = logging.getLogger(__name__)

_VAL_SHARES = {None: 0.5, "per_class": 0.1, "tail": 0.2, "shuffled": 0.2}  # By `splits.carve`.
_USUAL_PIXELS = 500 * 375


class _Assumed:
    """In place of the survey, which needs pixels and weights. It assumes the costlier answers."""

    def late_blocks_help(self, backbone: str) -> bool:
        return False

    def patches_help(self, settings: Settings) -> bool:
        return False

    def augmentation(self, settings: Settings, images: int, keys: set[str]) -> Settings:
        return {"data.augment": "flip"}

    def feature_size(self, backbone: str) -> float:
        return 0.0


def dry_run(
    folder: SuiteFolder,
    plan: Plan,
    cells: list[Cell],
    executor: Executor,
    reusable: FinishedRuns,
    estimate: bool,
) -> Iterator[str]:
    """The lines to print. It uses no network."""
    left = list(_remaining(folder, plan, cells, reusable))
    searches = sum(trial.stage != "final" for trial, _ in left)
    yield from (line for _, line in left)
    yield plan.describe_protocol()
    yield f"{len(left)} runs to do: {searches} search and {len(left) - searches} final."
    if any(folder.choice(plan, c) is None and folder.ranking(plan.search(c)) for c in cells):
        yield "That is if each search's leader stays. A new winner gets final runs of its own."
    known = _with_known_cost([trial for trial, _ in left])
    if estimate and known:
        yield _hours(known, executor)
    if estimate and len(known) < len(left):
        yield f"No estimate covers the {len(left) - len(known)} runs that lack data or weights."


def _remaining(
    folder: SuiteFolder, plan: Plan, cells: list[Cell], reusable: FinishedRuns
) -> Iterator[tuple[Trial, str]]:
    """Each run that is left, and its line. The leaders so far stand in for unknown winners."""
    for cell in cells:
        known, search = folder.trials(plan, cell), plan.search(cell)
        leaders = folder.ranking(search)
        leaders += [choice for choice in plan.choices(cell) if choice not in leaders]
        lines = [(trial, str(trial)) for trial in known]
        place = f"{cell.task}, {cell.column.name}"
        if not any(trial.stage == "search" for trial in known):
            kept = leaders[: plan.survivors(cell.column.method)]
            lines += [
                (t, f"{place}, search, a survivor, seed {t.seed}")
                for t in search
                if t.choice in kept
            ]
        if not any(trial.stage == "final" for trial in known):
            finals = plan.finals(cell, leaders[0])
            lines += [(t, f"{place}, final, the winner, seed {t.seed}") for t in finals]
        for trial, line in lines:
            over = folder.result(trial) or folder.diverged(trial)
            if not (over or (reusable and reusable.find(trial.config()))):
                yield trial, line


def _with_known_cost(trials: list[Trial]) -> list[Trial]:
    """Warns of what is missing. A benchmark's sizes and a short name's shape are known anyway."""

    @functools.cache
    def has_data(source: str, root: str) -> bool:
        for advice in (absent := preparation.missing([source], root)).values():
            logger.warning("Missing data: %s", advice)
        return not absent or source in TASKS

    @functools.cache
    def has_weights(name: str) -> bool:
        try:
            return name in CUSTOM_BACKBONES or bool(locate(name, download=False))
        except UserError as error:
            logger.warning("Missing weights for %s: %s", name, error)
            return name in BACKBONES

    def is_known(config: ConfigDict) -> bool:
        backbones = [config.model.backbone] if config.model.backbone else models.BACKBONES
        return all([has_data(config.data.source, config.data.root), *map(has_weights, backbones)])

    return [trial for trial in trials if is_known(trial.config())]


def _hours(trials: list[Trial], executor: Executor) -> str:
    cards, on_cluster = (
        executor.gpus_per_job,
        executor.kind == "slurm" and executor.gpus_per_job > 0,
    )
    runtime.prepare_process(cpu_only=on_cluster)
    hours = sum(_seconds(trials, cards if on_cluster else 0)) / 3600
    if on_cluster:
        jobs = min(executor.jobs, len({trial.cell for trial in trials}))
        return (
            f"Forecast: H100s are likely to need {hours * LIKELY[0]:,.2f} to "
            f"{hours * LIKELY[1]:,.2f} GPU-hours, without starting and compiling. The best case is "
            f"{hours:,.2f} GPU-hours, or {hours / (jobs * cards):,.2f} hours with {jobs} job(s) at "
            "a time. Nothing was timed, and older cards take longer."
        )
    text = f"About {hours:,.2f} hours on one device of this machine, without compiling."
    if executor.gpus and executor.jobs > 1:
        text += (
            f"\nAbout {hours / (executor.jobs * cards):,.2f} hours on {executor.jobs * cards} GPUs."
        )
    return text


def _seconds(trials: list[Trial], h100s: int) -> Iterator[float]:
    """Each trial's on one device: of this machine, or of a job with so many H100s."""
    spec_for, tasks = functools.cache(spec_of), dict[object, tuple[dict[str, int], Settings]]()
    for trial in trials:
        config = trial.config()
        if (key := (trial.cell.task, shared_choices(config))) not in tasks:
            (splits, classes), made = _splits_and_classes(config), {}
            if open_keys(config):
                job = AssumedCards((jax.local_devices()[0],) * h100s)
                machine = machine_for(
                    config, job if h100s else Devices.choose(config.train.devices)
                )
                facts = planner.Task(splits, (1,) * classes, _USUAL_PIXELS), machine
                made = planner.plan(
                    flatten(config), *facts, possible_backbones(config), _Assumed()
                ).choices
            tasks[key] = splits, made
        splits, made = tasks[key]
        config = with_defaults(with_choices(config, made))
        spec, sizes = (
            spec_for(config.model.backbone, config.model.heads),
            cost.Sizes.in_use(config, splits),
        )
        machine = _h100(spec, config) if h100s else machine_for(config, Devices.choose(1), True)
        yield cost.working_seconds(config, sizes, _USUAL_PIXELS, spec, machine)


def _h100(spec: BackboneSpec, config: ConfigDict) -> cost.Machine:
    """A little below `pib speed --target=h100` for ViT-B/16 and Swin-B, on eight cores."""
    rate = 320e12 if isinstance(spec.architecture, ViTSpec) else 90e12
    rate = 35e12 if config.train.precision == "float32" else rate  # That uses no tensor cores.
    return cost.Machine(rate, accelerated=True, decoders=8)


def _splits_and_classes(config: ConfigDict) -> tuple[dict[str, int], int]:
    """A benchmark's sizes are known without its data."""
    if config.data.source not in TASKS:
        dataset = open_data(config)
        return dataset.sizes, len(dataset.names)
    benchmark, name = config.data.source.split("/")
    if benchmark == "vtab":
        pool, val, test, classes = 1000, 200, VTAB[name].test_size, VTAB[name].num_classes
    else:
        (pool, test), classes = FULL[name].sizes, FULL[name].num_classes
        val = round(_VAL_SHARES[FULL[name].carve] * pool)
    val = pool // config.data.folds if config.data.folds else val
    most = min(config.data.shots * classes or pool, pool)
    return {"train": min(pool - val, most), "trainval": most, "val": val, "test": test}, classes
