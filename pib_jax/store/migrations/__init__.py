"""The only code that knows how earlier releases stored things.

`migrate` gives a record in today's form. It reads nothing outside the run's or suite's folder, and
writes nothing.
"""

from pathlib import Path
from typing import Any

from pib_jax.storage import check_format
from pib_jax.store.migrations import headline, records, thresholds

RUN_FORMAT, CHECKPOINT_FORMAT, SUITE_FORMAT = 5, 4, 5

# By kind of record: today's version, and the step from each older version to the next.
_KINDS: dict[str, tuple[int, dict[int, records.Step]]] = {
    "config": (
        RUN_FORMAT,
        {1: records.config_v1, 2: headline.config_v2, 3: records.config_v3, 4: records.config_v4},
    ),
    "inputs": (RUN_FORMAT, {1: records.inputs_v1}),
    "result": (RUN_FORMAT, {1: records.result_v1, 2: headline.result_v2}),
    "weights": (RUN_FORMAT, {1: records.probe_v1}),
    "thresholds": (RUN_FORMAT, {2: thresholds.thresholds_v2}),
    "checkpoint": (CHECKPOINT_FORMAT, {1: records.checkpoint_v1, 2: records.checkpoint_v2}),
    "suite": (SUITE_FORMAT, {2: records.suite_v2, 3: headline.suite_v3}),
}


def migrate(kind: str, path: Path, record: dict[str, Any]) -> dict[str, Any]:
    """`record` was read from `path`. One from a later release is refused."""
    newest, steps = _KINDS[kind]
    check_format(path, record, newest)
    for version in range(record["format_version"], newest):
        if version in steps:
            record = steps[version](path, record)
    return record
