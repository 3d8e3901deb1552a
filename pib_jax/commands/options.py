"""Flags that several commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pib_jax.config.keys import KEYS, check_setting
from pib_jax.engine import runtime
from pib_jax.errors import UserError

if TYPE_CHECKING:
    from pib_jax.pipeline.restore import TrainedRun


def add_config(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """`--config`; the `--config.KEY=VALUE` flags then arrive as `args.overrides`."""
    parser.add_argument(
        "--config",
        required=required,
        metavar="FILE[:ARG]",
        help="a config file, or a bundled one such as demo, folder:PATH or vtab:TASK. "
        "--config.KEY=VALUE then sets any key that `pib keys` lists",
    )
    parser.set_defaults(overrides=[])


def add_reading(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    """For these keys under `data`, as `--label_column` or `--config.data.label_column`."""
    for name in names:
        key = f"data.{name}"
        about = KEYS[key].help
        parser.add_argument(
            f"--{name}", dest=key, metavar="VALUE", help=about[0].lower() + about[1:]
        )
        parser.add_argument(f"--{key}", f"--config.{key}", dest=key, help=argparse.SUPPRESS)


def reading_settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(args).items() if name.startswith("data.")}
    return {name: check_setting(name, value) for name, value in given.items() if value is not None}


def add_restore(parser: argparse.ArgumentParser) -> None:
    """The flags of a command that opens a finished run."""
    parser.add_argument("--backbone", metavar="PATH", help="the run's backbone, if it has moved")
    parser.add_argument(
        "--precision",
        choices=KEYS["train.precision"].choices,
        help="the precision to compute in (default: the run's own)",
    )


def find_some_images(paths: Sequence[Path]) -> list[Path]:
    from pib_jax.data.readers.tree import find_images

    if not (found := list(find_images(paths))):
        raise UserError(f"There are no images in {', '.join(map(str, paths))}.")
    return found


def refuse_unreadable(errors: Sequence[Exception], files: int) -> None:
    """After the other files have been done."""
    if errors:
        listing = "".join(f"\n  {error}" for error in errors)
        raise UserError(f"{len(errors)} of {files} files have no row:{listing}")


def open_run(
    path: Path,
    args: argparse.Namespace,
    cache: bool = True,
    sets_thresholds: bool = False,
    **more: Any,
) -> "TrainedRun":
    """A finished run on this machine's devices, as the flags of `add_restore` ask.

    JAX is imported only here, so check all that you can before.
    """
    runtime.prepare_process(cache=cache)

    from pib_jax.pipeline.restore import restore

    given = {"model.backbone": args.backbone, "train.precision": vars(args).get("precision")}
    given = {name: value for name, value in (given | more).items() if value}
    return restore(path, given | reading_settings(args), sets_thresholds, args.command == "predict")
