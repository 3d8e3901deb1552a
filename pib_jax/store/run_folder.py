"""A run's folder: its lock, and the files that say which run it is. Imports no JAX.

- `result.json`: the scores. It is written last, and marks the run as finished.
- `report.html`, `probe.json`: the score page, and the linear probe's scores.
- `config.json`: the value of every key. `auto` lists those that pib_jax chose.
- `inputs.json`: the keys that you gave, the classes, and the fingerprints of the data and the
  backbone.
- `images.parquet`: a row for each image.
- `metrics.jsonl`, `tensorboard/`: a row for each epoch, with `epoch`, `train_loss`, `task_loss`,
  `regulariser_loss`, `path_loss` and `val_accuracy` or `val_score`. The raw `compression` and
  `sufficiency`, and the `gate`, are lists for the blocks in `layers`.
- `checkpoints/NUMBER/`: the Orbax checkpoint of the tuned model.
- `probe.safetensors`, `patches.safetensors`, `start.safetensors`, `parent.safetensors`: the weights
  of the other candidates, where the run has them.
- `folds.safetensors`, `folds/NUMBER/`: cross-validation's predictions, and each fold's weights.
- `features.npz`, `thresholds.json`: the training images' features and paths; and the limit for
  foreign images and the operating point.
- `extensions/`: a copy of each extension file that the run uses.

The files have digests and are tied to their run. One that is damaged, edited, missing or another
run's is refused by name, so do not edit them. To train with other settings, edit a copy of
`config.json` and give it as `--config`. `pib threshold` makes `features.npz` and `thresholds.json`
anew.

The folder may be moved or copied. Data, a backbone or a parent run that has moved with it is found;
otherwise give `--data` or `--backbone`. Orbax misreads some paths, so a folder is refused if its
path is not UTF-8, has a backslash or square brackets, or has a part that ends in `gs:`, `s3:` or
`.__lock`.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import filelock
import numpy as np

from pib_jax.config.build import nest
from pib_jax.config.presets import Settings
from pib_jax.errors import UserError
from pib_jax.storage import (
    local_path,
    moved_along,
    read_json,
    require_plain_path,
    typed,
    write_json,
)
from pib_jax.store import folds, seals, weights
from pib_jax.store.images import RunImages
from pib_jax.store.migrations import RUN_FORMAT, migrate
from pib_jax.store.result import PARENT_FILE, PATCH_FILE, PROBE_FILE, START_FILE, Result, RunInputs
from pib_jax.store.settings import PATHS, defining, of_winner, stored_settings, what_is_learnt
from pib_jax.store.thresholds import FeatureBank, Thresholds

Record = TypeVar("Record")

_REMEDY = "Copy it again, or train in a new --workdir."
_SEALED = ("inputs.json", "thresholds.json")
_DIGESTED = ("images.parquet",)
_OUTPUTS = (
    *("result.json", "metrics.jsonl", "report.html", "suite.json"),
    *("checkpoints", "probe.json", PROBE_FILE, PATCH_FILE, START_FILE, PARENT_FILE),
    *("features.npz", "thresholds.json", folds.FILE, folds.FOLDER),
)


def _identity(record: Mapping[str, Any]) -> dict[str, Any]:
    """Of inputs or of a result."""
    backbone = [record["backbone"][name] for name in ("fingerprint", "pixel_mean", "pixel_std")]
    return {
        "classes": record["classes"],
        "data": record["data"]["fingerprint"],
        "backbone": backbone,
    }


def _parent_weights(settings: Settings) -> str | None:
    """The digest of the model that a run starts from or repeats, if that run is here."""
    path = settings["train.refit_of"] or settings["train.init_from"]
    return (
        RunFolder(path).result()["model"]["sha256"] if path and RunFolder(path).finished else None
    )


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

    def write(self, name: str, record: Mapping[str, Any]) -> None:
        """inputs.json vouches for itself, and for the result."""
        record = {**record, "format_version": RUN_FORMAT}
        if name == "result.json" and "sha256" in (known := self._known()):
            known["result"] = seals.sealed(record)["sha256"]
            self.write("inputs.json", known)
        write_json(self.path / name, seals.sealed(record) if name in _SEALED else record)

    def settings(self) -> Settings:
        """What has moved together with the run is named in its new place."""
        path = self.path / "config.json"
        settings = stored_settings(path)
        known, now = self._known(), what_is_learnt(settings)
        for name, value in known.get("settings", {}).items():
            if now.get(name, value) != value:
                raise UserError(
                    f"{path} is damaged or edited: the run has {name}={value!r}. Put that back. "
                    "For other settings, train in a new --workdir."
                )
        # A refit that did not note its place usually lay beside its source.
        place = known.get("place") or Path(settings["train.refit_of"]).parent / self.path.name
        return settings | {name: moved_along(settings[name], place, self.path) for name in PATHS}

    def model_settings(self) -> Settings:
        return of_winner(self.settings(), self.result())

    def inputs(self) -> RunInputs:
        return self._read("inputs", RunInputs, _REMEDY)

    def result(self) -> Result:
        remedy = "Delete it, and repeat the run's command to score the saved weights again."
        return self._read("result", Result, remedy)

    def model_weights(self) -> seals.Named:
        """Of the candidate that won."""
        model = self.result()["model"]
        path = self.path / Path(model["file"]).name
        if path != self.checkpoints:
            found = weights.load(path)["arrays"]
        elif path.is_dir():
            from pib_jax.store.checkpoints import Checkpoints

            with Checkpoints(path, read_only=True) as checkpoints:
                found = checkpoints.selected_by_name()
        else:
            raise UserError(f"{path} is missing. Copy the whole run folder.")
        finite = all(np.isfinite(array).all() for array in found.values())
        if not finite or model["sha256"] not in (None, seals.digest(found)):
            raise UserError(f"{path} is damaged, or is another run's. {weights.FIT_AGAIN}")
        return found

    def digests(self) -> dict[str, str]:
        """Of the files that never change once they are written."""
        paths = (self.path / name for name in _DIGESTED)
        return {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in paths if p.is_file()}

    def require_same_parent(self) -> None:
        before = self._known().get("parent")
        if before and _parent_weights(self.settings()) not in (None, before):
            raise self.another_run("the run that it starts from, which has been trained anew")

    def require_intact(self, result: Result | None = None) -> None:
        """Checks the files against each other. The weights are checked when they are read."""
        known = self._known()
        digests = known.get("digests", {}) | (result["digests"] if result else {})
        missing = ["inputs.json"] * (self.started and not known)
        missing += [self.images.path.name] * (bool(digests) and not self.images.exist())
        for name in missing:
            raise UserError(f"{self.path / name} is missing. Copy the whole run folder.")
        for name, digest in self.digests().items():
            if digests.get(name, digest) != digest:
                raise UserError(f"{self.path / name} is damaged or edited. Copy it again.")
        if result and known and _identity(result) != _identity(known):
            raise UserError(
                f"result.json and inputs.json in {self.path} differ in the classes, the data or "
                "the backbone, so one is damaged or is another run's. Copy the run again."
            )

    @property
    def lost_thresholds(self) -> bool:
        """Features are only ever saved with thresholds."""
        had = (self.path / "features.npz").is_file() or "has_thresholds" in self._known()
        return had and not (self.path / "thresholds.json").is_file()

    def thresholds(self) -> Thresholds:
        if not (self.path / "thresholds.json").is_file():
            return Thresholds(foreign=None, operating_point=None)
        remedy = "Delete it, and set them again with `pib threshold`."
        stored = self._read("thresholds", Thresholds, remedy)
        if (point := stored["operating_point"]) and point["name"] not in self.inputs()["classes"]:
            raise UserError(
                f"{self.path / 'thresholds.json'} names a class of another run. {remedy}"
            )
        return cast(
            Thresholds, {k: v for k, v in stored.items() if k in Thresholds.__annotations__}
        )

    def bank(self) -> FeatureBank | None:
        return FeatureBank.load(self.path / "features.npz")

    def save_thresholds(self, thresholds: Thresholds, bank: FeatureBank | None = None) -> None:
        if bank:
            bank.save(self.path / "features.npz")
        self.write("thresholds.json", thresholds)
        if "sha256" in (known := self._known()) and "has_thresholds" not in known:
            self.write("inputs.json", known | {"has_thresholds": True})

    def require_finished(self) -> None:
        if not self.started:
            raise UserError(f"{self.path} is not a run: it has no config.json.")
        if not self.finished:
            raise UserError(
                f"The run in {self.path} has not finished. Repeat its command to resume it."
            )

    def require_usable(self) -> None:
        """Refuses a path where no run can be written, or one would overwrite someone's files."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The work directory {self.path} is a file. Choose another --workdir.")
        if not self.finished:
            require_plain_path(self.path)
        if self.started:
            return
        for name in _OUTPUTS:
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path} holds a {name} that belongs to no pib_jax run. "
                    "Choose another --workdir."
                )
        if (inputs := self.path / "inputs.json").exists():  # A kill may have left our own.
            migrate("inputs", inputs, read_json(inputs))

    def record(self, settings: Settings, inputs: RunInputs) -> None:
        """A new run, or the new places of a stored run's data and backbone."""
        known = self._known() if self.started else {}
        kept = known.keys() & {"run", "result", "parent", "has_thresholds"}
        about = {name: known[name] for name in kept}
        if not self.started:
            about["run"] = seals.sealed(defining(settings) | _identity(inputs))["sha256"][:16]
            about["parent"] = _parent_weights(settings)
        about |= {"place": os.path.normpath(self.path.absolute()), "digests": self.digests()}
        self.write("inputs.json", {**inputs, **about, "settings": what_is_learnt(settings)})
        self.write("config.json", nest(settings).to_dict())  # Last: it marks the run as started.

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

    def _read(self, name: str, kind: type[Record], remedy: str) -> Record:
        path = self.path / f"{name}.json"
        record = typed(path, migrate(name, path, read_json(path)), kind, remedy)
        seal = {"sha256": one} if name == "result" and (one := self._known().get("result")) else {}
        seals.opened(path, read_json(path) | seal, remedy)
        return record

    def _known(self) -> dict[str, Any]:
        """inputs.json, with what `record` adds to it."""
        return {**self.inputs()} if (self.path / "inputs.json").exists() else {}
