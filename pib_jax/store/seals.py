"""Digests that a run's files carry, which show damage and tell one run's files from another's.

Files of earlier releases carry none, and pass.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pib_jax.errors import UserError
from pib_jax.storage import read_json

Named = dict[str, np.ndarray]
"""A tree's arrays under names such as `head-kernel`."""

Record = dict[str, Any]


def digest(arrays: Named, start: bytes = b"") -> str:
    total = hashlib.sha256(start)
    for name, array in sorted(arrays.items()):
        total.update(f"{name} {array.dtype} {array.shape}".encode())
        total.update(array.tobytes())
    return total.hexdigest()


def sealed(record: Mapping[str, Any], arrays: Named | None = None) -> Record:
    """The record, with the digest of itself and of the arrays that are stored with it."""
    rest = json.loads(json.dumps({name: record[name] for name in record if name != "sha256"}))
    return {**rest, "sha256": digest(arrays or {}, json.dumps(rest, sort_keys=True).encode())}


def opened(path: Path, record: Record, remedy: str, arrays: Named | None = None) -> Record:
    """The record without its seal, which must be unbroken."""
    if "sha256" in record and sealed(record, arrays)["sha256"] != record["sha256"]:
        raise UserError(f"{path} is damaged or edited. {remedy}")
    return {name: value for name, value in record.items() if name != "sha256"}


def run_of(path: Path) -> str | None:
    """The name that ties a file to the run in whose folder it lies."""
    inputs = path.with_name("inputs.json")
    return read_json(inputs).get("run") if inputs.is_file() else None


def require_own(path: Path, record: Record, remedy: str) -> None:
    if path.with_name("inputs.json").is_file() and record.get("run") != run_of(path):
        raise UserError(f"{path} is another run's. {remedy}")
