"""Runs the panel of docs/panel/README.md, and rebuilds that page's table and plot.

python launch/benchmarks/panel.py DATA --minutes 2 --seeds 31 32 33

DATA holds a folder for each task. Each run adds a row to runs.csv, and a row that is there for this
machine is not run again. Without DATA, only the page is rebuilt.
"""

import argparse
import collections
import contextlib
import csv
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from pib_jax.pages import figures

HERE = Path(__file__).resolve().parent
TASKS = {  # The name in the table, and the augmentation that someone who knows the task would give.
    "eurosat": ("EuroSAT", "d4"),
    "cifar100": ("CIFAR-100", "flip"),
    "gtsrb": ("Traffic signs", "none"),
    "dsprites_ori": ("dSprites", "none"),
    "elpv": ("Solar cells", "flip"),
}
NAMES = {"tuned": "pib_jax", "lora": "peft's LoRA", "resnet": "ResNet-18"}
GRIDS = {  # Sizes and rates. The first of each is the guess that serves without a search.
    "lora": ((56, 84, 112), (0.001, 0.003, 0.0003)),
    "resnet": ((112, 64, 160), (0.002, 0.0007)),
}
SEARCH_SEED = 0
# In a process of its own, so that this one holds none of a GPU's memory.
ASK_DEVICE = """from pib_jax.engine.devices import Devices
devices = Devices.choose(1)
print(devices.name, "in", "bfloat16" if devices.fast_bfloat16 else "float32")"""
KEY = ("machine", "task", "contender", "minutes", "seed", "split", "given")
COLUMNS = (*KEY, "chose", "steps", "seconds", "accuracy")

Row = dict[str, str]


def read_rows(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def output_of(*command: object, **environment: str) -> str:
    words = [sys.executable, *map(str, command)]
    done = subprocess.run(words, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode()


def run_ours(task: Path, row: Row) -> dict[str, object]:
    """After `pib check`, as the tutorial has it, but with nothing compiled yet."""
    output_of("-m", "pib_jax.main", "check", task)
    with tempfile.TemporaryDirectory() as scratch:
        run, flags = Path(scratch, "run"), [f"--config.{one}" for one in row["given"].split()]
        output_of(
            *("-m", "pib_jax.main", f"--config=folder:{task}", f"--workdir={run}", *flags),
            *(f"--config.train.minutes={row['minutes']}", f"--config.seed={row['seed']}"),
            JAX_COMPILATION_CACHE_DIR=str(Path(scratch, "compiled")),
        )
        result, config = (json.loads((run / n).read_text()) for n in ("result.json", "config.json"))
    data, probe = config["data"], result["model"]["candidate"] == "probe"
    chose = f"{result['backbone']['name']} size={data['image_size']} "
    chose += f"blocks={config['model']['blocks']} augment={data['augment']} shift={data['shift']}"
    return {
        "chose": chose + " probe" * probe,
        "steps": config["train"]["steps"] * bool(result["epochs"]),
        "seconds": result.get("counted_seconds", ""),
        "accuracy": round(result["test_accuracy"], 2),
    }


def run_peer(task: Path, row: Row) -> dict[str, object]:
    flags = [f"--{one}" for one in row["given"].split()] + ["--test"] * (row["split"] == "test")
    flags += [f"--minutes={row['minutes']}", f"--seed={row['seed']}"]
    printed = output_of(HERE / "panel_peer.py", row["contender"], task, *flags)
    found = json.loads(printed.splitlines()[-1])
    accuracy = round(found[f"{row['split']}_accuracy"], 2)
    return {"steps": found["steps"], "seconds": found["seconds"], "accuracy": accuracy}


def measured(file: Path, task: Path, /, **given: object) -> Row:
    """The row of this run, which is made only if the file lacks it."""
    row, rows = {name: str(value) for name, value in given.items()}, read_rows(file)
    if known := [old for old in rows if all(old[name] == row[name] for name in KEY)]:
        return known[0]
    found = (run_ours if row["contender"] == "tuned" else run_peer)(task, row)
    row |= {name: str(value) for name, value in found.items()}
    with file.open("a", encoding="utf-8", newline="") as opened:
        writer = csv.DictWriter(opened, COLUMNS, lineterminator="\n")
        if not opened.tell():
            writer.writeheader()
        writer.writerow(row)
    print(*row.values(), flush=True)
    return row


def best_point(same: Row, score: Callable[[str], float]) -> str:
    """A peer's best size, and then its best rate at that size. A tie goes to the first guess."""
    sizes, rates = GRIDS[same["contender"]]

    def written(size: int, rate: float) -> str:
        return f"size={size} rate={rate} augment={TASKS[same['task']][1]}"

    size = max(sizes, key=lambda size: score(written(size, rates[0])))
    return max((written(size, rate) for rate in rates), key=score)


def first_guess(same: Row) -> str:
    return best_point(same, lambda _: 0)


def search(file: Path, task: Path, same: Row) -> str:
    """On the validation images. Each point has as long as a final run, which is not counted."""

    def score(given: str) -> float:
        row = measured(file, task, **same, seed=SEARCH_SEED, split="val", given=given)
        return float(row["accuracy"])

    return best_point(same, score)


def names_of(row: Row, rows: list[Row]) -> list[str]:
    """The lines of the table that a test row counts in. A search may end at the first guess."""
    name, given = NAMES[row["contender"]], row["given"]
    if row["contender"] == "tuned":
        return [name + f", `{given}`" * bool(given)]
    alike = (other for other in rows if all(other[key] == row[key] for key in KEY[:4]))
    tried = {one["given"]: float(one["accuracy"]) for one in alike if one["split"] == "val"}
    points = {"first guess": first_guess(row)}
    with contextlib.suppress(KeyError):  # Its search is not finished.
        points["searched"] = best_point(row, tried.__getitem__)
    return [f"{name}, {how}" for how, point in points.items() if point == given]


def run_panel(args: argparse.Namespace) -> None:
    file, machine = args.page / "runs.csv", output_of("-c", ASK_DEVICE).strip()
    for minutes, name, contender in itertools.product(args.minutes, args.tasks, args.contenders):
        task, given = args.data / name, " ".join(args.set)
        same = {"machine": machine, "task": name, "contender": contender, "minutes": f"{minutes:g}"}
        if contender != "tuned":
            given = search(file, task, same) if args.search else first_guess(same)
        for seed in args.seeds:
            measured(file, task, **same, seed=seed, split="test", given=given)


def by_line(rows: list[Row]) -> dict[tuple[str, float, str], list[Row]]:
    """The test rows, by machine, minutes and contender."""
    lines = collections.defaultdict(list)
    for contender in NAMES:
        for row in (row for row in rows if (row["contender"], row["split"]) == (contender, "test")):
            for name in names_of(row, rows):
                lines[row["machine"], float(row["minutes"]), name].append(row)
    return {key: lines[key] for key in sorted(lines, key=lambda key: key[:2])}


def scores(rows: list[Row]) -> dict[str, list[float]]:
    found = {
        task: [float(row["accuracy"]) for row in rows if row["task"] == task] for task in TASKS
    }
    return {task: seeds for task, seeds in found.items() if seeds}


def cells(rows: list[Row]) -> list[str]:
    """The fewest seeds of any task, the tasks' means, their mean, and the range of the times."""
    tasks = scores(rows)
    means = {task: statistics.mean(seeds) for task, seeds in tasks.items()}
    shown = [f"{means[task]:.1f}" if task in means else "" for task in TASKS]
    shown.append(f"{statistics.mean(means.values()):.1f}" if len(means) == len(TASKS) else "")
    seconds = sorted(round(float(row["seconds"])) for row in rows if row["seconds"])
    times = " to ".join(map(str, dict.fromkeys(seconds[:1] + seconds[-1:])))
    return [str(min(map(len, tasks.values()))), *shown, times]


def tables(rows: list[Row]) -> str:
    lines = []
    titles = ["", "Minutes", "Seeds", *(title for title, _ in TASKS.values()), "Mean", "Seconds"]
    for machine, own in itertools.groupby(by_line(rows).items(), lambda item: item[0][0]):
        table = [titles, ["---", *["---:"] * (len(titles) - 1)]]
        table += [[name, f"{minutes:g}", *cells(line)] for (_, minutes, name), line in own]
        lines += [f"On {machine}:", "", *(f"| {' | '.join(row)} |" for row in table), ""]
    return "\n".join(lines)


def fill(page: str, rows: list[Row]) -> str:
    block = re.compile(r"(?<=<!-- panel -->\n).*(?=<!-- end -->)", re.S)
    return block.sub(lambda _: f"\n{tables(rows)}\n", page)


def plot(rows: list[Row]) -> bytes:
    """Accuracy against time for each task, on the machine of the latest row."""
    lines = {
        key[1:]: scores(own) for key, own in by_line(rows).items() if key[0] == rows[-1]["machine"]
    }
    styles = figures.styles(name for _, name in lines)
    with figures.new_figure(10, 2.7) as figure:
        for axes, task in zip(figure.subplots(1, len(TASKS), sharex=True), TASKS, strict=True):
            for name, style in styles.items():
                own = {m: s[task] for (m, n), s in lines.items() if n == name and task in s}
                axes.plot([*own], [*map(statistics.mean, own.values())], **style)
            axes.set(title=TASKS[task][0], xlabel="Minutes", xlim=(0, None))
        figure.axes[0].set(ylabel="Test accuracy (%)")
        figures.legend(figure, styles)
        return figures.render(figure)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, nargs="?")
    add("--minutes", type=float, nargs="+", default=[2])
    add("--seeds", type=int, nargs="+", default=[31, 32, 33])
    add("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    add("--contenders", nargs="+", choices=NAMES, default=[*NAMES])
    add("--search", action=argparse.BooleanOptionalAction, default=True, help="for the peers")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for pib_jax")
    add("--page", type=Path, default=HERE.parents[1] / "docs" / "panel", help="the page's folder")
    args = parser.parse_args(argv)
    if args.data:
        run_panel(args)
    rows, page = read_rows(args.page / "runs.csv"), args.page / "README.md"
    page.write_text(fill(page.read_text("utf-8"), rows), "utf-8")
    (args.page / "time.png").write_bytes(plot(rows))


if __name__ == "__main__":
    main()
