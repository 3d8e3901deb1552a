"""Orbax checkpoints of what was trained.

One checkpoint holds the latest state, the selected weights and the history, so the three can never
disagree. The one before it is deleted only when it is complete. `progress` has the `step`, the
`history` and the `selected_epoch`. `arrays` has the internal `optimiser`, and these float32 weights
under both `selected` and `latest`:

- `head/kernel`, `head/bias`: `[features, classes]` and `[classes]`, without the temperature.
- `prompts/block{i}/tokens`: a block's `[prompts, width]`, counting from 0. Shallow ones are
  `prompts/tokens`.
- `peft/block{i}/{site}_{method}/`: what the method's `init` returned. LoRA has `down`, `[inputs,
  rank]`, and `up`, `[rank, outputs]`. Sites outside the blocks lie directly in `peft`, and shared
  weights in `peft/shared{width}_{method}/`.
- `gates`: a logit for each regularised block.
- `pretrained/`: the backbone's weights, only where they train.
"""

import contextlib
import dataclasses
import shutil
from pathlib import Path
from types import TracebackType
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from pib_jax.errors import RunError, UserError
from pib_jax.quiet import muted
from pib_jax.storage import require_plain_path
from pib_jax.store import seals
from pib_jax.store.migrations import CHECKPOINT_FORMAT, migrate
from pib_jax.structs import TrainState, Tree

_REMEDY = "Copy it again, or train in a new --workdir."


@dataclasses.dataclass
class Progress:
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # A row per epoch.
    selected_epoch: int = 0
    timed_images: int = 0
    timed_seconds: float = 0.0  # In training steps, without compilation or validation.
    # Each reported value, summed over the steps that have no row in `history` yet.
    epoch_totals: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def selected(self) -> dict[str, Any] | None:
        return self.history[self.selected_epoch - 1] if self.selected_epoch else None


class Checkpoints:
    def __init__(self, directory: Path, read_only: bool = False) -> None:
        self._place, self._directory = directory, directory.resolve()
        self._run = seals.run_of(directory)
        require_plain_path(directory, read_only)
        options = (
            ocp.CheckpointManagerOptions(read_only=True, create=False, save_interval_steps=0)
            if read_only
            else ocp.CheckpointManagerOptions(max_to_keep=1)
        )
        # Orbax would do this in a thread that it never waits for, which fails if we stop early.
        if not read_only and jax.process_index() == 0:
            for unfinished in self._directory.glob("*.orbax-checkpoint-tmp*"):
                shutil.rmtree(unfinished, ignore_errors=True)
        with contextlib.ExitStack() as opened:
            opened.enter_context(muted())
            self._manager = ocp.CheckpointManager(self._directory, options=options)
            opened.callback(self._manager.close)  # Waits for a save in the background.
            self._opened = opened.pop_all()

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            self._opened.close()
        except Exception as failure:
            if error is None:
                raise self._save_failed(failure) from None

    @property
    def empty(self) -> bool:
        return self._manager.latest_step() is None

    @property
    def busy(self) -> bool:
        return bool(self._manager.is_saving_in_progress())

    def wait(self) -> None:
        """Returns when the save in the background is complete."""
        try:
            self._manager.wait_until_finished()
        except Exception as failure:
            raise self._save_failed(failure) from None

    def save(self, state: TrainState, selected: Tree, progress: Progress) -> None:
        """Starts a save in the background, and raises if the one before it failed."""
        arrays = jax.device_get(
            {"latest": state.trainable, "selected": selected, "optimiser": named(state.opt_state)}
        )
        step = int(state.step)
        record = {"format_version": CHECKPOINT_FORMAT, "step": step, **dataclasses.asdict(progress)}
        record = seals.sealed(record | {"run": self._run}, _as_numpy(arrays))
        # A step can be saved twice, before and after its validation, and Orbax never overwrites.
        number = step if self.empty else max(step, self._manager.latest_step() + 1)
        items = {"arrays": ocp.args.StandardSave(arrays), "progress": ocp.args.JsonSave(record)}
        try:
            self._manager.save(number, args=ocp.args.Composite(**items), force=True)
        except Exception as failure:  # Orbax and TensorStore raise many kinds for one full disk.
            raise self._save_failed(failure) from None

    def restore(self, like: TrainState) -> tuple[TrainState, Tree, Progress]:
        step, arrays, progress = self._read(resumed=True)
        state = TrainState(
            np.int32(step),
            self._fit(named(arrays["latest"]), like.trainable),
            self._fit(arrays["optimiser"], like.opt_state),
        )
        return state, self._fit(named(arrays["selected"]), like.trainable), progress

    def selected_by_name(self) -> dict[str, np.ndarray]:
        return jax.tree.map(np.asarray, named(self._read()[1]["selected"]))

    def _read(self, resumed: bool = False) -> tuple[int, Tree, Progress]:
        step = self._manager.latest_step()
        if step is None:
            raise UserError(f"{self._directory} holds no checkpoint.")
        items = {"arrays": ocp.args.StandardRestore(), "progress": ocp.args.JsonRestore()}
        path = self._directory / str(step)
        try:
            restored = self._manager.restore(step, args=ocp.args.Composite(**items))
            record, arrays = dict(restored["progress"]), restored["arrays"]
        except Exception as failure:
            raise UserError(
                f"The checkpoint {path} is damaged ({_gist(failure)}). {_REMEDY}"
            ) from None
        record = seals.opened(path, record, _REMEDY, _as_numpy(arrays))
        if resumed:  # A finished run's result names its weights.
            seals.require_own(self._place, record, _REMEDY)
        record = migrate("checkpoint", path, record)
        if unknown := record.keys() - {"format_version", "run", "step", *vars(Progress())}:
            raise UserError(f"The checkpoint {path} is damaged (it has {min(unknown)}). {_REMEDY}")
        progress = Progress(**{name: record[name] for name in record.keys() & vars(Progress())})
        return record["step"], arrays, progress

    def _fit(self, stored: dict[str, Any], like: Tree) -> Tree:
        return fitted(stored, like, self._directory)

    def _save_failed(self, failure: Exception) -> RunError:
        return RunError(
            f"Could not save a checkpoint in {self._directory} ({_gist(failure)}). The one before "
            "it is whole: free some space, and run the same command again."
        )


def fitted(stored: dict[str, Any], like: Tree, source: Path) -> Tree:
    """The named arrays in the structure of `like`, which they must match exactly."""
    wanted = named(like)
    for name in sorted({*stored, *wanted}):
        found, needed = (side[name].shape if name in side else None for side in (stored, wanted))
        if found != needed:
            found, needed = ("nothing" if s is None else f"shape {s}" for s in (found, needed))
            raise UserError(
                f"{source} does not fit its config: for {name} it has {found}, and "
                f"the model takes {needed}."
            )
    return jax.tree.unflatten(jax.tree.structure(like), [np.asarray(stored[n]) for n in wanted])


def named(tree: Tree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def _as_numpy(arrays: Tree) -> seals.Named:
    return {name: np.asarray(leaf) for name, leaf in named(arrays).items()}


def _gist(failure: Exception) -> str:
    return (str(failure) or type(failure).__name__).splitlines()[0][:200]
