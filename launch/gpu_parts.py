"""The parts of gpu_check.sh, one to a process: `gpu_parts.py PART OUTPUT_FOLDER`.

Each imports what it needs itself, so that a missing package fails only the parts that use it.
"""

import importlib.util
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NoReturn

REHEARSAL = bool(os.environ.get("REHEARSE"))
BACKBONE = os.environ.get("BACKBONE", "dinov2_s14")
SKIPPED = 77  # The exit status that gpu_check.sh knows.
PIB = (sys.executable, "-m", "pib_jax.main")
RANDOM_VIT = """
from pib_jax import extend
from pib_jax.models.backbone import random_backbone
from pib_jax.models.vit import ViTSpec

extend.add_backbone("random", lambda: random_backbone(ViTSpec(128, 2, 2, 512, 14), 224))
"""


def require(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {failure}")


def skip(reason: str) -> NoReturn:
    print(f"Skipped: {reason}")
    sys.exit(SKIPPED)


def pib(*arguments: object) -> None:
    status = subprocess.run([*PIB, *map(str, arguments)], check=False).returncode
    require(status == 0, f"pib {arguments[0]} ended with status {status}.")


def real_weights() -> Path | None:
    from pib_jax.errors import UserError
    from pib_jax.models.weights.locate import locate

    try:
        return locate(BACKBONE, download=False)
    except UserError as error:
        print(f"No real weights: {error} Set BACKBONE to their folder.")
        return None


def tiny_size(weights: Path | None) -> int:
    """Four patches, for a rehearsal."""
    from pib_jax.models.backbone import spec_of

    return 2 * spec_of(str(weights)).architecture.patch if weights else 28


def run_flags(scratch: Path, **settings: object) -> list[str]:
    """For the demo's digits: on real weights at full size, or else on a small random ViT."""
    weights, flags = real_weights(), ["--config=demo"]
    short = {"train.epochs": 4, "train.batch_size": 32, "train.learning_rate": 0.01}
    settings = {"recipe": "paper", "data.augment": "none", **short, **settings}
    if not weights:
        (scratch / "random_vit.py").write_text(RANDOM_VIT)
        flags.append(f"--extension={scratch / 'random_vit.py'}")
    settings |= {"model.backbone": weights or "random", "data.image_size": 224}
    if REHEARSAL:
        settings |= {"data.image_size": tiny_size(weights), "train.layout": "gpu"}
        settings |= {"data.resident": "on", "model.prompt_length": 3}
    return [*flags, *(f"--config.{name}={value}" for name, value in settings.items())]


def speed_flags(batch_size: int) -> list[str]:
    if REHEARSAL:
        weights = real_weights() or skip("a rehearsal of this part needs real weights.")
        small = [f"--image_size={tiny_size(weights)}", "--batch_size=8", "--rounds=1"]
        return ["speed", f"--backbone={weights}", "--train_prompts=3", "--eval_prompts=", *small]
    return ["speed", "--train_prompts=50", f"--batch_size={batch_size}"]


def attention(output: Path, scratch: Path) -> None:
    """cuDNN against float32, from 56 px to ViT-L at 384 px. It needs only JAX and Flax."""
    import jax

    from pib_jax.engine.attention_check import LIMIT, Shape, measure_errors

    device = jax.local_devices()[0]
    print(f"{device.device_kind}, jax {jax.__version__}")
    shapes = [Shape(32, 18, 27, 6, 64), Shape(64, 198, 247, 12, 64), Shape(64, 198, 200, 12, 64)]
    shapes += [Shape(16, 258, 267, 12, 64), Shape(8, 578, 777, 16, 64), Shape(8, 258, 307, 16, 80)]
    found = []
    for shape in shapes[: 1 if REHEARSAL else None]:
        try:
            errors = measure_errors(shape, device, "padded" if REHEARSAL else "cudnn")
        except Exception as error:  # The other shapes may still work.
            errors = {f"failed ({error})": math.inf}
        print(shape, ", ".join(f"{name} {error:.2%}" for name, error in errors.items()))
        found += errors.values()
    require(all(error <= LIMIT for error in found), f"an error is above {LIMIT:.0%}.")


def agreement(output: Path, scratch: Path) -> None:
    pib(*speed_flags(8), "--agreement")


def weights(output: Path, scratch: Path) -> None:
    """On crops of scikit-learn's two photos. Digits leave the exact gradient too sensitive."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    backbone = real_weights() or skip("this part needs them.")
    for label, photo in enumerate(load_sample_images().images):
        (folder := scratch / "train" / str(label)).mkdir(parents=True)
        for top, left in itertools.product((0, 200), (0, 140, 280, 410)):
            crop = Image.fromarray(photo).crop((left, top, left + 224, top + 224))
            crop.save(folder / f"{top}-{left}.png")
    pib(*speed_flags(8), "--agreement", f"--backbone={backbone}", f"--data={scratch}")


def training(output: Path, scratch: Path) -> None:
    """A real run is killed after its first checkpoint, and resumed."""
    run, epochs = scratch / "run", 4 if REHEARSAL else 10
    settings = {"train.epochs": epochs, "train.save_seconds": 0}
    command = ["train", *run_flags(scratch, **settings), f"--workdir={run}"]
    with subprocess.Popen([*PIB, *command]) as process:
        while not any(path.name.isdigit() for path in run.glob("checkpoints/*")):
            require(process.poll() is None, "the run ended without a checkpoint.")
            time.sleep(0.01)
        process.kill()
    print("Killed the run.")
    pib(*command)
    result = json.loads((run / "result.json").read_text())
    (output / "training.json").write_text(json.dumps(result, indent=2))
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    require(result["resumed_from_step"] > 0, "the run started again from its first step.")
    require([row["epoch"] for row in rows] == [*range(1, epochs + 1)], "epochs are missing.")
    require(rows[-1]["task_loss"] < rows[0]["task_loss"], "the loss did not fall.")
    print(f"Resumed from step {result['resumed_from_step']}, {result['attention']} attention.")
    pib("evaluate", run, *(flag for flag in command if flag.startswith("--extension")))


def loader(output: Path, scratch: Path) -> None:
    """The device's random crops against Pillow's, and how many it delivers."""
    import jax
    import numpy as np
    from sklearn.datasets import load_sample_images

    from pib_jax.data.dataset import ArraySource
    from pib_jax.data.loading import patches
    from pib_jax.data.loading.loader import TrainLoader
    from pib_jax.data.loading.transforms import Transform
    from pib_jax.engine.devices import Devices
    from pib_jax.inputs import InputSpec
    from pib_jax.train import crops

    devices, photos = Devices.choose(), [photo[:375, :500] for photo in load_sample_images().images]
    size, batch, steps = (112, 4, 2) if REHEARSAL else (224, 64, 100)
    source = ArraySource(photos * batch * devices.count, np.arange(2 * batch * devices.count) % 2)
    transform = Transform(InputSpec(size), "rrc")
    feed = TrainLoader(source, transform, batch_size=batch * devices.count, seed=0, balanced=False)

    def finished(cuts: Any, labels: Any) -> Any:
        packed, side = patches.pack(cuts, labels, transform, devices.count)
        return crops.make_finish(devices, transform.input, side)(devices.split(packed)).image

    pairs = zip(feed.cuts(0, 2), feed.batches(0, 2), strict=True)
    gaps = [
        np.abs(np.concatenate(finished(*cut), dtype=int) - host.image).max() for cut, host in pairs
    ]
    print(f"The largest difference from Pillow is {max(gaps)} in 255.")
    for _ in range(2):  # The first pass compiles.
        began = time.perf_counter()
        jax.block_until_ready([finished(*cut) for cut in feed.cuts(0, steps)])
    rate = steps * batch * devices.count / (time.perf_counter() - began)
    print(f"{rate:,.0f} images/s from memory to {devices.count} device(s), packed by one thread.")
    require(max(gaps) <= 2, "the device's crops are not Pillow's.")


def suite(output: Path, scratch: Path) -> None:
    """Two methods, their table and their diagnostics."""
    settings = {"train.epochs": 1, "suite.methods": "vpt,pib_routed", "suite.seeds": 0}
    flags = run_flags(scratch, **settings, **{"suite.learning_rates": 0.01})
    pib("suite", *flags, f"--workdir={scratch / 'suite'}")
    extension = (flag for flag in flags if flag.startswith("--extension"))
    pib("diagnose", scratch / "suite", f"--output={scratch / 'look'}", "--images=32", *extension)


def speed(output: Path, scratch: Path) -> None:
    pib(*speed_flags(64), f"--output={output / 'speed.json'}")


def peer(output: Path, scratch: Path) -> None:
    probe = [
        sys.executable,
        "-c",
        "import sys, timm, torch; sys.exit(not torch.cuda.is_available())",
    ]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        skip("there is no PyTorch with CUDA and timm.")
    pib(*speed_flags(64), "--eval_prompts=", "--peer", f"--output={output / 'peer.json'}")


def forecast(output: Path, scratch: Path) -> None:
    """To hold against `speed`."""
    if not importlib.util.find_spec("jax_plugins"):
        skip("JAX's CUDA packages are missing.")
    pib(*speed_flags(64), "--target=h100", f"--output={output / 'forecast.json'}")


if __name__ == "__main__":
    parts = attention, agreement, weights, training, loader, suite, speed, peer, forecast
    known = {part.__name__: part for part in parts}
    require(sys.argv[1] in known, f"the parts are {', '.join(known)}.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            known[sys.argv[1]](Path(sys.argv[2]), Path(folder))
        except ModuleNotFoundError as error:
            sys.exit(f"FAILED: {error}. Install it, or put its wheel in the folder WHEELS.")
