"""`--dry_run`: the runs that are left, what they lack, and how long they should take."""

import collections
import logging
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ml_collections import ConfigDict

from pib_jax.config.build import flatten
from pib_jax.data import preparation
from pib_jax.data.tasks import FULL, TASKS, VTAB
from pib_jax.errors import UserError
from pib_jax.models.weights.locate import locate
from pib_jax.speed.cases import SHAPES, Case
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.plan import Cell, Plan, Trial

if TYPE_CHECKING:
    from pib_jax.speed.ours import Ours
    from pib_jax.train.devices import Devices

logger = logging.getLogger(__name__)

_CPU_BATCH_PIXELS = 8 * 224**2  # A CPU's rate per image hardly changes beyond this.
_VAL_SHARES = {None: 0.5, "per_class": 0.1, "tail": 0.2, "shuffled": 0.2}
# Operations per second in a whole step, a little below `pib speed --target=h100` for ViT-B/16 and
# Swin-B. float32 uses no tensor cores.
_H100_VIT, _H100_OTHER, _H100_FLOAT32 = 300e12, 90e12, 35e12
_DECODED_PER_SECOND = 8 * 300  # Photos, on the eight cores that a job gets for each GPU.


class Missing(NamedTuple):
    """A sentence or two for each `data.source` and each `model.backbone` that is not here."""

    data: dict[str, str]
    weights: dict[str, str]

    def hides_the_cost(self, config: ConfigDict) -> bool:
        """The sizes of the benchmarks and the shapes of the short names are known in any case."""
        no_sizes = config.data.source in self.data.keys() - TASKS
        return no_sizes or config.model.backbone in self.weights.keys() - SHAPES.keys()


def remaining(folder: SuiteFolder, plan: Plan, cells: list[Cell]) -> Iterator[tuple[Trial, str]]:
    """Each run that is left, and its line. The first choice stands in for an unknown winner."""
    for cell in cells:
        finals = folder.finals(plan, cell)
        for trial in (*plan.search(cell), *finals):
            if not folder.result(trial) and not (folder.failure(trial) or {}).get("diverged"):
                yield trial, str(trial)
        for trial in [] if finals else plan.finals(cell, plan.choices[0]):
            yield trial, f"{cell.task}, {cell.column.name}, final, the winner, seed {trial.seed}"


def missing(configs: list[ConfigDict]) -> Missing:
    """Uses no network."""
    from pib_jax.models.backbone import CUSTOM_BACKBONES
    from pib_jax.train import auto

    found = Missing({}, {})
    for source, root in dict.fromkeys((c.data.source, c.data.root) for c in configs):
        found.data.update(preparation.missing([source], root))
    for name in dict.fromkeys(name for config in configs for name in auto.backbones(config)):
        try:
            if name not in CUSTOM_BACKBONES:
                locate(name, download=False)
        except UserError as error:
            found.weights[name] = str(error)
    return found


def seconds(trials: list[Trial]) -> float:
    """From a few steps of each method, on random pixels and on one device."""
    return _seconds(trials, _timed)


def h100_seconds(trials: list[Trial], cards: int) -> float:
    """A forecast from each method's count of operations, summed over the `cards` of a job."""
    import jax

    from pib_jax.speed.target import AssumedCards

    job = AssumedCards((jax.local_devices()[0],) * cards)
    return _seconds(trials, _counted, job, 1 / _DECODED_PER_SECOND)


def _seconds(
    trials: list[Trial],
    per_image: Callable[[ConfigDict, str], float],
    devices: "Devices | None" = None,
    decoding: float = 0.0,  # Seconds that the device waits for each image, once in a run.
) -> float:
    from pib_jax.train import auto
    from pib_jax.train.loop import validations

    by_method = collections.defaultdict(list)
    settled: dict[object, tuple[ConfigDict, dict[str, int]]] = {}
    for trial in trials:
        config = trial.config()
        if (key := (trial.cell.task, auto.request(config))) not in settled:
            settled[key] = _settle(config, devices)
        chosen, sizes = settled[key]
        by_method[trial.cell.column.method].append((auto.copy_choices(config, chosen), sizes))
    total = 0.0
    for method, runs in by_method.items():
        logger.info("Estimating the steps of %s.", method)
        typical = runs[len(runs) // 2][0]
        training, scoring = (per_image(typical, kind) for kind in ("train", "eval"))
        for config, sizes in runs:
            both = config.data.train_split == "trainval"
            learnt, checked = sizes["train"] + both * sizes["val"], (not both) * sizes["val"]
            cost = config.train.epochs * learnt * training + validations(config) * checked * scoring
            plain = config.data.augment == "none" and "data.augment" not in config.auto
            if config.method == "linear" and plain:  # Features are kept.
                cost = (learnt + checked) * scoring
            cost += (checked + config.train.test * sizes["test"]) * scoring
            total += cost * (config.data.image_size / typical.data.image_size) ** 2
            total += (learnt + checked + config.train.test * sizes["test"]) * decoding
    return total


def _settle(config: ConfigDict, devices: "Devices | None") -> tuple[ConfigDict, dict[str, int]]:
    """The config with its automatic choices, and the splits' sizes. A benchmark needs no data."""
    from pib_jax.train import auto
    from pib_jax.train.inputs import open_data

    if config.data.source in TASKS:
        benchmark, name = config.data.source.split("/")
        classes = (VTAB[name] if benchmark == "vtab" else FULL[name]).num_classes
        if benchmark == "vtab":
            sizes = {"train": 800, "val": 200, "test": VTAB[name].test_size}
        else:
            (known, test), share = FULL[name].sizes, _VAL_SHARES[FULL[name].carve]
            sizes = {
                "train": known - round(share * known),
                "val": round(share * known),
                "test": test,
            }
        if config.data.folds:
            pool = sizes["train"] + sizes["val"]
            sizes |= {"train": pool - pool // config.data.folds, "val": pool // config.data.folds}
    else:
        dataset = open_data(auto.with_split(config))
        splits, classes = dataset.splits, len(dataset.classes)
        sizes = {split: len(splits.get(split, ())) for split in ("train", "val", "test")}
    return auto.choose(config, sizes, classes, devices) if config.auto else config, sizes


def _step(config: ConfigDict, kind: str, settings: dict[str, Any], devices: "Devices") -> "Ours":
    from pib_jax.speed.ours import Ours

    settings = (
        flatten(config) | {"model.head_init": "zero", "model.prompt_init": "normal"} | settings
    )
    sizes = config.data.image_size, settings["train.batch_size"]
    case = Case(kind, config.method, config.model.backbone, *sizes, 0, config.train.precision)
    return Ours(case, settings, devices)


def _counted(config: ConfigDict, kind: str) -> float:
    from pib_jax.speed.target import AssumedCards

    # XLA can count its own attention, but not cuDNN's.
    step = _step(config, kind, {"train.attention": "xla"}, AssumedCards.choose(1))
    rate = _H100_VIT if step.is_vit else _H100_OTHER
    return step.operations() / (_H100_FLOAT32 if config.train.precision == "float32" else rate)


def _timed(config: ConfigDict, kind: str) -> float:
    from pib_jax.train.devices import Devices

    devices, batch = Devices.choose(1), config.train.batch_size
    if devices.platform == "cpu":
        batch = min(batch, max(_CPU_BATCH_PIXELS // config.data.image_size**2, 2))
    contender = _step(config, kind, {"train.batch_size": batch}, devices)
    contender.run(1)
    began, steps = time.perf_counter(), 0
    while steps < 2 or time.perf_counter() - began < 1:
        contender.run(1)
        steps += 1
    return (time.perf_counter() - began) / (steps * batch)
