"""Writes the tables of docs/results.md and the README, and their plots, from docs/measurements/.

python launch/benchmarks/write_results.py [SUITE ...]

The final runs of any suites that are named first join the rows of study.csv.
"""

import csv
import json
import re
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pib_jax.pages import figures
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.means import paired_difference
from pib_jax.suite.results import Results

ROOT = Path(__file__).resolve().parents[2]
ROWS, PAGES = ROOT / "docs/measurements", (ROOT / "README.md", ROOT / "docs/results.md")
CLASSES = {"eurosat": "EuroSAT", "cifar100": "CIFAR-100", "gtsrb": "Traffic signs"}
CLASSES |= {"dsprites_ori": "dSprites", "elpv": "Solar cells"}
CONTENDERS = {"pib_jax": "pib_jax", "lora_56": "LoRA at 56 px", "lora_112": "LoRA at 112 px"}
TARGETS = {  # The task, its measure, and the decimals to show.
    "leaves": ("Four stresses of coffee leaves", "Mean average precision", 1),
    "severity": ("Their severity, in five grades", "Quadratic kappa", 3),
    "food": ("The weight of food", "Mean absolute error, in grams", 1),
    "cracks": ("Hairline cracks", "Average precision", 1),
}
STUDY_TASKS = {"cifar100": "CIFAR-100", "eurosat": "EuroSAT", "synthetic/count": "Counting shapes"}
ARMS = {"routed": "Routed PIB", "pib": "PIB without gates"}
ARMS |= {"routed_tenth": "Routed, at a tenth", "pib_tenth": "Without gates, at a tenth"}
BACKBONES = {"vit_b16_in21k": "ViT-B/16", "dinov2_s14": "DINOv2-S", "dinov2_b14": "DINOv2-B"}


def read(name: str, **wanted: str) -> list[dict[str, str]]:
    rows = csv.DictReader((ROWS / f"{name}.csv").read_text("utf-8").splitlines())
    return [row for row in rows if wanted.items() <= row.items()]


def mean(name: str, column: str, **wanted: str) -> float:
    return statistics.fmean(float(row[column]) for row in read(name, **wanted))


def table(titles: list[str], rows: Iterable[list[str]], texts: int = 1) -> str:
    """The first `texts` columns are words, and the others numbers."""
    rule = ["---"] * texts + ["---:"] * (len(titles) - texts)
    return "".join(f"| {' | '.join(line)} |\n" for line in (titles, rule, *rows))


def accuracies(contender: str) -> list[float]:
    return [mean("accuracy", "accuracy", task=task, contender=contender) for task in CLASSES]


def classes() -> str:
    rows = []
    for contender, name in CONTENDERS.items():
        scores = accuracies(contender)
        seconds = [float(row["seconds"]) for row in read("accuracy", contender=contender)]
        taken = " to ".join(dict.fromkeys(f"{end(seconds):.0f}" for end in (min, max)))
        rows.append([name, *(f"{s:.1f}" for s in (*scores, statistics.fmean(scores))), taken])
    return table(["", *CLASSES.values(), "Mean", "Seconds"], rows)


def target_row(task: str) -> list[str]:
    *texts, decimals = TARGETS[task]
    scores = (mean("targets", "score", task=task, contender=one) for one in ("pib_jax", "lora"))
    return [*map(str, texts), *(f"{score:.{decimals}f}" for score in scores)]


def targets() -> str:
    return table(["Task", "Score", "pib_jax", "peft's LoRA"], map(target_row, TARGETS), 2)


def headline() -> str:
    ours, *loras = (statistics.fmean(accuracies(contender)) for contender in CONTENDERS)
    rows = [["Five tasks with classes", "Mean accuracy", f"{ours:.1f}", f"{max(loras):.1f}"]]
    rows += map(target_row, ("leaves", "food", "cracks"))
    return table(["Task", "Score", "pib_jax", "peft's LoRA"], rows, 2)


def by_seed(arm: str, tasks: Iterable[str]) -> dict[int, float]:
    """Each seed's mean over these tasks."""
    rows = [row for row in read("study", arm=arm) if row["task"] in tasks]
    seeds = {row["seed"] for row in rows}
    return {
        int(seed): statistics.fmean(float(row["accuracy"]) for row in rows if row["seed"] == seed)
        for seed in seeds
    }


def gap(arm: str, baseline: str, tasks: Iterable[str]) -> str:
    found = paired_difference(by_seed(arm, tasks), by_seed(baseline, tasks))
    assert found and found.interval
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(found.mean, *found.interval).replace("-", "−")


def study() -> str:
    columns = [*([task] for task in STUDY_TASKS), [*STUDY_TASKS]]
    rows = [["VPT", *(f"{statistics.fmean(by_seed('vpt', c).values()):.1f}" for c in columns)]]
    rows += [[name, *(gap(arm, "vpt", c) for c in columns)] for arm, name in ARMS.items()]
    return table(["", *STUDY_TASKS.values(), "Mean"], rows)


def long_study() -> str:
    scores = [f"{mean('study', 'accuracy', arm=arm):.1f}" for arm in ("paper_vpt", "paper_routed")]
    row = ["Measured at 64 px", *scores, gap("paper_routed", "paper_vpt", ["dsprites_ori"])]
    return table(
        ["", "VPT", "Routed PIB", "Difference"],
        [row, ["Published, at 224 px", "47.9", "50.0", "+2.1"]],
    )


def timed_cases() -> list[dict[str, Any]]:
    """Those that have a PyTorch baseline."""
    return [one for one in json.loads((ROWS / "speed.json").read_text())["cases"] if "peers" in one]


def faster_baseline(case: dict[str, Any]) -> dict[str, Any]:
    return max(case["peers"].values(), key=lambda one: one["images_per_second"])


def speed() -> str:
    rows = []
    for case in timed_cases():
        ours, theirs = (one["images_per_second"] for one in (case, faster_baseline(case)))
        model = f"{BACKBONES[case['backbone']]} at {case['image_size']} px, "
        model += "LoRA" if case["recipe"] == "tuned" else f"{case['prompt_length']} prompts"
        least = min(one["peak_memory_mb"] for one in case["peers"].values())
        work = "Training" if case["kind"] == "train" else "Evaluation"
        memory = f"{case['peak_memory_mb']:,} and {least:,}"
        rows.append([model, work, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", memory])
    return table(["Model", "Work", "pib_jax", "PyTorch", "Ratio", "Peak MB"], rows, 2)


def plot_speed() -> bytes:
    cases = [one for one in timed_cases() if (one["recipe"], one["kind"]) == ("paper", "train")]
    with figures.new_figure(6, 2.7) as figure:
        axes = figure.add_subplot(ylabel="Training images per second")
        both = {"pib_jax": cases, "PyTorch": [*map(faster_baseline, cases)]}
        for side, (name, rows) in enumerate(both.items()):
            bars = axes.bar(
                [place + 0.36 * (side - 0.5) for place in range(len(rows))],
                [row["images_per_second"] for row in rows],
                0.34,
                color=(figures.COLOURS[0], figures.GREY)[side],
                label=name,
            )
            axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.set_xticks(range(len(cases)), [f"{one['prompt_length']} prompts" for one in cases])
        axes.margins(y=0.12)
        figure.legend(loc="outside right upper")
        axes.set_title("Routed PIB on ViT-B/16, two CPU cores, bfloat16")
        return figures.render(figure)


TABLES = {one.__name__: one for one in (headline, classes, targets, study, long_study, speed)}


def fill(page: str) -> str:
    """A table lies between `<!-- NAME -->` and `<!-- end -->`."""
    block = re.compile(r"(<!-- (?!end)(\w+) -->\n).*?(?=<!-- end -->)", re.S)
    return block.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n", page)


def add_to_study(suite: Path) -> None:
    rows = {(row["task"], row["arm"], row["seed"]): row["accuracy"] for row in read("study")}
    plan = (folder := SuiteFolder(suite)).plan()
    for trial, result in Results(folder, plan).finished():
        key = trial.cell.task, trial.cell.column.method, str(trial.seed)
        rows[key] = f"{dict(result)[f'{plan.scored_split}_accuracy']:.3f}"
    lines = ["task,arm,seed,accuracy", *(",".join([*key, rows[key]]) for key in sorted(rows))]
    (ROWS / "study.csv").write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        add_to_study(Path(name))
    for path in PAGES:
        path.write_text(fill(path.read_text("utf-8")), "utf-8")
    (ROOT / "docs/figures/speed.png").write_bytes(plot_speed())
