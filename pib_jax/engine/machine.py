"""What a result says about the machine, and what to say when its memory runs out."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from typing import Any

import jax

from pib_jax import __version__
from pib_jax.engine.devices import Devices
from pib_jax.engine.runtime import peak_host_memory_mb
from pib_jax.errors import RunError


@contextlib.contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise RunError(
            "The device ran out of memory. Add --config.train.remat=True, which recomputes "
            "activations and gives the same result, or lower train.batch_size in a new --workdir."
        ) from None


def peak_memory_mb(devices: Devices) -> int:
    """On an accelerator, its own peak; on a CPU, this process's."""
    if statistics := devices.local[0].memory_stats():
        return int(statistics["peak_bytes_in_use"]) >> 20
    return peak_host_memory_mb()


def describe_machine(devices: Devices) -> dict[str, Any]:
    packages = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "pillow")
    return {
        "versions": {
            "pib_jax": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in packages},
        },
        "hardware": {
            "platform": devices.platform,
            "device": devices.name,
            "hosts": jax.process_count(),
            "cpu_cores": os.cpu_count(),
        },
    }
