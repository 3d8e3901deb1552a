"""Makes Ctrl-C stop the program wherever it lands, and always without a traceback."""

import signal
import sys
import threading
from types import FrameType
from typing import Any

_RETRY_SECONDS = 0.05
_put_off = threading.Event()


def install() -> None:
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # As it is in a shell's background job.
        return
    signal.signal(signal.SIGINT, _interrupt)
    sys.unraisablehook = _not_swallowed
    if hasattr(signal, "pthread_sigmask"):  # A restart held the signal back until now.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def raise_if_put_off() -> None:
    """Call before a restart, which would forget an interrupt that is waiting for its retry."""
    if _put_off.is_set():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise KeyboardInterrupt


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Waits for an import to end: compiled modules turn an interrupt into an error or a crash."""
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return _try_again()
        frame = frame.f_back
    raise KeyboardInterrupt


def _not_swallowed(unraisable: Any) -> None:
    """Python drops what is raised in a `__del__` or in a callback of the garbage collector."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        _try_again()
    else:
        sys.__unraisablehook__(unraisable)


def _try_again() -> None:
    _put_off.set()
    timer = threading.Timer(_RETRY_SECONDS, signal.raise_signal, [signal.SIGINT])
    timer.daemon = True
    timer.start()
