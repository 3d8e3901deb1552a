"""Several labels, grades, numbers and small flaws: one run of docs/results.md's table.

python launch/benchmarks/measure_targets.py DATA TASK pib_jax|lora --minutes=3 --seed=1

It prints a row of docs/measurements/targets.csv. scikit-learn scores both on every test image.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import lora_baseline
import numpy as np
from PIL import Image

# Each task's source, its one setting, and what someone who knows it would give peft's LoRA.
TASKS = {
    "leaves": ("leaves/stresses.csv", "auto", (70, 140), "d4"),
    "severity": ("leaves/severity.csv", "ordinal", (70, 140), "d4"),
    "food": ("food/weights.csv", "auto", (98, 126), "flip"),
    "cracks": ("cracks", "auto", (280, 112), "d4"),
}


def listed(source: Path, *splits: str) -> tuple[list[Path], np.ndarray]:
    """The images, and a row of numbers for each."""
    if source.is_dir():
        paths = sorted(path for split in splits for path in source.glob(f"{split}/*/*.jpg"))
        return paths, np.array([[path.parent.name == "crack"] for path in paths], float)
    rows = csv.DictReader(source.read_text("utf-8").splitlines())
    chosen = [row for row in rows if row["split"] in splits]
    columns = [name for name in chosen[0] if name not in ("path", "group", "split")]
    values = [[row[name] for name in columns] for row in chosen]
    return [source.parent / row["path"] for row in chosen], np.array(values, float)


def score(task: str, truths: np.ndarray, said: np.ndarray) -> float:
    from sklearn import metrics

    if task == "food":
        return float(metrics.mean_absolute_error(truths, said))
    if task == "severity":
        grades = truths[:, 0], said[:, 0].round().clip(0, truths.max())
        return float(metrics.cohen_kappa_score(*grades, weights="quadratic"))
    return 100 * float(metrics.average_precision_score(truths, said))


def ours(args: argparse.Namespace, scratch: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """After `pib check`, with nothing compiled yet."""
    source, run = args.data / TASKS[args.task][0], scratch / "run"

    def pib(*words: object) -> str:
        command = [sys.executable, "-m", "pib_jax.main", *map(str, words)]
        cold = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(scratch / "compiled")}
        return subprocess.run(command, env=cold, stdout=subprocess.PIPE, check=True).stdout.decode()

    keys = {"train.minutes": args.minutes, "seed": args.seed, "data.target": TASKS[args.task][1]}
    pib("check", source)
    pib(f"--config=folder:{source}", f"--workdir={run}", *(f"--config.{k}={keys[k]}" for k in keys))
    result, (paths, truths) = json.loads((run / "result.json").read_text()), listed(source, "test")
    flags = ["--per_class"] * (args.task != "food")
    rows = [*csv.DictReader(pib("predict", run, *paths, *flags).splitlines())]
    head = "patch head" if "patch_head" in result else result["model"]["candidate"]
    about = {"seconds": result["counted_seconds"], "notes": ""}
    about["model"] = f"{result['backbone']['name']} {result['image_size']} {head}"
    columns = {"leaves": [f"p({name})" for name in result["classes"]], "cracks": ["p(crack)"]}

    def cells(*names: str) -> np.ndarray:
        return np.array([[row[name] for name in names] for row in rows], float)

    if args.task == "food":
        covered = (cells("low") <= truths) & (truths <= cells("high"))
        about["notes"] = f"coverage={100 * covered.mean():.1f}"
    if args.task == "cracks":
        pib("threshold", run, "--of=crack", "--recall=0.9")
        found = json.loads(pib("evaluate", run, f"--regions={source}-boxes.csv", "--json"))
        rates = found["operating_point"] | found["regions"]
        names = "recall", "false_alarms", "peak_inside"
        about["notes"] = " ".join(f"{name}={rates[name]['percent']:.1f}" for name in names)
    return cells(*columns.get(args.task, ["label"])), about


def lora(args: argparse.Namespace, scratch: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """It needs no validation images, so it trains on those too."""
    import torch

    source, _, (height, width), args.augment = TASKS[args.task]

    def load(*splits: str) -> tuple[Any, Any]:
        paths, values = listed(args.data / source, *splits)
        images = np.stack(
            [Image.open(path).convert("RGB").resize((width, height)) for path in paths]
        )
        pixels = (images / np.float32(255) - np.float32(lora_baseline.MEAN)) / np.float32(
            lora_baseline.STD
        )
        return torch.tensor(pixels).permute(0, 3, 1, 2), torch.tensor(values, dtype=torch.float32)

    torch.manual_seed(args.seed)
    (images, labels), numeric = load("train", "val"), args.task in ("food", "severity")
    centre, scale = (labels.mean(), labels.std()) if numeric else (0, 1)
    loss = torch.nn.SmoothL1Loss(beta=0.5) if numeric else torch.nn.BCEWithLogitsLoss()
    model = lora_baseline.build(labels.shape[1], height, width)
    predict, about = lora_baseline.fit(model, images, (labels - centre) / scale, loss, args)
    said = (centre + scale * predict(load("test")[0])).numpy()
    shape = f"dinov2_s14 {height}x{width} {args.augment}"
    return said, {"seconds": about["seconds"], "model": shape, "notes": f"steps={about['steps']}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("contender", choices=("pib_jax", "lora"))
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rate", type=float, default=0.001, help="LoRA's")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        said, about = (lora if args.contender == "lora" else ours)(args, Path(scratch))
    value = score(args.task, listed(args.data / TASKS[args.task][0], "test")[1], said)
    cells = args.task, args.contender, f"{args.minutes:g}", args.seed, f"{value:.3f}"
    print(*cells, about["seconds"], about["model"], about["notes"], sep=",")


if __name__ == "__main__":
    main()
