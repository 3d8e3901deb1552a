"""Trained weights by name, their digest, and the files of those that need no checkpoint."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from pib_jax.errors import UserError
from pib_jax.storage import atomic_path
from pib_jax.store.migrations import RUN_FORMAT, migrate

Named = dict[str, np.ndarray]
"""A tree's arrays under names such as `head-kernel`."""

FIT_AGAIN = "Copy it again; or delete it and result.json, and repeat the run's command."


def digest(weights: Named) -> str:
    total = hashlib.sha256()
    for name, array in sorted(weights.items()):
        total.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return total.hexdigest()


def save(path: Path, weights: Named, **notes: float) -> None:
    metadata = {"format_version": RUN_FORMAT, **notes}
    arrays = {name: np.ascontiguousarray(array) for name, array in weights.items()}
    with atomic_path(path) as scratch:
        scratch.write_bytes(
            safetensors.numpy.save(arrays, {k: json.dumps(v) for k, v in metadata.items()})
        )


def load(path: Path) -> dict[str, Any]:
    """The notes that it was saved with, and the weights under `arrays`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            record = {name: json.loads(text) for name, text in (file.metadata() or {}).items()}
            record["arrays"] = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {FIT_AGAIN}") from None
    except (safetensors.SafetensorError, ValueError):
        raise UserError(f"{path} is damaged. {FIT_AGAIN}") from None
    return migrate("weights", path, record)
