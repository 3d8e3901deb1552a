"""Label images with a finished run: one CSV row per image."""

import argparse
import contextlib
import csv
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from pib_jax.commands import options
from pib_jax.errors import UserError
from pib_jax.pages.text import spreadsheet
from pib_jax.storage import atomic_path

logger = logging.getLogger(__name__)

COLUMNS = ("path", "label", "confidence")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's work directory")
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--output", type=Path, metavar="FILE.csv", help="default: standard output")
    options.add_restore(parser)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from pib_jax.data.images import ImageError, find_images
    from pib_jax.train import runtime
    from pib_jax.train.run_folder import RunFolder

    RunFolder(args.run).require_finished()
    paths = list(find_images(args.images))
    if not paths:
        raise UserError(f"There are no images in {', '.join(map(str, args.images))}.")
    if args.output:
        _check_output(args.output)
    runtime.prepare_process()

    from pib_jax.train.inference import classify_files
    from pib_jax.train.restore import restore

    trained = restore(args.run, options.restore_overrides(args))
    unreadable: list[ImageError] = []
    with _open(args.output) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        rows = classify_files(trained, paths, unreadable.append)
        for path, chances in tqdm(rows, total=len(paths), unit="image", leave=False, disable=None):
            label = trained.classes[chances.argmax()]
            writer.writerow([spreadsheet(str(path)), spreadsheet(label), f"{chances.max():.6f}"])
    if args.output:
        logger.info("Wrote %d rows to %s.", len(paths) - len(unreadable), args.output)
    if unreadable:
        listing = "".join(f"\n  {error}" for error in unreadable)
        raise UserError(f"{len(unreadable)} of {len(paths)} files have no row:{listing}")
    return 0


def _check_output(path: Path) -> None:
    """Only an earlier table of predictions is replaced, never a manifest or an image."""
    if path.is_dir():
        raise UserError(f"--output={path} is a folder. Name a file, such as labels.csv.")
    if path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(64)
        if start and not start.startswith(",".join(COLUMNS)):
            raise UserError(
                f"{path} holds something other than predictions. Choose another --output."
            )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"Cannot write {path}: {folder} is not a writable folder.")


@contextlib.contextmanager
def _open(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
    elif path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
    else:
        with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            yield file
