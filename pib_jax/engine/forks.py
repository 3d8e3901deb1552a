"""JAX's threads do not survive a fork, and a child would wait for them for ever."""

import atexit
import ctypes
import functools
import os
import sys

from pib_jax.errors import UserError


def refuse_fork() -> None:
    """Call before JAX computes."""
    if _first_process() != os.getpid():
        raise UserError(
            "This process was forked from one that had loaded a model, and JAX cannot compute in "
            "it. Call pib_jax.load only in the workers (in gunicorn, leave out --preload), or "
            "start them with multiprocessing's 'spawn'."
        )


@functools.cache
def _first_process() -> int:
    atexit.register(_let_a_child_exit)
    return os.getpid()


def _let_a_child_exit() -> None:
    """Freeing JAX's pools of threads would wait for them too, so a child never frees them."""
    if _first_process() != os.getpid():
        modules = [one for name, one in sys.modules.items() if name.startswith("jax.")]
        kept = [dict(vars(module)) for module in modules if module]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
