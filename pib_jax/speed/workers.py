"""Each contender lives in a process of its own, so its peak memory and its threads are its own."""

import concurrent.futures
import multiprocessing
import os
import time
from typing import TYPE_CHECKING, Any

from pib_jax.errors import RunError

if TYPE_CHECKING:
    from pib_jax.speed.ours import Ours
    from pib_jax.speed.peer import Peer

_contender: list["Ours | Peer"] = []  # The one of this worker.


class Worker(concurrent.futures.ProcessPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _share_the_gpu)

    def call(self, function: Any, *arguments: Any) -> Any:
        try:
            return self.submit(function, *arguments).result()
        except concurrent.futures.BrokenExecutor:
            raise RunError(
                "A timed process died, perhaps out of memory. Lower --batch_size."
            ) from None


def _share_the_gpu() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def measure_machine(precision: str) -> dict[str, Any]:
    from pib_jax.speed import ours

    return ours.measure_machine(precision)


def start_ours(*arguments: Any) -> None:
    from pib_jax.speed.ours import Ours

    _contender.append(Ours(*arguments))


def start_peer(*arguments: Any) -> None:
    from pib_jax.speed.peer import Peer

    _contender.append(Peer(*arguments))


def seconds_per_step(steps: int) -> float:
    began = time.perf_counter()
    _contender[0].run(steps)  # It returns when the device has finished them.
    return (time.perf_counter() - began) / steps


def describe() -> dict[str, Any]:
    return _contender[0].describe()
