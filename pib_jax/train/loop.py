"""The training loop: epochs of steps, validation, selection and checkpoints."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import sys
import time
from collections.abc import Generator, Iterator
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from pib_jax.data.dataset import Source
from pib_jax.structs import Batch, TrainState, Tree
from pib_jax.train import initial, metrics
from pib_jax.train.checkpoints import Checkpoints, Progress
from pib_jax.train.devices import Devices, first_copy, is_primary
from pib_jax.train.engine import Engine
from pib_jax.train.feed import TrainFeed, eval_loader, validation_batches
from pib_jax.train.logs import EpochLog
from pib_jax.train.optimiser import Hyper
from pib_jax.train.run_folder import RunFolder
from pib_jax.train.saving import Saver
from pib_jax.train.scores import Scores
from pib_jax.train.step import StepSpec, initial_state, make_train_step

logger = logging.getLogger(__name__)

_STEPS_AHEAD = 8  # How far the host may run ahead of the devices.


@dataclasses.dataclass(frozen=True)
class Job:
    """A run that has passed every check."""

    config: ConfigDict
    engine: Engine
    spec: StepSpec
    hyper: Hyper
    feed: TrainFeed
    train: Source
    val: Source | None


@dataclasses.dataclass(frozen=True)
class Outcome:
    selected: Tree
    progress: Progress
    resumed_from_step: int
    validation: Scores | None  # Of `selected`, if this process has scored it.


def fit(job: Job, folder: RunFolder) -> Outcome:
    """Trains from the folder's checkpoint, or from the start, to the last epoch."""
    with Checkpoints(folder.checkpoints) as checkpoints:
        if checkpoints.empty:
            selected = initial.initial_trainable(job.config, job.spec, job.engine, job.train)
            state = initial_state(job.spec, job.hyper, selected)
            progress = Progress(start=_score_start(job, selected))
        else:
            blank = initial.blank_trainable(job.config, job.spec)
            state, selected, progress = checkpoints.restore(
                initial_state(job.spec, job.hyper, blank)
            )
            logger.info("Resuming after epoch %d (step %d).", len(progress.history), state.step)
        resumed_from_step, validation = int(state.step), None
        log = EpochLog(folder, progress.history) if is_primary() else None
        saver = Saver(checkpoints, job.config.train.save_seconds)
        with saver, contextlib.closing(_epochs(job, state, progress)) as epochs:
            for latest, row, score in epochs:
                if _improves(job, row, progress):
                    selected, progress.selected_epoch = latest.trainable, row["epoch"]
                    validation = score
                progress.history.append(row)
                saver.offer(
                    latest, selected, progress, last=row["epoch"] == job.config.train.epochs
                )
                if log:
                    log.add(row)
    return Outcome(jax.tree.map(np.array, selected), progress, resumed_from_step, validation)


def validations(config: ConfigDict) -> int:
    """How many of the last epochs are scored on the validation split."""
    each = config.train.validate == "epoch" or config.train.select == "best"
    return int(config.train.epochs) if each else 1


def _score_start(job: Job, trainable: Tree) -> dict[str, Any] | None:
    """A head from a probe is a model already, and an epoch has to beat it to be kept."""
    config = job.config
    if job.val is None or config.model.head_init != "probe" or config.train.select != "best":
        return None
    score = job.engine.score(trainable, eval_loader(config, job.engine, job.val, keep=True))
    return {"val_accuracy": score.accuracy, "val_loss": score.loss}


def _improves(job: Job, row: dict[str, Any], progress: Progress) -> bool:
    best = progress.selected
    if job.val is None or job.config.train.select == "last" or best is None:
        return True
    return (row["val_accuracy"], -row["val_loss"]) > (best["val_accuracy"], -best["val_loss"])


def _epochs(
    job: Job, start: TrainState, progress: Progress
) -> Generator[tuple[TrainState, dict[str, Any], Scores | None], None, None]:
    """Yields each remaining epoch's state, still on the devices, its log row and its validation."""
    config, engine, per_epoch = job.config, job.engine, job.feed.steps_per_epoch
    done, total = int(start.step), int(job.hyper.total_steps)
    if done == total:
        return
    validation = None
    if job.val is not None:
        validation = validation_batches(config, engine, start.trainable, job.val)
    bar = tqdm(
        total=total, initial=done, unit="step", leave=False, disable=_no_bar(), smoothing=0.1
    )
    with bar, contextlib.closing(job.feed.batches(start.trainable, done, total)) as batches:
        stepper = _Stepper(job, start, bar)
        for epoch in range(done // per_epoch + 1, config.train.epochs + 1):
            began = time.perf_counter()
            state, means = stepper.run(itertools.islice(batches, per_epoch), progress)
            score = None
            if validation is not None and epoch > config.train.epochs - validations(config):
                score = engine.score(state.trainable, validation)
            row = _row(job, epoch, state, means.compute(), score)
            spent = time.perf_counter() - max(began, stepper.compiled_at)
            _announce(row, config.train.epochs, spent, bar)
            yield state, row, score


class _Stepper:
    """Dispatches steps without waiting for them, and reads each report once it is ready."""

    def __init__(self, job: Job, state: TrainState, bar: tqdm) -> None:
        devices = job.engine.devices
        self._state, self.compiled_at = devices.replicate(state), 0.0
        self._step, self._copy = make_train_step(job.spec, devices), _make_copy(devices)
        hyper = job.hyper
        if job.spec.terms and job.config.loss.normalization == "fixed":
            divisors = initial.fixed_divisors(job.spec, hyper, job.engine, job.feed)
            hyper = hyper._replace(divisors=divisors)
        self._constants = job.engine.frozen, devices.place(hyper)
        self._read, self._bar = int(state.step), bar
        self._batch_size = job.config.train.batch_size
        self._pending: collections.deque[metrics.StepMeans] = collections.deque()
        self._means: Any = None

    def run(
        self, batches: Iterator[Batch], progress: Progress
    ) -> tuple[TrainState, metrics.StepMeans]:
        """The state after these batches, in a copy that later steps leave alone, and the means."""
        began, timed, self._means = time.perf_counter(), 0, None
        for batch in batches:
            self._state, report = self._step(self._state, *self._constants, batch)
            self._pending.append(report)
            timed += 1
            if not self.compiled_at:  # The first step also compiles, so it is not timed.
                self.compiled_at = time.perf_counter()
                self._bar.unpause()
                logger.info("Training has started.")
                self._collect()
                self._copy(self._state)  # Nor is this compilation.
                began, timed = time.perf_counter(), 0
            while self._report_is_due():
                self._collect()
        state = self._copy(self._state)
        while self._pending:
            self._collect()
        progress.timed_images += timed * self._batch_size
        progress.timed_seconds += time.perf_counter() - began
        return state, self._means

    def _report_is_due(self) -> bool:
        # Hosts read at a fixed lag, so that all have dispatched the same steps if one diverges.
        early = self._pending and jax.process_count() == 1 and self._pending[0].count.is_ready()
        return bool(early) or len(self._pending) > _STEPS_AHEAD

    def _collect(self) -> None:
        report = first_copy(self._pending.popleft())
        self._read += 1
        metrics.check_finite(report, self._read)
        self._bar.update()
        report = jax.tree.map(np.float64, report)
        self._means = report if self._means is None else self._means.merge(report)


@functools.cache
def _make_copy(devices: Devices) -> Any:
    """From a replicated state to a placed one, with no trip through the host."""
    return devices.pmap(lambda state: jax.tree.map(jax.numpy.copy, state), out_axes=None)


def _row(
    job: Job, epoch: int, state: TrainState, means: dict[str, Any], score: Scores | None
) -> dict[str, Any]:
    step = epoch * job.feed.steps_per_epoch
    if score and not math.isfinite(score.loss):
        raise metrics.diverged(step, "the validation loss")
    logits = np.asarray(state.trainable.get("gates", ()))
    return {
        "epoch": epoch,
        "step": step,
        "val_accuracy": score and score.accuracy,
        "val_loss": score and score.loss,
        "layers": [index + 1 for index in job.spec.layers],
        "compression": [],
        "sufficiency": [],
        "gate": np.exp(-np.logaddexp(0, -logits)).tolist(),
        **means,
    }


def _no_bar() -> bool:
    return not (is_primary() and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO))


def _announce(row: dict[str, Any], epochs: int, seconds: float, bar: tqdm) -> None:
    status = f"loss {row['task_loss']:.3f}"
    if row["val_accuracy"] is not None:
        status += f", validation {row['val_accuracy']:.1f}%"
    if bar.disable:
        left = tqdm.format_interval(seconds * (epochs - row["epoch"]))
        logger.info("Epoch %d/%d: %s, about %s left.", row["epoch"], epochs, status, left)
    else:
        bar.set_description(f"Epoch {row['epoch']}/{epochs}, {status}")
