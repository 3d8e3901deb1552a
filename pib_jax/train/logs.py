"""A run's per-epoch logs: `metrics.jsonl` and TensorBoard."""

import json
from typing import Any

from pib_jax.storage import write_text
from pib_jax.train.run_folder import RunFolder


class EpochLog:
    """Starts from the checkpoint's history, dropping any row that a killed run wrote after it."""

    def __init__(self, folder: RunFolder, history: list[dict[str, Any]]) -> None:
        self._folder, self._board = folder, None
        self._first_epoch = len(history) + 1
        write_text(folder.metrics, "".join(map(_line, history)))

    def add(self, row: dict[str, Any]) -> None:
        with self._folder.metrics.open("a", encoding="utf-8") as file:
            file.write(_line(row))
        board = self._tensorboard()
        for name, value in row.items():
            if isinstance(value, list):
                for number, item in zip(row["layers"], value, strict=False):
                    if name != "layers":
                        board.add_scalar(f"{name}/block{number:02d}", item, row["epoch"])
            elif isinstance(value, float):
                board.add_scalar(name, value, row["epoch"])

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    def _tensorboard(self) -> Any:
        if self._board is None:  # Imported late, to keep it off the way to the first step.
            from tensorboardX import SummaryWriter

            path = str(self._folder.path.resolve() / "tensorboard")
            self._board = SummaryWriter(path, purge_step=self._first_epoch, flush_secs=10)
        return self._board


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
