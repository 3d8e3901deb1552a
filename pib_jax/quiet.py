"""Keeps Orbax and TFDS from narrating, and from changing the logging of the caller's program."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def muted(*names: str) -> Iterator[None]:
    """Silences absl and these loggers within the block. What matters is raised as an error."""

    def nothing(record: logging.LogRecord) -> bool:
        return False

    from absl import logging as absl_logging

    with contextlib.ExitStack() as undo:
        for logger in (absl_logging.get_absl_logger(), *map(logging.getLogger, names)):
            logger.addFilter(nothing)
            undo.callback(logger.removeFilter, nothing)
        # absl would give a root logger without handlers one of its own, for good.
        if logging.lastResort and not logging.root.handlers:
            logging.root.addHandler(logging.lastResort)
            undo.callback(logging.root.removeHandler, logging.lastResort)
        yield
