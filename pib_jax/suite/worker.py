"""Runs trials one after another, sharing the backbone, the decoded data and the compiled step."""

import dataclasses
import itertools
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import filelock
from ml_collections import ConfigDict

from pib_jax.config.build import open_keys, with_choices
from pib_jax.config.files import Command
from pib_jax.data.benchmarks import preparation
from pib_jax.data.dataset import Dataset
from pib_jax.engine.devices import Devices
from pib_jax.errors import DivergedError, RunError, UserError
from pib_jax.evaluation.score_text import headline_text
from pib_jax.models.backbone import Backbone, load_backbone
from pib_jax.pipeline import assemble
from pib_jax.pipeline.data import (
    data_identity,
    describe_data,
    open_data,
    recall_data,
    split_identity,
)
from pib_jax.pipeline.request import Request, finished_result, open_request
from pib_jax.pipeline.run import train
from pib_jax.plan.planner import HEAD_RATE
from pib_jax.store.result import Result
from pib_jax.store.run_folder import RunFolder
from pib_jax.suite.folder import SuiteFolder, possible_trials
from pib_jax.suite.plan import Cell, Plan, Trial, shared_choices
from pib_jax.suite.results import mixed_data
from pib_jax.suite.reuse import FinishedRuns, copy_run
from pib_jax.suite.sameness import require_same_code

logger = logging.getLogger(__name__)


def _head_rate_of(config: ConfigDict) -> tuple[object, ...]:
    """Runs that agree in this also share the head's rate."""
    names = "method", "train.learning_rate", "train.optimizer", HEAD_RATE
    return *shared_choices(config), *(config[name] for name in names)


class Worker:
    """Several may work on one suite: a trial belongs to whichever holds its lock.

    One without `downloads` fails a trial whose data is missing, rather than hold a GPU to fetch it.
    """

    def __init__(self, folder: SuiteFolder, plan: Plan, downloads: bool = True) -> None:
        self._folder, self._plan, self._downloads = folder, plan, downloads
        self._backbones: dict[tuple[str, int], Backbone] = {}
        self._data: tuple[Any, Dataset | UserError] | None = None

    def check(self, cells: list[Cell]) -> None:
        """Refuses what no data could make work, and inputs that finished runs did not have."""
        devices, checked = Devices.choose(1), set()
        for cell in cells:
            for choice in self._plan.choices(cell):
                config = self._plan.finals(cell, choice)[0].config()
                assemble.check_early(config, devices)
                assemble.check_fit(config, self._backbone(config), devices)
            if not (finished := self._folder.first_finished(self._plan, cell)):
                continue
            (trial, result), config = finished, finished[0].config()
            backbone, used = self._backbone(config), result["backbone"]
            if backbone and backbone.fingerprint != used["fingerprint"]:
                raise UserError(
                    f"{self._folder.path} holds a suite that differs in its backbone, which is "
                    f"{used['name']}. Choose another --workdir."
                )
            if cell.task not in checked:
                checked.add(cell.task)
                if not finished_result(self._request(trial)):
                    self._dataset(config, trial)  # It has moved, so it must be found and compared.

    def reuse(self, cells: list[Cell], finished: FinishedRuns) -> None:
        """Copies the runs that other suites have made from this very data and backbone."""
        current: dict[tuple[str, str], bool] = {}
        copied = 0
        for trial in (t for cell in cells if finished for t in possible_trials(self._plan, cell)):
            target = self._folder.run(trial).path
            if target.exists() or not (source := finished.find(config := trial.config())):
                continue
            inputs = source.inputs()
            if (
                key := (inputs["data"]["fingerprint"], inputs["backbone"]["fingerprint"])
            ) not in current:
                current[key] = self._is_current(config, source)
            if current[key]:
                copy_run(source, open_request(Command(trial.settings), target, trial.presets))
                copied += 1
        if copied:
            logger.info("Copied %d finished run(s) from other suites.", copied)

    def _is_current(self, config: ConfigDict, run: RunFolder) -> bool:
        try:
            recall_data(config, run)
        except UserError as error:
            logger.warning("Not reusing %s: %s", config.data.source, error)
            return False
        backbone = self._backbone(config)
        return bool(backbone and backbone.fingerprint == run.inputs()["backbone"]["fingerprint"])

    def fetch(self, cells: list[Cell]) -> None:
        """Builds the data that is missing. If that fails, so do the trials that need it."""
        problems: dict[tuple[str, str], str] = {}
        for cell in cells:
            for trial in self._folder.pending(self._plan, cell):
                place = trial.settings["data.source"], trial.settings.get("data.root", "")
                if place not in problems:
                    problems[place] = ""
                    try:
                        preparation.fetch(*place)
                    except (UserError, OSError) as error:
                        problems[place] = str(error)
                        logger.warning("Failed: %s. %s", cell.task, error)
                if problems[place]:
                    self._folder.record_failure(trial, problems[place], diverged=False)

    def work(self, cells: list[Cell], stop_at: tuple[type[Exception], ...] = ()) -> None:
        """Any error but those of `stop_at` is recorded as the failure of one trial."""
        require_same_code(self._folder, self._plan)  # A job reads the files when it starts.
        for trial in self._claim(cells):
            began = time.perf_counter()
            logger.info("Starting %s.", trial)
            try:
                result = self._run(trial)
            except stop_at:
                raise
            except Exception as error:
                known = isinstance(error, UserError | RunError | OSError)
                message = str(error) if known else traceback.format_exc()
                self._folder.record_failure(trial, message, isinstance(error, DivergedError))
                logger.warning("Failed: %s. %s", trial, message)
            else:
                seconds = time.perf_counter() - began
                logger.info("Finished %s in %.0f s. %s", trial, seconds, headline_text(result))

    def _claim(self, cells: list[Cell]) -> Iterator[Trial]:
        """Yields each trial while holding its lock, until all of these cells' have ended."""
        while cells:
            # One that was begun before may be what killed its process, so it goes last.
            begun = (
                trial for trial in self._pending(cells) if self._folder.run(trial).path.exists()
            )
            fresh = (t for t in self._pending(cells) if not self._folder.run(t).path.exists())
            if claimed := next(filter(None, map(self._lock, itertools.chain(fresh, begun))), None):
                trial, lock = claimed
                try:
                    if not self._folder.ended(trial):
                        yield trial
                finally:
                    lock.release()
                if not self._folder.pending(self._plan, trial.cell):
                    cells = [cell for cell in cells if cell != trial.cell]
            elif cells := [cell for cell in cells if self._folder.pending(self._plan, cell)]:
                time.sleep(1)  # The rest are with other workers.

    def _pending(self, cells: list[Cell]) -> Iterator[Trial]:
        return (trial for cell in cells for trial in self._folder.pending(self._plan, cell))

    def _lock(self, trial: Trial) -> tuple[Trial, filelock.BaseFileLock] | None:
        (path := self._folder.run(trial).path).mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / ".claim")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            return None
        return trial, lock

    def _scored_split(self, trial: Trial) -> str:
        return self._plan.scored_split if trial.stage == "final" else "val"

    def _run(self, trial: Trial) -> Result:
        config = trial.config()
        dataset, needed = self._dataset(config, trial), self._scored_split(trial)
        if needed not in dataset.splits:
            raise UserError(f"{dataset.name} has no {needed} split, and this run is scored on it.")
        run = train(self._request(trial), dataset)
        self._backbones[run.settings["model.backbone"], config.model.heads] = run.engine.backbone
        return run.result

    def _request(self, trial: Trial) -> Request:
        """A task's first run chooses for the others, so other hardware cannot change a budget."""
        request = open_request(Command(trial.settings), self._folder.run(trial).path, trial.presets)
        config = request.config
        if open_keys(config) and (first := self._started_like(trial, shared_choices)):
            config = with_choices(config, first.settings() | {HEAD_RATE: None})
        if HEAD_RATE in open_keys(config) and (first := self._started_like(trial, _head_rate_of)):
            config = with_choices(config, first.settings())
        return dataclasses.replace(request, config=config)

    def _started_like(self, trial: Trial, key: Callable[[ConfigDict], object]) -> RunFolder | None:
        """The trial's own run if it has started, or else another of its task with the same key."""
        folder, cells, own = self._folder, self._plan.cells([trial.cell.task]), key(trial.config())
        others = (other for cell in cells for other in folder.trials(self._plan, cell))
        started = (t for t in itertools.chain([trial], others) if folder.run(t).started)
        return next((folder.run(t) for t in started if key(t.config()) == own), None)

    def _backbone(self, config: ConfigDict) -> Backbone | None:
        """None if it has yet to be chosen."""
        key = config.model.backbone, config.model.heads
        if config.model.backbone and key not in self._backbones:
            self._backbones[key] = load_backbone(*key)
        return self._backbones.get(key)

    def _dataset(self, config: ConfigDict, trial: Trial) -> Dataset:
        """The latest is kept, and so is its error: a dead link is tried once."""
        key = data_identity(config)
        if self._data is None or self._data[0] != key:
            self._data = None
            try:
                source, root = config.data.source, config.data.root
                if not self._downloads and (absent := preparation.missing([source], root)):
                    raise UserError(f"{absent[source]} Every node must see that folder.")
                # Another fold or draw of a task starts from the table of its first run too.
                first = self._started_like(trial, split_identity)
                dataset = recall_data(config, first) if first else open_data(config)
                self._refuse_mixing(trial.cell.task, dataset)
                self._data = key, dataset
            except UserError as error:
                self._data = key, error
        if isinstance(self._data[1], UserError):
            raise self._data[1]
        return self._data[1]

    def _refuse_mixing(self, task: str, dataset: Dataset) -> None:
        seen = [(task, describe_data(dataset))]
        for cell in self._plan.cells():
            if finished := self._folder.first_finished(self._plan, cell):
                seen.append((cell.task, finished[1]["data"]))
        if problem := mixed_data(self._plan, seen):
            raise UserError(f"{problem} Restore the data, or choose another --workdir.")
