"""`--dry_run`: the runs that are left, and how long they should take on this machine."""

import collections
import logging
import time
from collections.abc import Iterator

from ml_collections import ConfigDict

from pib_jax.config.build import flatten
from pib_jax.data.tasks import FULL, TASKS, VTAB
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.plan import Cell, Plan, Trial

logger = logging.getLogger(__name__)

_CPU_BATCH_PIXELS = 8 * 224**2  # A CPU's rate per image hardly changes beyond this.
_VAL_SHARES = {None: 0.5, "per_class": 0.1, "tail": 0.2, "shuffled": 0.2}


def remaining(folder: SuiteFolder, plan: Plan, cells: list[Cell]) -> Iterator[tuple[Trial, str]]:
    """Each run that is left, and its line. The first choice stands in for an unknown winner."""
    for cell in cells:
        finals = folder.finals(plan, cell)
        for trial in (*plan.search(cell), *finals):
            if not folder.result(trial) and not (folder.failure(trial) or {}).get("diverged"):
                yield trial, str(trial)
        for trial in [] if finals else plan.finals(cell, plan.choices[0]):
            yield trial, f"{cell.task}, {cell.column.name}, final, the winner, seed {trial.seed}"


def seconds(trials: list[Trial]) -> float:
    """From a few steps of each method, on random pixels and on one device."""
    from pib_jax.train import auto
    from pib_jax.train.loop import validations

    by_method = collections.defaultdict(list)
    settled: dict[object, tuple[ConfigDict, dict[str, int]]] = {}
    for trial in trials:
        config = trial.config()
        if (key := (trial.cell.task, auto.request(config))) not in settled:
            settled[key] = _settle(config)
        chosen, sizes = settled[key]
        by_method[trial.cell.column.method].append((auto.copy_choices(config, chosen), sizes))
    total = 0.0
    for method, runs in by_method.items():
        logger.info("Timing a few steps of %s.", method)
        typical = runs[len(runs) // 2][0]
        training, scoring = (_seconds_per_image(typical, kind) for kind in ("train", "eval"))
        for config, sizes in runs:
            both = config.data.train_split == "trainval"
            learnt, checked = sizes["train"] + both * sizes["val"], (not both) * sizes["val"]
            cost = config.train.epochs * learnt * training + validations(config) * checked * scoring
            plain = config.data.augment == "none" and "data.augment" not in config.auto
            if config.method == "linear" and plain:  # Features are kept.
                cost = (learnt + checked) * scoring
            cost += (checked + config.train.test * sizes["test"]) * scoring
            total += cost * (config.data.image_size / typical.data.image_size) ** 2
    return total


def _settle(config: ConfigDict) -> tuple[ConfigDict, dict[str, int]]:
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
    return auto.choose(config, sizes, classes) if config.auto else config, sizes


def _seconds_per_image(config: ConfigDict, kind: str) -> float:
    from pib_jax.speed.cases import Case
    from pib_jax.speed.ours import Ours
    from pib_jax.train.devices import Devices

    size, batch = config.data.image_size, config.train.batch_size
    if Devices.choose(1).platform == "cpu":
        batch = min(batch, max(_CPU_BATCH_PIXELS // size**2, 2))
    case = Case(kind, config.method, config.model.backbone, size, batch, 0, config.train.precision)
    plain = {"train.batch_size": batch, "model.head_init": "zero", "model.prompt_init": "normal"}
    contender = Ours(case, flatten(config) | plain)
    contender.run(1)
    began, steps = time.perf_counter(), 0
    while steps < 2 or time.perf_counter() - began < 1:
        contender.run(1)
        steps += 1
    return (time.perf_counter() - began) / (steps * batch)
