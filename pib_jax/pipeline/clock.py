"""Counts a run's seconds for its result. No choice depends on them."""

import contextlib
import time
from collections.abc import Iterator


class Clock:
    def __init__(self, began: float | None = None) -> None:
        self._began, self._excused = began or time.perf_counter(), 0.0

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    @property
    def counted(self) -> float:
        """Against `train.minutes`."""
        return self.elapsed - self._excused

    def excuse(self, seconds: float) -> None:
        self._excused += seconds

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """For downloads and the test split."""
        before = self.elapsed
        yield
        self.excuse(self.elapsed - before)
