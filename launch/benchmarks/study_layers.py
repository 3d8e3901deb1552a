"""Rebuilds the layer table and plot of docs/study/README.md from the rows beside it.

python launch/benchmarks/study_layers.py [DIAGNOSIS ...]

A diagnosis is the output of `pib diagnose` for a suite of `study:long`. Its rows join the others.
"""

import argparse
import csv
import math
import re
import statistics
from pathlib import Path

import numpy as np
from study_tables import LEAST_SEEDS, STUDY, markdown_table

from pib_jax.analysis import charts
from pib_jax.analysis.findings import THIRDS, grouped, thirds
from pib_jax.pages import figures
from pib_jax.suite.means import paired_difference

TITLES = charts.TITLES | {"redundancy": "Redundancy, millionths"}
METHODS = {"paper_vpt": "vpt", "paper_routed": "pib_routed"}
"""By arm, with the baseline first."""
COLUMNS = {
    "layers.csv": ["arm", "seed", "layer", *TITLES],
    "robustness.csv": ["arm", "seed", "corruption", "strength", "accuracy"],
}
CLAIMED = [
    ("redundancy", "late"),
    ("separability", "late"),
    ("ncm_accuracy", "late"),
    ("path_score", "late"),
    ("trajectory", "middle"),
    ("trajectory", "late"),
    ("attention_entropy", "middle"),
    ("attention_entropy", "late"),
]
BLOCK = re.compile(r"(?<=<!-- layers -->\n).*?(?=<!-- end -->)", re.DOTALL)

Row = dict[str, str]
Runs = dict[tuple[str, int], list[Row]]
"""The rows of each arm and seed."""


def read(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def by_run(rows: list[Row]) -> Runs:
    return grouped(rows, lambda row: (row["arm"], int(row["seed"])))


def collect(diagnosis: Path, name: str) -> Runs:
    """One of its tables. Only `layers.csv` says which arm and seed a run is."""
    runs = {
        row["run"]: {"arm": row["method"], "seed": row["seed"]}
        for row in read(diagnosis / "layers.csv")
    }
    if others := {run["arm"] for run in runs.values()} - set(METHODS):
        raise SystemExit(f"{diagnosis} has {min(others)}, which is no arm of study:long.")
    return by_run([row | runs[row["run"]] for row in read(diagnosis / name)])


def curves(layers: Runs, score: str) -> dict[tuple[str, int], np.ndarray]:
    scale = 1e6 if score == "redundancy" else 1
    return {run: scale * np.array([float(r[score]) for r in rows]) for run, rows in layers.items()}


def compare(title: str, values: dict[tuple[str, int], float]) -> list[str]:
    base, ours = ({s: v for (a, s), v in values.items() if a == arm} for arm in METHODS)
    seeds = base.keys() & ours.keys()
    if not (gap := paired_difference(ours, base)):
        return [title, "Not run", "", "", ""]
    means = [statistics.fmean(arm[seed] for seed in seeds) for arm in (base, ours)]
    places = max(2 - math.floor(math.log10(max(map(abs, means)))), 0)  # Three digits of the larger.
    difference = f"{gap.mean:+.{places}f}"
    if gap.interval and len(seeds) >= LEAST_SEEDS:
        difference += " ({:+.{p}f} to {:+.{p}f})".format(*gap.interval, p=places)
    cells = [*(f"{mean:.{places}f}" for mean in means), difference]
    higher = f"{sum(ours[seed] > base[seed] for seed in seeds)} of {len(seeds)}"
    return [title, *(cell.replace("-", "−") for cell in cells), higher]


def fill(page: str, layers: Runs, robustness: Runs) -> str:
    lines = [["Score", *(f"`{arm}`" for arm in METHODS), "Difference", "Seeds where PIB is higher"]]
    lines.append(["---", *["---:"] * 4])
    for score, third in CLAIMED:
        means = {
            run: float(thirds(curve[None], score)[0, THIRDS.index(third)])
            for run, curve in curves(layers, score).items()
        }
        lines.append(compare(f"{TITLES[score]} ({third} third)", means))
    damaged = {
        run: statistics.fmean(float(r["accuracy"]) for r in rows if r["corruption"] != "clean")
        for run, rows in robustness.items()
    }
    lines.append(compare("Accuracy on damaged images, %", damaged))
    return BLOCK.sub(f"\n{markdown_table(lines)}\n", page)


def plot(layers: Runs) -> bytes:
    """Each score against depth, with a line for each run."""
    styles = dict(zip(METHODS, figures.styles(METHODS.values()).values(), strict=True))
    with figures.new_figure(11.5, 5.4) as figure:
        for axes, score in zip(figure.subplots(2, 4).flat, TITLES, strict=True):
            for (arm, _), curve in curves(layers, score).items():
                axes.plot(range(1, len(curve) + 1), curve, linewidth=0.8, alpha=0.8, **styles[arm])
            axes.set(title=TITLES[score], xlabel="Block", xticks=(1, 4, 8, 12))
        figures.legend(figure, styles)
        return figures.render(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("diagnoses", nargs="*", type=Path, metavar="DIAGNOSIS")
    diagnoses = parser.parse_args().diagnoses
    tables = {name: by_run(read(STUDY / name)) for name in COLUMNS}
    for diagnosis in diagnoses:
        for name, runs in tables.items():
            runs.update(collect(diagnosis, name))
    for name, runs in tables.items():
        with (STUDY / name).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS[name], extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(row for run in sorted(runs) for row in runs[run])
    layers, robustness = tables.values()
    page = STUDY / "README.md"
    page.write_text(fill(page.read_text("utf-8"), layers, robustness), "utf-8")
    (STUDY / "layers.png").write_bytes(plot(layers))


if __name__ == "__main__":
    main()
