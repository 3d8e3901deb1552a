"""Measures the data layer: start-up time and peak memory by image count, and images per second.

    python launch/benchmarks/measure_loader.py SCRATCH_FOLDER [--counts 10000 100000]

The images are 500x375 JPEGs, cut from the two photographs that scikit-learn ships. The folders
hold hard links to 500 such files, so they take little disk and are read from the page cache.
Each measurement runs in a new process. `--counts` with no number measures only the host's share
of feeding an accelerator.
"""

import argparse
import io
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from pib_jax.data.catalog import open_dataset
from pib_jax.data.dataset import ArraySource
from pib_jax.data.loading import patches
from pib_jax.data.loading.loader import TrainLoader
from pib_jax.data.loading.transforms import Transform
from pib_jax.inputs import InputSpec

DISTINCT, CLASSES, BATCH, CARDS = 500, 100, 64, 4


def write_photos(folder: Path) -> list[Path]:
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(0)
    paths = [folder / f"{number}.jpg" for number in range(DISTINCT)]
    for number, path in enumerate(paths):
        top, left = rng.integers(50), rng.integers(140)
        cut = photos[number % 2][top : top + 375, left : left + 500]
        Image.fromarray(cut).save(path, quality=90)
    return paths


def link_classes(photos: list[Path], folder: Path, count: int) -> None:
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True)
    for number in range(count):
        (folder / f"{number % CLASSES}/{number}.jpg").hardlink_to(photos[number % DISTINCT])


def loader_for(folder: Path, augment: str, **options: int) -> TrainLoader:
    logging.disable(logging.WARNING)
    train = open_dataset(str(folder)).splits["train"]
    return TrainLoader(
        train,
        Transform(InputSpec(224), augment),
        batch_size=BATCH,
        seed=0,
        balanced=False,
        **options,
    )


def start_up(folder: Path, steps: int) -> str:
    """The time to the first batch, and the peak memory after `steps` batches."""
    start = time.perf_counter()
    batches = loader_for(folder, "crop").batches(0, steps)
    next(batches)
    seconds = time.perf_counter() - start
    for _ in batches:
        pass
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / 1e9 * (1 if sys.platform == "darwin" else 1024)
    return f"first batch after {seconds:.1f} s, peak {gigabytes:.2f} GB after {steps} batches"


def throughput(folder: Path, augment: str, workers: int, steps: int = 10) -> str:
    loader = loader_for(folder, augment, workers=workers, cache_bytes=0)
    start, cpu = time.perf_counter(), time.process_time()
    images = sum(len(batch.label) for batch in loader.batches(0, steps))
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    return f"{images / seconds:.0f} images/s, {images / cpu:.0f} per second of processor time"


def host_seconds(loader: TrainLoader, for_device: bool, steps: int) -> float:
    """Processor time per image, in the median of five turns after one that fills any cache."""

    def turn() -> float:
        start, images = time.process_time(), 0
        if for_device:
            for cuts, labels in loader.cuts(0, steps):
                images += len(patches.pack(cuts, labels, loader.transform, CARDS)[0].table)
        else:
            images = sum(len(batch.label) for batch in loader.batches(0, steps))
        return (time.process_time() - start) / images

    return float(np.median([turn() for _ in range(6)][1:]))


def host_share(photos: list[Path], augment: str, for_device: bool, cached: bool) -> str:
    """Of balanced batches for four cards, up to the moment when they are sent."""
    loader = TrainLoader(
        ArraySource(photos, np.arange(len(photos)) % CLASSES),
        Transform(InputSpec(224), augment),
        batch_size=CARDS * BATCH,
        seed=0,
        balanced=True,
        cache_bytes=cached << 30,
    )
    seconds = host_seconds(loader, for_device, steps=20 if cached and for_device else 2)
    return f"{1 / seconds:,.0f} images per second of processor time"


def python_share(augment: str, cached: bool) -> str:
    """With JPEGs so small that their pixels cost nothing, what is left is Python's own work."""
    Image.new("RGB", (20, 15)).save(file := io.BytesIO(), "JPEG")
    loader = TrainLoader(
        ArraySource([file.getvalue()] * 6000, np.arange(6000) % CLASSES),
        Transform(InputSpec(8), augment),
        batch_size=CARDS * BATCH,
        seed=0,
        balanced=True,
        cache_bytes=cached << 30,
    )
    return (
        f"{host_seconds(loader, True, steps=50 if cached else 5) * 1e6:.0f} microseconds an image"
    )


def in_new_process(function: Callable[..., str], *arguments: object) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path, help="an existing folder; it is left as it was")
    parser.add_argument("--counts", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--steps", type=int, default=150, help="150 fill the 2 GiB pixel cache")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        os.environ["PIB_CACHE_DIR"] = f"{scratch}/cache"
        photos = write_photos(Path(scratch))
        print(f"Mean file size: {np.mean([p.stat().st_size for p in photos]) / 1e3:.0f} kB")
        folders = {count: Path(scratch, str(count)) for count in args.counts}
        for count, folder in folders.items():  # A new link changes a file's stamp, so link first.
            link_classes(photos, folder, count)
        for count, folder in folders.items():
            for run in ("first run", "later runs"):
                print(
                    f"{count:,} images, {run}: {in_new_process(start_up, folder, args.steps)}",
                    flush=True,
                )
        for augment, workers in (("none", 1), ("crop", 1), ("rrc", 1), ("crop", 2)):
            if folders:
                result = in_new_process(throughput, folders[min(folders)], augment, workers)
                print(f"Uncached, {augment}, {workers} worker(s): {result}", flush=True)
        for augment in ("rrc", "crop"):
            for cached in (False, True):
                case = f"{augment}, {'cached' if cached else 'uncached'}"
                for for_device, route in ((False, "by Pillow"), (True, "for a device")):
                    result = in_new_process(host_share, photos, augment, for_device, cached)
                    print(f"{case}, {route}: {result}")
                result = in_new_process(python_share, augment, cached)
                print(f"{case}, Python alone: {result}", flush=True)


if __name__ == "__main__":
    main()
