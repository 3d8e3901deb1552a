"""What the planner knows of the machine. Its speed is measured once, and then kept.

So the same command gets the same plan whether the machine is busy or not.
"""

import contextlib
import hashlib
import logging
import math
import os
import time
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import joblib
import numpy as np
from ml_collections import ConfigDict

from pib_jax.data.pool import worker_count
from pib_jax.engine.devices import Devices
from pib_jax.engine.loading import STEP_SHARE
from pib_jax.errors import UserError
from pib_jax.plan.cost import Machine
from pib_jax.storage import cache_dir, read_json, write_json

logger = logging.getLogger(__name__)

_METHOD = 3  # Raise it with any change to the measurement.
# A whole step's rate, as a share of the MLP's best. The quicker the products, the more the rest
# weighs. These are from runs on a Zen 3, a Zen 5 and an Emerald Rapids.
_FLOAT32_SHARE, _USUAL_SHARE, _AMX_SHARE = 0.65, 0.5, 0.25
_SECONDS, _CALLS = 3.0, 16
_SURE_CORES = 4  # The MLP keeps at least so many busy, if they are free.


def machine_for(config: ConfigDict, devices: Devices, measured: bool = False) -> Machine:
    """At a nominal speed, unless `measured` or `train.use_clock` asks for its own."""
    machine = nominal_machine(config, devices)
    if not (measured or config.train.use_clock):
        return machine
    rate = speed(devices, machine.value_bytes == 2)
    return machine._replace(rate=rate * (devices.count if machine.accelerated else 1))


def nominal_machine(config: ConfigDict, devices: Devices) -> Machine:
    precision, on_cpu = config.train.precision, devices.platform == "cpu"
    half = precision == "bfloat16" or (precision == "auto" and devices.fast_bfloat16)
    rate = devices.count * (30e12 if devices.fast_bfloat16 else 3e12)
    if on_cpu:
        rate = worker_count(0) * (75e9 if devices.fast_bfloat16 else 50e9)
    return Machine(
        rate=rate,
        devices=devices.count,
        accelerated=not on_cpu,
        decoders=worker_count(0, 1 if on_cpu else len(devices.local)),
        memory=STEP_SHARE * devices.memory,
        value_bytes=2 if half else 4,
    )


def speed(devices: Devices, half: bool) -> float:
    """One device's rate, as this kind of machine first measured it."""
    kind = _METHOD, devices.name, worker_count(0), half, jax.__version__, os.getenv("XLA_FLAGS")
    path = cache_dir("machines") / f"{hashlib.sha256(repr(kind).encode()).hexdigest()[:16]}.json"
    try:
        with filelock.FileLock(path.with_suffix(".lock")):
            with contextlib.suppress(UserError, KeyError, TypeError):
                if 0 < (rate := read_json(path)["rate"]) < math.inf:
                    return float(rate)
            write_json(path, {"device": devices.name, "rate": (rate := measure(devices, half))})
            logger.info("Measured this machine's speed. To measure it again, delete %s.", path)
            return rate
    except OSError as error:
        logger.warning(
            "This machine's speed cannot be saved (%s), so the next run may get another plan. "
            "Set PIB_CACHE_DIR to a folder that you can write to.",
            error,
        )
        return measure(devices, half)


def measure(devices: Devices, half: bool) -> float:
    """Times a transformer's MLP."""
    rows, width = (512, 384) if devices.platform == "cpu" else (32_768, 768)
    dtype = jnp.bfloat16 if half else jnp.float32

    @jax.jit
    def mlp(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        options: Any = {"preferred_element_type": jnp.float32, "precision": "highest"}
        hidden = jnp.matmul(jax.nn.standardize(x).astype(dtype), up, **options)
        return jnp.matmul(jax.nn.gelu(hidden, False).astype(dtype), down, **options)

    rng, shapes = np.random.default_rng(0), [(rows, width), (width, 4 * width), (4 * width, width)]
    x, *kernels = (rng.standard_normal(shape, np.float32) / 16 for shape in shapes)
    operands = jax.device_put([x, *(k.astype(dtype) for k in kernels)], devices.local[0])
    mlp(*operands).block_until_ready()  # Compiles.
    wall, busy = list[float](), list[float]()
    while sum(wall) * _CALLS < _SECONDS:
        began, used = time.perf_counter(), time.process_time()
        for _ in range(_CALLS):
            mlp(*operands).block_until_ready()
        wall.append((time.perf_counter() - began) / _CALLS)
        busy.append((time.process_time() - used) / _CALLS)
    seconds, share = min(wall), _USUAL_SHARE
    if devices.platform == "cpu":
        # Other processes add to the wall time, but hardly to this one's processor time.
        cores, work = joblib.cpu_count(), min(busy)
        seconds = work / np.clip(work / seconds, min(cores, _SURE_CORES), cores)
        share = (_AMX_SHARE if devices.has_amx else share) if half else _FLOAT32_SHARE
    return float(share * 16 * rows * width**2 / seconds)
