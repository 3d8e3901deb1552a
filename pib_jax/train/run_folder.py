"""A run's folder: its name, its lock, and the records that say which run it is. Imports no JAX."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from pib_jax.config.build import flatten, nest
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.errors import UserError
from pib_jax.storage import check_format, local_path, read_json, write_json

RUN_FORMAT = 1
"""Of config.json, inputs.json, metrics.jsonl, probe.json and result.json."""

# These say where something lies. It may move, as long as its fingerprint stays.
LOCATIONS = {"data.source": "data", "data.root": "data", "model.backbone": "backbone"}
_PIXELS = ("pixel_mean", "pixel_std")


def defining(config: ConfigDict) -> Settings:
    """The settings that make a run what it is."""
    return {name: value for name, value in flatten(config).items() if not KEYS[name].free}


def default_workdir(config: ConfigDict) -> Path:
    changed = {k: v for k, v in defining(config).items() if v != KEYS[k].default}
    changed |= dict.fromkeys(config.auto, "auto")
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]
    backbone = changed.get("model.backbone", config.model.backbone)
    parts = Path(config.data.source).stem, config.method, Path(backbone).stem
    name = "-".join(re.sub(r"[^\w.]+", "_", part)[:40] for part in parts)
    return Path("runs") / f"{name}-seed{config.seed}-{digest}"


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = local_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.split = self.path / "split.json"
        self.seen = self.path / "seen_images.npy"  # Digests of the training and validation images.
        self._lock: filelock.BaseFileLock | None = None

    @property
    def started(self) -> bool:
        return (self.path / "config.json").is_file()

    @property
    def finished(self) -> bool:
        return (self.path / "result.json").is_file()

    def read(self, name: str) -> dict[str, Any]:
        record = read_json(self.path / name)
        check_format(self.path / name, record, RUN_FORMAT)
        return record

    def write(self, name: str, record: dict[str, Any]) -> None:
        write_json(self.path / name, {"format_version": RUN_FORMAT, **record})

    def config(self) -> ConfigDict:
        """The stored config. Keys that are newer than the run take their defaults."""
        stored = flatten(self.read("config.json"))
        return nest(
            {name: key.check(name, stored.get(name, key.default)) for name, key in KEYS.items()}
        )

    def require_finished(self) -> None:
        if not self.started:
            raise UserError(f"{self.path} is not a run: it has no config.json.")
        if not self.finished:
            raise UserError(
                f"The run in {self.path} has not finished. Repeat its command to resume it."
            )

    def differences(self, config: ConfigDict) -> dict[str, str]:
        """How `config` departs from the run here. Refuses any change but a move of its inputs."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The work directory {self.path} is a file. Choose another --workdir.")
        if not self.started:
            for name in (
                "result.json",
                "metrics.jsonl",
                "checkpoints",
                "probe.json",
                "suite.json",
                "report.html",
            ):
                if (self.path / name).exists():
                    raise UserError(
                        f"{self.path} holds a {name} that belongs to no pib_jax run. "
                        "Choose another --workdir."
                    )
            for name in ("inputs.json", self.split.name):  # A kill may have left our own.
                if (self.path / name).exists():
                    self.read(name)
            return {}
        old, new = flatten(self.config()), defining(config)
        new |= {name: old[name] if name in old["auto"] else "auto" for name in config.auto}
        changes = {k: f"{k} ({old[k]!r} there, {v!r} now)" for k, v in new.items() if old[k] != v}
        if changes.keys() - (LOCATIONS.keys() - set(config.auto)):
            raise self._another_run(list(changes.values()))
        return changes

    def claim(
        self, config: ConfigDict, inputs: dict[str, Any], split: dict[str, Any] | None
    ) -> None:
        """Locks the folder and records the run, unless the folder holds another one."""
        self.lock()
        moved = self.differences(config)
        if self.started:
            known = self.read("inputs.json")
            for what in ("data", "backbone"):
                if known[what]["fingerprint"] != inputs[what]["fingerprint"]:
                    keys = [text for name, text in moved.items() if LOCATIONS[name] == what]
                    raise self._another_run(keys or [f"the {what} itself, which has changed"])
            if any(known["backbone"][name] != inputs["backbone"][name] for name in _PIXELS):
                raise self._another_run(["the backbone's pixel statistics"])
        if split is not None and not self.started:
            write_json(self.split, split)
        if moved or not self.started:
            self.write("inputs.json", inputs)
            self.write("config.json", config.to_dict())  # Last, as it marks the run as started.

    def lock(self) -> None:
        if self._lock is not None:
            return
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.path} (it holds the lock {lock.lock_file}). "
                "Wait for it, or choose another --workdir."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write in {self.path}: {error.strerror}.") from None
        self._lock = lock

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def _another_run(self, changes: list[str]) -> UserError:
        return UserError(
            f"{self.path} holds a run that differs in {'; '.join(changes)}. "
            "Choose another --workdir, or repeat that run's settings."
        )
