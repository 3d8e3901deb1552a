"""Test accuracy of pib_jax and of peft's LoRA in the same wall time, for docs/results.md.

python launch/benchmarks/measure_accuracy.py DATA docs/measurements/accuracy.csv --seeds 31 32

DATA holds a folder of list files for each task. Each run adds a row to the table, and a run that
has a row is not repeated, so the same command resumes.
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# The augmentation that someone who knows the task would give LoRA.
TASKS = {
    "eurosat": "d4",
    "cifar100": "flip",
    "gtsrb": "none",
    "dsprites_ori": "none",
    "elpv": "flip",
}
CONTENDERS = ("pib_jax", "lora_56", "lora_112")
KEY = ("task", "contender", "minutes", "seed")
COLUMNS = (*KEY, "accuracy", "seconds", "steps", "model")

Row = dict[str, str]


def output_of(*command: object, **environment: str) -> str:
    words = [sys.executable, *map(str, command)]
    done = subprocess.run(words, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode()


def run_ours(task: Path, row: Row) -> dict[str, object]:
    """After `pib check`, as the guides have it, but with nothing compiled yet."""
    output_of("-m", "pib_jax.main", "check", task)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        output_of(
            *("-m", "pib_jax.main", f"--config=folder:{task}", f"--workdir={run}"),
            *(f"--config.train.minutes={row['minutes']}", f"--config.seed={row['seed']}"),
            JAX_COMPILATION_CACHE_DIR=str(Path(scratch, "compiled")),
        )
        result, config = (json.loads((run / n).read_text()) for n in ("result.json", "config.json"))
    model = result["backbone"]["name"], result["image_size"], result["model"]["candidate"]
    return {
        "accuracy": round(result["test_accuracy"], 2),
        "seconds": result["counted_seconds"],
        "steps": config["train"]["steps"] * bool(result["epochs"]),
        "model": "{} {} {}".format(*model) + f" blocks={result.get('blocks', 'all')}",
    }


def run_lora(task: Path, row: Row) -> dict[str, object]:
    size, augment = row["contender"].removeprefix("lora_"), TASKS[row["task"]]
    flags = f"--size={size}", f"--augment={augment}", f"--minutes={row['minutes']}"
    script = Path(__file__).with_name("lora_baseline.py")
    found = json.loads(output_of(script, task, *flags, f"--seed={row['seed']}").splitlines()[-1])
    return found | {"model": f"dinov2_s14 {size} {augment}"}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path)
    add("table", type=Path)
    add("--minutes", default="2")
    add("--seeds", nargs="+", default=["31"])
    add("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    args = parser.parse_args(argv)
    with args.table.open("a+", encoding="utf-8", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        file.seek(0)
        done = {tuple(row[name] for name in KEY) for row in csv.DictReader(file)}
        for key in itertools.product(args.tasks, args.contenders, [args.minutes], args.seeds):
            if key not in done:
                row = dict(zip(KEY, key, strict=True))
                run = run_ours if row["contender"] == "pib_jax" else run_lora
                writer.writerow({**row, **run(args.data / row["task"], row)})


if __name__ == "__main__":
    main()
