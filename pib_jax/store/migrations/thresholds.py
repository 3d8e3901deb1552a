"""The thresholds of a run of version 2 or earlier."""

from pathlib import Path
from typing import Any

from pib_jax.storage import read_json

Record = dict[str, Any]


def thresholds_v2(path: Path, record: Record) -> Record:
    """A refit had those of its source, which were made for other weights."""
    if "refit_of" in read_json(path.with_name("inputs.json")):
        return {**record, "foreign": None, "operating_point": None}
    return record
