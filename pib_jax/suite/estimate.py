"""`--dry_run`: the runs that are left, what they lack, and how long they should take."""

import collections
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ml_collections import ConfigDict

from pib_jax.config.build import flatten, open_keys, with_choices, with_defaults
from pib_jax.config.presets import Settings
from pib_jax.data.benchmarks import preparation
from pib_jax.data.benchmarks.tasks import FULL, TASKS, VTAB
from pib_jax.errors import UserError
from pib_jax.models.published import BACKBONES
from pib_jax.models.weights.locate import locate
from pib_jax.pipeline.data import open_data
from pib_jax.speed.cases import Case
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.plan import Cell, Plan, Trial, shared_choices
from pib_jax.suite.reuse import FinishedRuns

if TYPE_CHECKING:
    from pib_jax.engine.devices import Devices
    from pib_jax.models.backbone import BackboneSpec
    from pib_jax.plan.cost import Sizes

logger = logging.getLogger(__name__)

_VAL_SHARES = {None: 0.5, "per_class": 0.1, "tail": 0.2, "shuffled": 0.2}  # By `splits.carve`.
_USUAL_PIXELS = 500 * 375
_DECODED_PER_SECOND = 8 * 300  # Photos, on the eight cores that a job gets for each GPU.


class _Run(NamedTuple):
    config: ConfigDict  # With its choices made.
    sizes: "Sizes"
    spec: "BackboneSpec"


class _Assumed:
    """In place of the survey, which needs pixels and weights. It assumes the costlier answers."""

    def late_blocks_help(self, backbone: str) -> bool:
        return False

    def augmentation(self, settings: Settings, images: int, keys: set[str]) -> Settings:
        return {"data.augment": "flip"}

    def feature_size(self, backbone: str) -> float:
        return 0.0


class Missing(NamedTuple):
    """A sentence or two for each `data.source` and each `model.backbone` that is not here."""

    data: dict[str, str]
    weights: dict[str, str]

    def hides_the_cost(self, config: ConfigDict) -> bool:
        """The sizes of the benchmarks and the shapes of the short names are known in any case."""
        no_sizes = config.data.source in self.data.keys() - TASKS
        return no_sizes or config.model.backbone in self.weights.keys() - BACKBONES.keys()


def remaining(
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


def missing(configs: list[ConfigDict]) -> Missing:
    """Uses no network."""
    from pib_jax.models.backbone import CUSTOM_BACKBONES
    from pib_jax.plan.models import BACKBONES as AUTOMATIC

    found = Missing({}, {})
    for source, root in dict.fromkeys((c.data.source, c.data.root) for c in configs):
        found.data.update(preparation.missing([source], root))
    names = ([config.model.backbone] if config.model.backbone else AUTOMATIC for config in configs)
    for name in dict.fromkeys(itertools.chain(*names)):
        try:
            if name not in CUSTOM_BACKBONES:
                locate(name, download=False)
        except UserError as error:
            found.weights[name] = str(error)
    return found


def seconds(trials: list[Trial]) -> float:
    """From a few timed steps of each method, on random pixels and on one device."""
    from pib_jax.engine.devices import Devices
    from pib_jax.plan import cost

    by_method = collections.defaultdict(list)
    for trial, run in zip(trials, _runs(trials, Devices.choose), strict=True):
        by_method[trial.cell.column.method].append(run)
    total = 0.0
    for method, runs in by_method.items():
        logger.info("Estimating the steps of %s.", method)
        typical = runs[len(runs) // 2]
        kind = "train" if cost.adapts_backbone(typical.config) else "eval"
        each = cost.operations(typical.config, typical.spec)
        work = cost.step_workload(typical.config) if kind == "train" else cost.Workload(0, 1)
        rate = work.operations(each) / _timed(typical.config, kind)
        total += sum(map(_operations, runs)) / rate
    return total


def h100_seconds(trials: list[Trial], cards: int) -> float:
    """A forecast from the count of operations, summed over the `cards` of a job."""
    import jax

    from pib_jax.speed.target import AssumedCards

    job = AssumedCards((jax.local_devices()[0],) * cards)
    return sum(
        _operations(run) / _h100_rate(run.spec, run.config.train.precision)
        + sum(run.sizes) / _DECODED_PER_SECOND  # A card waits for each image once.
        for run in _runs(trials, lambda count: job)
    )


def _h100_rate(spec: "BackboneSpec", precision: str) -> float:
    """Operations per second, a little below `pib speed --target=h100` for ViT-B/16 and Swin-B."""
    from pib_jax.models.vit import ViTSpec

    if precision == "float32":  # It uses no tensor cores.
        return 35e12
    return 320e12 if isinstance(spec.architecture, ViTSpec) else 90e12


def _operations(run: _Run) -> float:
    from pib_jax.plan import cost

    return cost.workload(run.config, run.sizes).operations(cost.operations(run.config, run.spec))


def _runs(trials: list[Trial], devices: "Callable[[int], Devices]") -> Iterator[_Run]:
    """Each trial with the choices that it would make on these devices."""
    from pib_jax.models.backbone import spec_of
    from pib_jax.pipeline.facts import possible_backbones
    from pib_jax.pipeline.machine import machine_for
    from pib_jax.plan import cost, planner

    spec = functools.cache(spec_of)
    tasks: dict[object, tuple[dict[str, int], Settings]] = {}
    for trial in trials:
        config = trial.config()
        if (key := (trial.cell.task, shared_choices(config))) not in tasks:
            (splits, classes), made = _splits_and_classes(config), {}
            if open_keys(config):
                task = planner.Task(splits, (1,) * classes, _USUAL_PIXELS)
                facts = (
                    machine_for(config, devices(config.train.devices)),
                    possible_backbones(config),
                )
                made = planner.plan(flatten(config), task, *facts, _Assumed()).choices
            tasks[key] = splits, made
        splits, made = tasks[key]
        config = with_defaults(with_choices(config, made))
        sizes = cost.Sizes.in_use(config, splits)
        yield _Run(config, sizes, spec(config.model.backbone, config.model.heads))


def _splits_and_classes(config: ConfigDict) -> tuple[dict[str, int], int]:
    """A benchmark's sizes are known without its data."""
    if config.data.source not in TASKS:
        dataset = open_data(config)
        return dataset.sizes, len(dataset.classes)
    benchmark, name = config.data.source.split("/")
    if benchmark == "vtab":
        pool, val, test, classes = 1000, 200, VTAB[name].test_size, VTAB[name].num_classes
    else:
        (pool, test), classes = FULL[name].sizes, FULL[name].num_classes
        val = round(_VAL_SHARES[FULL[name].carve] * pool)
    val = pool // config.data.folds if config.data.folds else val
    most = min(config.data.shots * classes or pool, pool)
    return {"train": min(pool - val, most), "trainval": most, "val": val, "test": test}, classes


def _timed(config: ConfigDict, kind: str) -> float:
    """Seconds for each image."""
    from pib_jax.engine.devices import Devices
    from pib_jax.pipeline.model import CPU_CHUNK_PIXELS
    from pib_jax.speed.ours import Ours

    devices, size, batch = Devices.choose(1), config.data.image_size, config.train.batch_size
    if devices.platform == "cpu":  # A CPU's rate per image hardly changes beyond one chunk.
        batch = min(batch, max(CPU_CHUNK_PIXELS // size**2 // 2 * 2, 2))
    plain = {"model.head_init": "zero", "model.prompt_init": "normal", "train.probe_only": False}
    settings = flatten(config) | plain | {"train.batch_size": batch, "auto": ()}
    case = Case(kind, config.method, config.model.backbone, size, batch, 0, config.train.precision)
    contender = Ours(case, settings, devices)
    contender.run(1)
    began, steps = time.perf_counter(), 0
    while steps < 2 or time.perf_counter() - began < 1:
        contender.run(1)
        steps += 1
    return (time.perf_counter() - began) / (steps * batch)
