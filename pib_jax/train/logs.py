"""A run's per-epoch logs: `metrics.jsonl` and TensorBoard."""

import json
import time
from typing import Any

from pib_jax.storage import write_text
from pib_jax.train.run_folder import RunFolder


class EpochLog:
    """Starts from the checkpoint's history, dropping any row that a killed run wrote after it."""

    def __init__(self, folder: RunFolder, history: list[dict[str, Any]]) -> None:
        self._folder = folder
        self._events: Any = None
        write_text(folder.metrics, "".join(map(_line, history)))
        for old in folder.path.glob("tensorboard/events.out.tfevents.*"):
            old.unlink()
        for row in history:
            self._plot(row)

    def add(self, row: dict[str, Any]) -> None:
        with self._folder.metrics.open("a", encoding="utf-8") as file:
            file.write(_line(row))
        self._plot(row)

    def close(self) -> None:
        if self._events is not None:
            self._events.close()

    def _plot(self, row: dict[str, Any]) -> None:
        # SummaryWriter's thread dies silently on a full disk, and then blocks its caller for good.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event

        if self._events is None:
            (board := self._folder.path.resolve() / "tensorboard").mkdir(exist_ok=True)
            self._events = EventsWriter(str(board / "events"))
        scalars = {name: value for name, value in row.items() if isinstance(value, float)}
        for name, values in row.items():
            if isinstance(values, list) and name != "layers":
                blocks = zip(row["layers"], values, strict=False)
                scalars |= {f"{name}/block{number:02d}": value for number, value in blocks}
        summary = {"value": [{"tag": tag, "simple_value": x} for tag, x in scalars.items()]}
        self._events.write_event(Event(wall_time=time.time(), step=row["epoch"], summary=summary))
        self._events.flush()


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
