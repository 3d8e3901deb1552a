"""A run's folder: its lock, and the files that say which run it is. Imports no JAX."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np
import safetensors.numpy

from pib_jax.config.build import flatten, nest
from pib_jax.config.extensions import SOURCES, sources_of
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import METHODS, Settings
from pib_jax.errors import UserError
from pib_jax.models.published import BACKBONES
from pib_jax.storage import (
    atomic_path,
    check_format,
    local_path,
    read_json,
    read_record,
    require_utf8,
    write_json,
)
from pib_jax.store.images import RunImages
from pib_jax.store.result import ExtensionRecord, Inputs, Probe, Result
from pib_jax.store.thresholds import FeatureBank, Thresholds

logger = logging.getLogger(__name__)

Record = TypeVar("Record")

RUN_FORMAT = 1
"""Of config.json, inputs.json, metrics.jsonl, probe.json, probe.safetensors, reading.json,
result.json and thresholds.json."""

# These say where something lies. It may move, as long as its fingerprint stays.
LOCATIONS = ("data.source", "data.root", "model.backbone")
_OUTPUTS = (
    "result.json",
    "metrics.jsonl",
    "checkpoints",
    "probe.json",
    "probe.safetensors",
    "suite.json",
    "report.html",
    "features.npz",
    "thresholds.json",
)
_FIT_AGAIN = "Copy it again; or delete it and result.json, and repeat the run's command."


def defining(settings: Settings) -> Settings:
    """The settings that make a run what it is."""
    return {name: value for name, value in settings.items() if not KEYS[name].free}


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = local_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.images = RunImages(self.path)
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

    def write(self, name: str, record: Mapping[str, Any]) -> None:
        write_json(self.path / name, {"format_version": RUN_FORMAT, **record})

    def result(self) -> Result:
        remedy = "Delete it, and repeat the run's command to score the saved weights again."
        return self._read_as(Result, "result.json", remedy)

    def inputs(self) -> Inputs:
        return self._read_as(Inputs, "inputs.json", "Copy it again, or train in a new --workdir.")

    def probe(self) -> Probe | None:
        if not (self.path / "probe.json").is_file():
            return None
        return self._read_as(Probe, "probe.json", "Delete it, and repeat the run's command.")

    def probe_head(self) -> dict[str, np.ndarray] | None:
        if not (path := self.path / "probe.safetensors").is_file():
            return None
        try:
            head = safetensors.numpy.load_file(path)
            return {"kernel": head["kernel"], "bias": head["bias"]}
        except (safetensors.SafetensorError, KeyError):
            raise UserError(f"{path} is damaged. {_FIT_AGAIN}") from None

    def save_probe_head(self, head: dict[str, np.ndarray]) -> None:
        with atomic_path(self.path / "probe.safetensors") as scratch:
            scratch.write_bytes(safetensors.numpy.save(head, {"format_version": str(RUN_FORMAT)}))

    def kept_probe(self) -> dict[str, np.ndarray] | None:
        """The probe's head, if this finished run's model is its probe and not its checkpoint."""
        if "beaten_val_accuracy" not in self.result():
            return None
        if (head := self.probe_head()) is None:
            raise UserError(f"{self.path / 'probe.safetensors'} is missing. {_FIT_AGAIN}")
        return head

    def thresholds(self) -> Thresholds:
        if not (self.path / "thresholds.json").is_file():
            return Thresholds(foreign=None, operating_point=None)
        remedy = "Delete it, and set them again with `pib threshold`."
        stored = self._read_as(Thresholds, "thresholds.json", remedy)
        if (point := stored["operating_point"]) and point["name"] not in self.inputs()["classes"]:
            raise UserError(
                f"{self.path / 'thresholds.json'} names a class of another run. {remedy}"
            )
        return Thresholds(foreign=stored["foreign"], operating_point=point)

    def bank(self) -> FeatureBank | None:
        return FeatureBank.load(self.path / "features.npz")

    def save_thresholds(self, thresholds: Thresholds, bank: FeatureBank | None = None) -> None:
        if bank:
            bank.save(self.path / "features.npz")
        self.write("thresholds.json", thresholds)

    def settings(self) -> Settings:
        """Of config.json. Newer keys take their defaults, and newer limits do not apply."""
        stored = flatten(self.read("config.json"))
        if isinstance(stored.get("loss.weights.pace"), list):  # Of a user's own regulariser.
            del stored["loss.weights.pace"]
        unbounded = {
            name: dataclasses.replace(key, least=-math.inf, most=math.inf)
            if isinstance(stored.get(name), float) or key.free
            else key
            for name, key in KEYS.items()
        }
        try:
            return {k: key.check(k, stored.get(k, key.default)) for k, key in unbounded.items()}
        except UserError as error:
            raise UserError(f"{self.path / 'config.json'}: {error}") from None

    def require_finished(self) -> None:
        if not self.started:
            raise UserError(f"{self.path} is not a run: it has no config.json.")
        if not self.finished:
            raise UserError(
                f"The run in {self.path} has not finished. Repeat its command to resume it."
            )

    def moved_inputs(self, settings: Settings) -> list[str]:
        """The `LOCATIONS` that differ from the run's here. Any other difference is refused.

        A key that `auto` lists may be absent, if the run here also left it to be chosen.
        """
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The work directory {self.path} is a file. Choose another --workdir.")
        if not self.finished:
            require_utf8(self.path)
        if not self.started:
            self._refuse_foreign_files()
            return []
        old, new = self.settings(), defining(settings)
        unchosen = [name for name in settings["auto"] if name not in settings]
        new |= {name: old[name] if name in old["auto"] else "auto" for name in unchosen}
        changed = [name for name, value in new.items() if old[name] != value]
        if any(name not in LOCATIONS or name in unchosen for name in changed):
            raise self.another_run(
                "; ".join(f"{name} ({old[name]!r} there, {new[name]!r} now)" for name in changed)
            )
        return changed

    def claim(self, settings: Settings, inputs: Inputs) -> Inputs:
        """Locks the folder, and records the run or its inputs' new places. Returns the record."""
        self.lock()
        moved = self.moved_inputs(settings)
        if self.started:
            known = self.inputs()
            self._require_same_inputs(known, inputs)
            inputs = {**inputs, "extensions": known.get("extensions", {})}
        else:
            inputs = {**inputs, "extensions": self._copy_extensions(settings)}
        if moved or not self.started:
            self.write("inputs.json", inputs)
            self.write(
                "config.json", nest(settings).to_dict()
            )  # Last: it marks the run as started.
        return inputs

    def warn_of_edited_extensions(self, inputs: Inputs) -> None:
        """Only a warning, since an edit may well leave the run's own part of the file alone."""
        edited = {
            SOURCES[name].path: self.path / record["copy"]
            for name, record in inputs.get("extensions", {}).items()
            if name in SOURCES and SOURCES[name].sha256 != record["sha256"]
        }
        for name in (inputs.get("extensions", {}).keys() - SOURCES.keys()) & {*METHODS, *BACKBONES}:
            copy = self.path / inputs["extensions"][name]["copy"]
            logger.warning(
                "This run has a %s of its own, not ours. Give --extension=%s.", name, copy
            )
        for path, copy in edited.items():
            logger.warning(
                "%s differs from the file that this run was trained with, so its scores may differ "
                "too. The run's own copy is %s. To train with the new code, use a new --workdir.",
                *(path, copy),
            )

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

    def another_run(self, difference: str) -> UserError:
        return UserError(
            f"{self.path} holds a run that differs in {difference}. "
            "Choose another --workdir, or repeat that run's settings."
        )

    def _read_as(self, kind: type[Record], name: str, remedy: str) -> Record:
        return read_record(self.path / name, kind, RUN_FORMAT, remedy)

    def _refuse_foreign_files(self) -> None:
        for name in _OUTPUTS:
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path} holds a {name} that belongs to no pib_jax run. "
                    "Choose another --workdir."
                )
        # A kill may have left our own.
        for name in ("inputs.json", "split.json", "reading.json"):
            if (self.path / name).exists():
                self.read(name)

    def _require_same_inputs(self, known: Inputs, inputs: Inputs) -> None:
        old, new = known["backbone"], inputs["backbone"]
        if known["data"]["fingerprint"] != inputs["data"]["fingerprint"]:
            raise self.another_run("the data itself")
        if old["fingerprint"] != new["fingerprint"]:
            raise self.another_run(f"the weights of model.backbone, which were {old['name']}'s")
        if (old["pixel_mean"], old["pixel_std"]) != (new["pixel_mean"], new["pixel_std"]):
            raise self.another_run("the backbone's pixel statistics")

    def _copy_extensions(self, settings: Settings) -> dict[str, ExtensionRecord]:
        records = {}
        for name, source in sources_of(settings).items():
            copy = f"extensions/{source.sha256[:8]}/{source.path.name}"
            with atomic_path(self.path / copy) as scratch:
                scratch.write_bytes(source.content)
            records[name] = ExtensionRecord(copy=copy, sha256=source.sha256)
        return records
