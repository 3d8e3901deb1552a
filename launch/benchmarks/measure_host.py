"""The processor time that the training loop's own thread takes for a step.

python launch/benchmarks/measure_host.py DEVICES [--config.KEY=VALUE ...]

A card that needs less than this waits for its host. The model has DINOv2's twelve blocks, and so
all of its arrays, but is narrow enough for virtual devices on a CPU.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time

STEPS, EPOCHS, BATCH, SIDE = 100, 4, 64, 14


def milliseconds(settings: dict[str, str]) -> float:
    """The median over the epochs after the first, with the work that ends each."""
    import numpy as np

    import pib_jax
    from pib_jax.models.backbone import random_backbone
    from pib_jax.models.vit import ViTSpec
    from pib_jax.registry import CUSTOM_BACKBONES

    narrow = random_backbone(ViTSpec(16, 12, 2, 64, SIDE, layer_scale=True), SIDE)
    CUSTOM_BACKBONES["narrow"] = lambda: narrow
    images = np.random.default_rng(0).integers(0, 256, (STEPS * BATCH, SIDE, SIDE, 3), np.uint8)
    given = {"auto": (), "model.backbone": "narrow", "data.image_size": SIDE, "data.augment": "d4"}
    given |= {"data.val_fraction": 0, "data.test_fraction": 0, "data.near_copies": False}
    given |= {"data.resident": "on", "train.batch_size": BATCH, "train.epochs": EPOCHS}
    given |= {"train.feature_bank": 0, "data.balanced": False, **settings}
    marks = []
    with tempfile.TemporaryDirectory() as scratch:
        pib_jax.fit(
            (images, np.arange(len(images)) % 10),
            workdir=f"{scratch}/run",
            callback=lambda _: marks.append(time.thread_time()),
            **given,
        )
    return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(marks)) / STEPS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices")
    args, flags = parser.parse_known_args()
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": args.devices}
    settings = dict(flag.removeprefix("--config.").split("=", 1) for flag in flags)
    print(f"{milliseconds(settings):.2f} ms a step")
