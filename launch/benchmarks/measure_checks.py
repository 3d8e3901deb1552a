"""Measures `pib check --deep` on the last test images of a list folder.

copies: the share of planted near-copies that is found, and of other images that is flagged.
flips:  the share of flipped labels in the top tenth of the suspects.
cost:   the time and memory, with turned and mirrored images to make up the count.
"""

import argparse
import collections
import csv
import resource
import runpy
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pib_jax.engine import runtime
from pib_jax.main import main

KINDS = runpy.run_path(str(Path(__file__).parents[2] / "tests/data/shots.py"))["KINDS"]
PLANTED, FLIPPED = 400, 0.05


def write(lists: Path, photos: Path, trial: str, count: int) -> None:
    """A copy's name is that of its original, with `-copy`."""
    rows = [line.split() for line in (lists / "test.txt").read_text().splitlines()][::-1]
    classes, rng = 1 + max(int(label) for _, label in rows), np.random.default_rng(2026)
    for number in range(count):
        turn, row = divmod(number, len(rows))
        image, label = Image.open(lists / rows[row][0]).convert("RGB"), int(rows[row][1])
        if trial == "flips" and number < FLIPPED * count:
            label = (label + int(rng.integers(1, classes))) % classes
        (folder := photos / str(label)).mkdir(parents=True, exist_ok=True)
        image = image.transpose(Image.Transpose(turn - 1)) if turn else image
        image.save(folder / f"{number}.png")
        if trial == "copies" and number < PLANTED:
            KINDS[number % len(KINDS)](image, rng).save(folder / f"{number}-copy.png")


def read(path: Path, column: str) -> dict[str, str]:
    with path.open(encoding="utf-8-sig") as file:
        return {Path(row["path"]).stem: row[column] for row in csv.DictReader(file)}


def timed_check(photos: Path, output: Path) -> tuple[float, float]:
    """The seconds of the whole command, and of its embedding."""
    start, seconds = time.perf_counter(), []
    runtime.prepare_process()
    from pib_jax.analysis.audit import Embedder

    def embed(*arguments: Any, untimed: Any = Embedder.__call__) -> np.ndarray:
        before, features = time.perf_counter(), untimed(*arguments)
        seconds.append(time.perf_counter() - before)
        return features

    Embedder.__call__ = embed  # type: ignore[method-assign,assignment]
    main(["check", str(photos), "--deep", f"--output={output}"])
    return time.perf_counter() - start, seconds[0]


def measure(lists: Path, trial: str, count: int, folder: Path) -> None:
    write(lists, folder / "photos", trial, count)
    whole, embedding = timed_check(folder / "photos", folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{whole:.0f} s, of which embedding {embedding:.0f} s; peak memory {peak:,} MB")
    if trial == "copies":
        group = collections.defaultdict(str, read(folder / "duplicates.csv", "group"))
        found = [group[f"{n}"] == group[f"{n}-copy"] != "" for n in range(PLANTED)]
        flagged = [group[f"{n}"] != "" for n in range(PLANTED, count)]
        print(f"Found {np.mean(found):.1%}; flagged {np.mean(flagged):.1%} of the others")
    if trial == "flips":
        top = list(read(folder / "suspects.csv", "suggested"))[: count // 10]
        found = [int(name) < FLIPPED * count for name in top]
        print(f"{sum(found)} of {FLIPPED * count:.0f} flipped labels are in the top tenth")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("lists", type=Path)
    parser.add_argument("trial", choices=["copies", "flips", "cost"])
    parser.add_argument("count", type=int)
    parser.add_argument("--keep", type=Path, help="a new folder for the images and the report")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(args.lists, args.trial, args.count, args.keep or Path(scratch))
