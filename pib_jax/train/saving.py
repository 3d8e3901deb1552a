"""When a run saves: by elapsed time, after its last epoch, and when an error stops it."""

import dataclasses
import logging
import time
from types import TracebackType

import jax
import numpy as np
from jax.experimental import multihost_utils

from pib_jax.errors import DivergedError
from pib_jax.structs import TrainState, Tree
from pib_jax.train.checkpoints import Checkpoints, Progress

logger = logging.getLogger(__name__)


class Saver:
    """Is offered every epoch, and holds the latest until it is saved or a later one comes."""

    def __init__(self, checkpoints: Checkpoints, seconds: float) -> None:
        self._checkpoints, self._seconds = checkpoints, seconds
        self._saved_at = time.monotonic()
        self._unsaved: tuple[TrainState, Tree, Progress] | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # A save takes all hosts, and divergence is the one error that all of them meet together.
        if self._unsaved and (jax.process_count() == 1 or isinstance(error, DivergedError)):
            try:
                self._checkpoints.save(*self._unsaved)
            except Exception as failure:  # What stopped the run is the error to report.
                logger.warning("The last whole epoch was not saved. %s", failure)

    def offer(self, state: TrainState, selected: Tree, progress: Progress, last: bool) -> None:
        epoch = state, selected, dataclasses.replace(progress, history=list(progress.history))
        self._unsaved = epoch
        if last or self._is_time():
            self._unsaved = None
            self._checkpoints.save(*epoch)
            self._saved_at = time.monotonic()

    def _is_time(self) -> bool:
        """By the first host's clock. Only 0 seconds makes training wait for an earlier save."""
        due = time.monotonic() - self._saved_at >= self._seconds and not self._checkpoints.busy
        due = due or not self._seconds
        if jax.process_count() > 1:
            return bool(multihost_utils.broadcast_one_to_all(np.int32(due)))
        return due
