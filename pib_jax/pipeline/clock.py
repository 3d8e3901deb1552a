"""The time that a run has left, and the timings that it is sized by."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pib_jax.engine import hosts
from pib_jax.engine.devices import Devices
from pib_jax.models import ops
from pib_jax.train.initial import blank_trainable
from pib_jax.train.loop import Job
from pib_jax.train.step import initial_state, make_train_step

_PRODUCTS_SHARE = 0.65  # A whole step's rate, as a share of that of its bare products.
_MOST_TIMED_STEPS = 40
_MOST_PRODUCTS, _PRODUCTS_SECONDS = 250, 1.0


class Clock:
    """Counts the seconds against `train.minutes`."""

    def __init__(self, minutes: float, began: float | None = None) -> None:
        self.allowed, self._began = 60 * minutes, began or time.perf_counter()
        self.overrun_was_told = False

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._began

    @property
    def left(self) -> float:
        return self.allowed - self.spent

    def excuse(self, seconds: float) -> None:
        self._began += seconds

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """For downloads and the test split."""
        before = self.spent
        yield
        self.excuse(self.spent - before)


class StepTime(NamedTuple):
    compiling: float
    each: float


def product_rate(devices: Devices, precision: str) -> float:
    """The operations per second that a step can count on, from a second of matrix products.

    The first few dozen run slowly, and so does any that is interrupted. The faster quarter tells
    what the device keeps up.
    """
    rows, width = (512, 384) if devices.platform == "cpu" else (8192, 1024)
    half = precision == "bfloat16" or (precision == "auto" and devices.fast_bfloat16)
    dtype = jnp.bfloat16 if half else jnp.float32
    operands = np.ones((rows, width), dtype), np.ones((width, 4 * width), dtype)
    operands = jax.device_put(operands, devices.local[0])
    multiply = jax.jit(lambda x, kernel: ops.dense(x, kernel, None, jnp.float32))
    multiply(*operands).block_until_ready()  # Compiles.
    seconds: list[float] = []
    while len(seconds) < _MOST_PRODUCTS and sum(seconds) < _PRODUCTS_SECONDS:
        began = time.perf_counter()
        multiply(*operands).block_until_ready()
        seconds.append(time.perf_counter() - began)
    cards = 1 if devices.platform == "cpu" else devices.count
    return float(cards * _PRODUCTS_SHARE * 8 * rows * width**2 / np.quantile(seconds, 0.25))


def time_step(job: Job, patience: float) -> StepTime:
    """Of the run's own step and batches, for about `patience` seconds, on weights that it drops.

    Every host must call this. Training then reuses the compiled step.
    """
    devices, weights = job.engine.devices, blank_trainable(job.engine.model, job.start)
    state = devices.replicate(initial_state(job.spec, job.hyper, weights))
    step, constants = (
        make_train_step(job.spec, devices),
        (job.engine.frozen, devices.place(job.hyper)),
    )
    with contextlib.closing(job.feed.batches(weights, 0, _MOST_TIMED_STEPS + 2)) as batches:

        def take(count: int) -> float:
            nonlocal state
            began = time.perf_counter()
            for batch in itertools.islice(batches, count):
                state, _ = step(state, *constants, batch)
            jax.block_until_ready(state)
            return (time.perf_counter() - began) / count

        first, each = take(1), take(1)
        if count := hosts.gather(min(int(patience / each), _MOST_TIMED_STEPS))[0]:
            each = take(count)
    return StepTime(max(first - each, 0), each)
