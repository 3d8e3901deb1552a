"""The command line: `python -m pib_jax.main`, also installed as `pib`.

It imports almost nothing until it can answer Ctrl-C.
"""

import contextlib
import functools
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pib_jax.commands import interrupts
from pib_jax.errors import RunError, UserError

_COMPUTING = ("train", "evaluate", "predict", "diagnose", "suite", "speed", "refit", "compare")
_RESUMABLE = ("train", "suite", "prepare", "refit")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 2 for a mistake in the input, and 1 for any other failure."""
    command = None
    try:
        if argv is None:  # This is the program, and not a call from another.
            interrupts.install()
            sys.unraisablehook = functools.partial(_unless_already_told, sys.unraisablehook)
        with _messages_on_stderr():
            from pib_jax.commands import parser
            from pib_jax.engine import runtime

            args = parser.parse(list(sys.argv[1:] if argv is None else argv))
            if (command := args.command) in _COMPUTING and argv is None:
                interrupts.raise_if_put_off()
                runtime.restart_with_huge_pages()

            from pib_jax.data import decoder

            decoder.allow_large_images()
            if args.extension:
                from pib_jax import extend

                for path in args.extension:
                    extend.load(path)
            parser.COMMANDS[args.command].run(args)
            return 0
    except SystemExit as stop:  # From argparse, after --help or a wrong flag.
        return int(stop.code or 0)
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        return 1
    except (UserError, RunError, OSError) as error:
        _say(str(error))
        return 2 if isinstance(error, UserError) else 1
    except MemoryError:
        _say("this machine ran out of memory. Lower train.batch_size or data.image_size.")
        return 1
    except KeyboardInterrupt:
        resumes = " The same command goes on from what was saved." * (command in _RESUMABLE)
        _say(f"interrupted.{resumes}")
        return 1


def _say(failure: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # The exit status must still tell.
        print(f"pib: {failure}", file=sys.stderr)


def cli() -> None:
    """The entry point of the `pib` program."""
    gc.set_threshold(50_000)  # Importing and tracing make many objects and little garbage.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = main()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # There is nothing left to stop.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except BrokenPipeError:  # Python would try again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def _unless_already_told(report: Callable[[Any], object], unraisable: Any) -> None:
    """When a save fails, each of TensorStore's other writes finds its event loop gone."""
    if str(unraisable.exc_value) != "Event loop is closed":
        report(unraisable)


@contextlib.contextmanager
def _messages_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("pib_jax"), logging.StreamHandler(sys.stderr)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


if __name__ == "__main__":
    cli()
