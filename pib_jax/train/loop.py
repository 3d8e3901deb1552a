"""The training loop: epochs of steps, validation, selection and checkpoints."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from pib_jax.data.dataset import Source
from pib_jax.engine.devices import Devices, first_copy
from pib_jax.engine.hosts import is_primary
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine, Predictions
from pib_jax.evaluation import patch_probe
from pib_jax.evaluation.scores import score
from pib_jax.store.checkpoints import Checkpoints, Progress
from pib_jax.store.headline import show_merit
from pib_jax.store.logs import EpochLog
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.tracking import Callback
from pib_jax.structs import Batch, TrainState, Tree
from pib_jax.targets import Criterion, Scores, Target
from pib_jax.train import metrics, stacks
from pib_jax.train.feed import TrainFeed, validation_batches
from pib_jax.train.initial import Parent, Start, blank_trainable, initial_trainable
from pib_jax.train.optimiser import Hyper
from pib_jax.train.saving import Saver, Snapshot
from pib_jax.train.step import (
    StepSpec,
    initial_state,
    make_train_step,
    model_weights,
    send_constants,
    send_state,
)

logger = logging.getLogger(__name__)

# An accelerator is sent steps in bursts, and has a few in hand while the host reads their reports.
# A CPU's own steps gain nothing from a queue, and a stop would have to wait for it.
_BURST, _IN_HAND = 8, 3


class Schedule(NamedTuple):
    epochs: int
    validated_epochs: int  # How many of the last ones are scored on the validation split.
    keep_best: bool  # Or else the last.
    save_seconds: float
    solve_head: bool = False  # After the last step.


@dataclasses.dataclass(frozen=True)
class Job:
    """All that the loop needs. It has passed every check."""

    target: Target[Any]
    engine: Engine
    loading: Loading
    feed: TrainFeed
    val: Source | None
    spec: StepSpec
    hyper: Hyper
    start: Start
    schedule: Schedule
    balanced: bool  # Whether batches, and a solved head, weigh the classes equally.
    criterion: Criterion = dataclasses.field(default_factory=Criterion)  # Of what selects.
    parent: Parent | None = None
    title: str = ""  # Of one fit among several, whose epochs then get no lines of their own.

    @property
    def selecting_fields(self) -> tuple[str, str]:
        """Those of an epoch's row that hold its merit, and the loss that breaks a tie."""
        if self.criterion.plain and self.target.measure == "accuracy":
            return "val_accuracy", "val_loss"
        return "val_score", "val_score_loss"

    def last_step(self, epoch: int) -> int:
        """`train.steps` may cut the last epoch short."""
        return min(epoch * self.feed.steps_per_epoch, int(self.hyper.total_steps))


@dataclasses.dataclass(frozen=True)
class Outcome:
    selected: Tree
    progress: Progress
    resumed_from_step: int
    validation: Scores | None  # Of `selected`, if this process has scored it.


def fit(
    job: Job, folder: RunFolder, callbacks: Sequence[Callback] = (), start: Tree | None = None
) -> Outcome:
    """Trains to the last epoch: from the folder's checkpoint, or `start`, or fresh weights."""
    with Checkpoints(folder.checkpoints) as checkpoints:
        saved = _begin(job, start) if checkpoints.empty else _resume(job, checkpoints)
        (state, selected, progress), validation = saved, None
        log = EpochLog(folder, progress.history, callbacks) if is_primary() else None
        if len(progress.history) < job.schedule.epochs:
            trainer = _Trainer(job, saved)
            trainer.run(checkpoints, log)
            selected, validation = trainer.selected, trainer.validation
    return Outcome(jax.tree.map(np.array, selected), progress, int(state.step), validation)


@contextlib.contextmanager
def compiling(job: Job) -> Iterator[None]:
    """Has XLA compile the step during other work. JAX keeps the result for the first call."""
    devices, size = job.engine.devices, job.loading.batch_size
    blank = initial_state(job.spec, job.hyper, blank_trainable(job.engine.model, job.start))
    pixels = np.zeros((size, *job.engine.model.input.shape), np.uint8)
    lowered = make_train_step(job.spec, devices).lower(
        send_state(job.spec, job.hyper, blank, devices),
        send_constants(job.engine, job.hyper),
        devices.split(
            Batch(pixels, np.take(job.feed.labels, [0] * size, axis=0), np.ones(size, bool))
        ),
    )
    with concurrent.futures.ThreadPoolExecutor(1) as compiler:
        compiler.submit(lowered.compile)  # Any error comes again with that call.
        yield


def with_solved_head(job: Job, weights: Tree, c: float, batches: Iterable[Batch]) -> Tree:
    """With a probe on the features that these weights give the training images."""
    by_patch, labels = job.engine.model.by_patch, job.target.truths(job.feed.source)
    patches, features, _ = Predictions.joined(job.engine.predict(weights, batches, by_patch))
    if not np.isfinite(features).all():
        raise metrics.diverged(int(job.hyper.total_steps), "the features")
    if by_patch:
        everything = np.ones((1, len(labels)), bool)
        (head,) = patch_probe.fit_heads(job.target, patches, labels, everything, job.balanced)
    else:
        head = job.target.fit_head(features, labels, c, job.balanced)
    return weights | {"head": head}


def _begin(job: Job, start: Tree | None) -> Snapshot:
    weights = start or initial_trainable(job.engine, job.loading, job.start, job.feed.source)
    return Snapshot(initial_state(job.spec, job.hyper, weights), weights, Progress())


def _resume(job: Job, checkpoints: Checkpoints) -> Snapshot:
    blank = initial_state(job.spec, job.hyper, blank_trainable(job.engine.model, job.start))
    saved = Snapshot(*checkpoints.restore(blank))
    logger.info("Resuming after epoch %d (step %d).", len(saved.progress.history), saved.state.step)
    return saved


class _Trainer:
    """Runs the epochs that are left, and keeps `progress` up to date."""

    def __init__(self, job: Job, start: Snapshot) -> None:
        self._job, self._first, self._progress = job, start.state, start.progress
        self._bar = tqdm(
            total=int(job.hyper.total_steps),
            initial=int(start.state.step),
            unit="step",
            leave=False,
            disable=_no_bar(),
            smoothing=0.1,
        )
        self._stepper = _Stepper(job, start.state, start.progress, self._bar)
        self.selected = start.selected
        self.validation: Scores | None = None

    def run(self, checkpoints: Checkpoints, log: EpochLog | None) -> None:
        job, stepper, weights = self._job, self._stepper, self._first.trainable
        epochs = job.schedule.epochs
        val = (
            None
            if job.val is None
            else validation_batches(job.engine, job.loading, weights, job.val)
        )
        with (
            self._bar,
            Saver(checkpoints, job.schedule.save_seconds, self._snapshot) as saver,
            contextlib.closing(
                job.feed.batches(weights, stepper.step, job.last_step(epochs))
            ) as batches,
        ):
            for epoch in range(len(self._progress.history) + 1, epochs + 1):
                began, steps = time.perf_counter(), job.last_step(epoch) - stepper.step
                for batch in itertools.islice(batches, steps):
                    stepper.take(batch)
                    saver.hold_signals()  # Before the first step there was nothing to save.
                    saver.poll()
                scored = epoch > epochs - job.schedule.validated_epochs
                weights = model_weights(job.spec, stepper.finish())
                if epoch == epochs and job.schedule.solve_head:
                    # In a short run the head lags behind the features, most with many classes.
                    images = _polling(
                        job.loading.batches(job.feed.source, "Solving the head"), saver
                    )
                    weights = with_solved_head(job, weights, job.target.solved_c, images)
                row = self._end_epoch(
                    epoch, weights, _polling(val, saver) if val and scored else None
                )
                seconds = time.perf_counter() - max(began, stepper.compiled_at)
                left = seconds / max(steps, 1) * (job.last_step(epochs) - stepper.step)
                _announce(row, job, left, self._bar)
                saver.keep_epoch()  # So that an error in a callback loses nothing.
                if log:
                    log.add(row)
                saver.end_epoch(last=epoch == epochs)

    def _end_epoch(self, epoch: int, weights: Tree, val: Iterable[Batch] | None) -> dict[str, Any]:
        """Validates, keeps the weights if they are the best so far, and returns the log's row."""
        job, progress = self._job, self._progress
        scores = score(job.target, job.engine, weights, val, job.val) if val and job.val else None
        row = _row(job, epoch, weights, self._stepper.take_means(), scores)
        best = progress.selected if job.val is not None and job.schedule.keep_best else None
        merit, loss = job.selecting_fields
        if best is None or (row[merit], -row[loss]) > (best[merit], -best[loss]):
            self.selected, self.validation, progress.selected_epoch = weights, scores, epoch
        progress.history.append(row)
        return row

    def _snapshot(self) -> Snapshot:
        state, progress = self._stepper.finish(), self._progress
        now = dataclasses.replace(
            progress, history=list(progress.history), epoch_totals=self._stepper.totals()
        )
        return Snapshot(state, self.selected, now)


def _polling(batches: Iterable[Batch], saver: Saver) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        saver.poll()


class _Stepper:
    """Dispatches steps without waiting for them, and adds up their reports a few steps later."""

    def __init__(self, job: Job, state: TrainState, progress: Progress, bar: tqdm) -> None:
        devices = job.engine.devices
        self.step, self.compiled_at = int(state.step), 0.0
        self._state = send_state(job.spec, job.hyper, state, devices)
        self._constants = send_constants(job.engine, job.hyper)
        self._train_step, self._copy = make_train_step(job.spec, devices), _make_copy(devices)
        self._burst, self._in_hand = (_BURST, _IN_HAND) if job.loading.on_device else (1, 0)
        self._progress, self._bar, self._batch_size = progress, bar, job.loading.batch_size
        self._pending: list[metrics.StepMeans] = []
        self._started = f"{job.title or 'Training'} has started."
        self._finished: TrainState | None = None
        self._clock: tuple[float, int] | None = None  # The time and step at which timing began.
        self._means = None
        if steps := self.step - job.last_step(len(progress.history)):
            self._means = metrics.StepMeans.of(progress.epoch_totals, float(steps))

    def take(self, batch: Batch) -> None:
        self._clock = self._clock or (time.perf_counter(), self.step)
        self._state, report = self._train_step(self._state, self._constants, batch)
        self.step, self._finished = self.step + 1, None
        self._pending.append(report)
        if not self.compiled_at:  # The first step also compiles, so it is not timed.
            self.compiled_at, self._clock = time.perf_counter(), None
            self._bar.unpause()
            logger.info("%s", self._started)
            self.finish()
        if len(self._pending) == self._burst + self._in_hand:
            self._collect(self._burst)

    def finish(self) -> TrainState:
        """Waits for the devices. Returns the state, in a copy that later steps leave alone."""
        self._finished = self._finished or self._copy(self._state)
        self._collect(len(self._pending))
        if self._clock:
            self._progress.timed_seconds += time.perf_counter() - self._clock[0]
            self._progress.timed_images += (self.step - self._clock[1]) * self._batch_size
            self._clock = None
        assert self._finished
        return self._finished

    def totals(self) -> dict[str, Any]:
        """The sums over this epoch's steps so far, fit for JSON."""
        return {k: total.tolist() for k, total in self._means.totals.items()} if self._means else {}

    def take_means(self) -> dict[str, Any]:
        """Of the epoch that has just ended. The next one starts from nothing."""
        means, self._means = self._means, None
        assert means
        return means.compute()

    def _collect(self, count: int) -> None:
        """All hosts do this at the same steps, so all have dispatched the same if one diverges."""
        if not count:
            return
        first = self.step - len(self._pending) + 1
        due, self._pending = self._pending[:count], self._pending[count:]
        rows = np.array(first_copy([report.sums for report in due]), np.float64)
        total = metrics.checked_total(due[0], rows, first)
        self._means = total if self._means is None else self._means.merge(total)
        self._bar.update(count)


@functools.cache
def _make_copy(devices: Devices) -> Any:
    """From the step's state to a plain and placed one, with no trip through the host."""
    return devices.pmap(lambda x: jax.tree.map(jax.numpy.copy, stacks.plain(x)), out_axes=None)


def _row(
    job: Job, epoch: int, trainable: Tree, means: dict[str, Any], scores: Scores | None
) -> dict[str, Any]:
    step = job.last_step(epoch)
    if scores and not math.isfinite(scores.loss):
        raise metrics.diverged(step, "the validation loss")
    logits, judged = np.asarray(trainable.get("gates", ())), scores and job.criterion(scores)
    merit, loss = job.selecting_fields
    return {
        "epoch": epoch,
        "step": step,
        "val_accuracy": scores and scores.accuracy,
        "val_loss": scores and scores.loss,
        merit: judged and judged.merit,
        loss: judged and judged.judged_loss,
        "layers": [index + 1 for index in job.spec.layers],
        "compression": [],
        "sufficiency": [],
        "gate": np.exp(-np.logaddexp(0, -logits)).tolist(),
        **means,
    }


def _no_bar() -> bool:
    return not (is_primary() and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO))


def _announce(row: dict[str, Any], job: Job, seconds_left: float, bar: tqdm) -> None:
    status, epochs = f"loss {row['task_loss']:.3f}", job.schedule.epochs
    if (merit := row[job.selecting_fields[0]]) is not None:
        status += f", validation {show_merit(job.target.measure, merit)}"
    if not bar.disable:
        bar.set_description(
            f"{job.title or 'Epoch'}{', epoch' * bool(job.title)} {row['epoch']}/{epochs}, {status}"
        )
    elif not job.title:
        left = tqdm.format_interval(seconds_left)
        logger.info("Epoch %d/%d: %s, about %s left.", row["epoch"], epochs, status, left)
