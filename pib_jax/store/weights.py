"""The files of the trained weights that need no checkpoint."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from pib_jax.errors import UserError
from pib_jax.storage import atomic_path
from pib_jax.store import seals
from pib_jax.store.migrations import RUN_FORMAT, migrate
from pib_jax.store.seals import Named

FIT_AGAIN = "Copy it again; or delete it and result.json, and repeat the run's command."


def save(path: Path, weights: Named, **notes: Any) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in weights.items()}
    record = {"format_version": RUN_FORMAT, "run": seals.run_of(path), **notes}
    metadata = seals.sealed(record, arrays)
    with atomic_path(path) as scratch:
        scratch.write_bytes(
            safetensors.numpy.save(arrays, {k: json.dumps(v) for k, v in metadata.items()})
        )


def load(path: Path) -> dict[str, Any]:
    """The notes that it was saved with, and the weights under `arrays`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            record = {name: json.loads(text) for name, text in (file.metadata() or {}).items()}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {FIT_AGAIN}") from None
    except (safetensors.SafetensorError, ValueError, TypeError):
        raise UserError(f"{path} is damaged. {FIT_AGAIN}") from None
    record = seals.opened(path, record, FIT_AGAIN, arrays)
    seals.require_own(path, record, FIT_AGAIN)
    return migrate("weights", path, record | {"arrays": arrays})
