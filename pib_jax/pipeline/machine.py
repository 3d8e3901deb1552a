"""What the planner knows of the machine. Its speed is measured once, and then kept.

So the same command gets the same plan whether the machine is busy or not.
"""

import hashlib
import logging
import math
import os
import time
from collections.abc import Callable
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from pib_jax.data.pool import worker_count
from pib_jax.engine.devices import Devices
from pib_jax.errors import UserError
from pib_jax.plan.cost import Machine
from pib_jax.storage import cache_dir, read_json, write_json

logger = logging.getLogger(__name__)

_METHOD = 1  # Raise it with any change to the measurement.
_STEP_SHARE = 0.65  # A whole step's rate, as a share of that of the layers which are timed.
_SECONDS, _ROUNDS = 1.5, 400  # The most for each timing.
_LOOP, _LOOP_SECONDS = 20_000, 4e-4  # A host of slowness 1 takes this long for so many turns.


def machine_for(config: ConfigDict, devices: Devices, measured: bool = False) -> Machine:
    """At a nominal speed, unless `measured` or `train.use_clock` asks for its own."""
    precision, on_cpu = config.train.precision, devices.platform == "cpu"
    half = precision == "bfloat16" or (precision == "auto" and devices.fast_bfloat16)
    nominal = devices.count * (30e12 if devices.fast_bfloat16 else 3e12)
    if on_cpu:
        nominal = worker_count(0) * (75e9 if devices.fast_bfloat16 else 50e9)
    machine = Machine(
        rate=nominal,
        devices=devices.count,
        accelerated=not on_cpu,
        decoders=worker_count(0, 1 if on_cpu else len(devices.local)),
        memory=(devices.local[0].memory_stats() or {}).get("bytes_limit", math.inf),
        value_bytes=2 if half else 4,
    )
    if not (measured or config.train.use_clock):
        return machine
    rate, slowness = speed(devices, half)
    return machine._replace(rate=rate * (1 if on_cpu else devices.count), slowness=slowness)


def speed(devices: Devices, half: bool) -> tuple[float, float]:
    """One device's rate and the host's slowness, as this kind of machine first measured them."""
    kind = _METHOD, devices.name, worker_count(0), half, jax.__version__, os.getenv("XLA_FLAGS")
    path = cache_dir("machines") / f"{hashlib.sha256(repr(kind).encode()).hexdigest()[:16]}.json"
    try:
        with filelock.FileLock(path.with_suffix(".lock")):
            try:
                known = read_json(path)
                return _positive(known["rate"]), _positive(known["slowness"])
            except (UserError, KeyError, TypeError, ValueError):
                rate, slowness = measure(devices, half)
            write_json(path, {"device": devices.name, "rate": rate, "slowness": slowness})
            logger.info("Measured this machine's speed. To measure it again, delete %s.", path)
            return rate, slowness
    except OSError as error:
        logger.warning(
            "This machine's speed cannot be saved (%s), so the next run may get another plan. "
            "Set PIB_CACHE_DIR to a folder that you can write to.",
            error,
        )
        return measure(devices, half)


def measure(devices: Devices, half: bool) -> tuple[float, float]:
    """Times a transformer's MLP, forward and backward, and a loop in Python."""
    rows, width = (256, 384) if devices.platform == "cpu" else (32_768, 768)
    dtype = jnp.bfloat16 if half else jnp.float32

    def mlp(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        options: Any = {"preferred_element_type": jnp.float32, "precision": "highest"}
        hidden = jnp.matmul(jax.nn.standardize(x).astype(dtype), up, **options)
        return jnp.matmul(jax.nn.gelu(hidden, False).astype(dtype), down, **options)

    rng, shapes = np.random.default_rng(0), [(rows, width), (width, 4 * width), (4 * width, width)]
    x, *kernels = (rng.standard_normal(shape, np.float32) / 16 for shape in shapes)
    operands = jax.device_put([x, *(k.astype(dtype) for k in kernels)], devices.local[0])
    run = jax.jit(mlp)
    run(*operands).block_until_ready()  # Compiles.
    rate = (
        _STEP_SHARE * 16 * rows * width**2 / _quickest(lambda: run(*operands).block_until_ready())
    )
    return rate, _quickest(lambda: sum(n * n for n in range(_LOOP))) / _LOOP_SECONDS


def _quickest(work: Callable[[], object]) -> float:
    """Among many rounds of a few milliseconds, some run undisturbed even on a busy machine.

    A short sleep before each has the scheduler put this process first.
    """
    seconds: list[float] = []
    while len(seconds) < _ROUNDS and sum(seconds) < _SECONDS:
        time.sleep(0.002)
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return float(np.quantile(seconds, 0.02))


def _positive(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(value)
    return float(value)
