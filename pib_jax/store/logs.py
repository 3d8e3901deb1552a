"""A run's per-epoch logs: `metrics.jsonl` and TensorBoard."""

import copy
import json
from collections.abc import Callable, Sequence
from typing import Any

from pib_jax.storage import write_text
from pib_jax.store import tensorboard
from pib_jax.store.run_folder import RunFolder


class EpochLog:
    """Starts from the checkpoint's history, dropping any row that a killed run wrote after it."""

    def __init__(
        self,
        folder: RunFolder,
        history: list[dict[str, Any]],
        callbacks: Sequence[Callable[..., object]] = (),
    ) -> None:
        self._callbacks, self._workdir = callbacks, folder.path
        self._metrics = folder.metrics
        self._events = folder.path / "tensorboard" / "events.out.tfevents.0.pib"
        write_text(self._metrics, "".join(map(_line, history)))
        tensorboard.start(self._events)
        for row in history:
            tensorboard.append(self._events, row["epoch"], scalars(row))

    def add(self, row: dict[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_line(row))
        tensorboard.append(self._events, row["epoch"], scalars(row))
        for callback in self._callbacks:
            callback(copy.deepcopy(row) | {"workdir": self._workdir})


def scalars(row: dict[str, Any]) -> dict[str, float]:
    found = {name: value for name, value in row.items() if isinstance(value, float)}
    for name, values in row.items():
        if isinstance(values, list) and name != "layers":
            blocks = zip(row["layers"], values, strict=False)
            found |= {f"{name}/block{number:02d}": value for number, value in blocks}
    return found


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
