"""When a run saves: by elapsed time, at its end, and when a signal or an error stops it."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import jax

from pib_jax.engine.hosts import gather
from pib_jax.errors import DivergedError, RunError
from pib_jax.store.checkpoints import Checkpoints, Progress
from pib_jax.structs import TrainState, Tree

logger = logging.getLogger(__name__)

_POLLS_BETWEEN_TALKS = 16  # Hosts must let their devices run dry in order to agree.


class Snapshot(NamedTuple):
    state: TrainState
    selected: Tree
    progress: Progress


class Saver:
    """Holds back the signals that would stop training, until the step in hand is saved.

    Each then goes on to the handler that was there before. A second Ctrl-C goes there at once.
    """

    def __init__(
        self, checkpoints: Checkpoints, seconds: float, snapshot: Callable[[], Snapshot]
    ) -> None:
        self._checkpoints, self._seconds, self._snapshot = checkpoints, seconds, snapshot
        self._saved_at, self._polls = time.monotonic(), 0
        self._unsaved_epoch: Snapshot | None = None
        self._handlers: dict[int, Any] = {}
        self._signals: list[int] = []

    def __enter__(self) -> "Saver":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            # A save takes all hosts, and divergence is the one error that they all meet together.
            if self._unsaved_epoch and (
                jax.process_count() == 1 or isinstance(error, DivergedError)
            ):
                self._checkpoints.save(*self._unsaved_epoch)
            self._checkpoints.wait()
        except Exception as failure:
            if error is None:
                raise
            logger.warning("The last whole epoch was not saved. %s", failure)
        finally:
            self._release_signals()

    def hold_signals(self) -> None:
        """Python lets only the main thread handle them. SIGUSR2 is submitit's pre-emption."""
        if self._handlers or threading.current_thread() is not threading.main_thread():
            return
        for name in ("SIGINT", "SIGTERM", "SIGUSR2"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._note)

    def poll(self) -> None:
        """Call after each step and each validation batch, alike on all hosts."""
        self._polls += 1
        if jax.process_count() == 1 or self._polls % _POLLS_BETWEEN_TALKS == 0:
            self._act(self._is_time())

    def keep_epoch(self) -> None:
        """Keeps this epoch until a later save, for an error that leaves no usable step."""
        self._unsaved_epoch = self._snapshot()

    def end_epoch(self, last: bool) -> None:
        self._act(last or not self._seconds or self._is_time())

    def _is_time(self) -> bool:
        elapsed = time.monotonic() - self._saved_at
        return 0 < self._seconds <= elapsed and not self._checkpoints.busy

    def _act(self, due: bool) -> None:
        """The first host's clock decides when a save is due, and any host's signal stops all."""
        votes = gather([due, bool(self._signals)])
        stop = any(signalled for _, signalled in votes)
        if stop:
            logger.info("Saving before the stop. Ctrl-C now would lose the unsaved steps.")
        if stop or votes[0][0]:
            snapshot, self._unsaved_epoch = self._snapshot(), None
            self._checkpoints.save(*snapshot)
            self._saved_at = time.monotonic()
        if stop:
            self._checkpoints.wait()
            logger.info("Saved at step %d.", snapshot.state.step)
            if jax.process_count() > 1:
                # If a signal killed one host, the others would wait for it as they exit, and abort.
                self._signals = [n for n in self._signals if self._handlers[n] != signal.SIG_DFL]
                raise RunError("A host was told to stop. The same command resumes the run.")
            self._release_signals()
            self.hold_signals()  # The earlier handler chose to go on.

    def _note(self, number: int, frame: FrameType | None) -> None:
        again = number == signal.SIGINT and number in self._signals
        if number not in self._signals:
            self._signals.append(number)
        if again:
            self._unsaved_epoch = None
            self._release_signals()

    def _release_signals(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        held, self._signals = self._signals, []
        for number in held:
            signal.raise_signal(number)
