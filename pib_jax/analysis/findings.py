"""What was measured of each run, and the same arranged by panel, series and seed."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from scipy import stats

from pib_jax.analysis.layers import Measured
from pib_jax.analysis.subjects import History, Subject
from pib_jax.store.headline import MEASURES
from pib_jax.store.result import method_of

BARE = "bare backbone"
THIRDS = ("early", "middle", "late")
_OF_THE_TASK = ("separability", "path_score")  # Their scale follows a task's classes.
_AGAINST_THE_LAST = ("trajectory", "cka")  # In the last block they are 1, whatever was learnt.

Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True)
class Finding:
    subject: Subject
    measured: Measured
    bare: Measured  # The same backbone and images, with nothing trained.
    shown: np.ndarray  # The images behind the maps, as the model saw them.
    shown_classes: list[str]
    robustness: dict[tuple[str, float], float]  # Accuracy by corruption and strength.
    history: History
    windowed: bool


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


@dataclasses.dataclass(frozen=True)
class Panel:
    """The runs on one backbone and one kind of data."""

    name: str
    findings: list[Finding]
    all_series: list[str]  # Of the whole report, so that each keeps its colour.

    @property
    def series(self) -> dict[str, list[Finding]]:
        return grouped(self.findings, lambda finding: finding.subject.series)

    @property
    def tasks(self) -> list[str]:
        return list(grouped(self.findings, lambda finding: finding.subject.task))

    @property
    def measure(self) -> str:
        return self.findings[0].subject.result["headline"]["measure"]

    @property
    def percent_name(self) -> str:
        """Of the findings' `robustness`."""
        names = {
            MEASURES[f.subject.result["headline"]["measure"]].in_percent for f in self.findings
        }
        return names.pop() if len(names) == 1 else "Score"

    def label(self, series: str) -> str:
        return (series in self.series and self.series[series][0].subject.label) or series

    def baseline(self, series: str) -> str:
        """What a series is set against: the suite's choice, or VPT; alone, the bare backbone."""
        subjects = {name: runs[0].subject for name, runs in self.series.items()}
        plain = [name for name, subject in subjects.items() if method_of(subject.result) == "vpt"]
        base = subjects[series].baseline or (plain or list(subjects))[0]
        return base if base in subjects and len(subjects) > 1 else BARE

    def seeds(self, series: str) -> list[int]:
        """None for the bare backbone."""
        return sorted({finding.subject.seed for finding in self.series.get(series, ())})

    def by_seed(
        self, series: str, value: Callable[[Finding], Any], mean: Callable[..., Any] = np.mean
    ) -> np.ndarray:
        """[seeds, ...]: each seed's mean over the tasks."""
        runs = grouped(self.series[series], lambda finding: finding.subject.seed)
        return np.array([mean([value(f) for f in runs[s]], axis=0) for s in self.seeds(series)])

    def is_relative(self, score: str) -> bool:
        """Whether each task's score is divided by its bare backbone's mean over the blocks."""
        return score in _OF_THE_TASK and len(self.tasks) > 1

    def curves(self, score: str) -> dict[str, np.ndarray]:
        """[seeds, blocks] for each series, and then for the bare backbone."""
        relative = self.is_relative(score)
        mean = stats.gmean if relative else np.mean

        def scaled(finding: Finding, measured: Measured) -> np.ndarray:
            return measured.scores[score] / (finding.bare.scores[score].mean() if relative else 1)

        curves = {s: self.by_seed(s, lambda f: scaled(f, f.measured), mean) for s in self.series}
        bare = {finding.subject.task: scaled(finding, finding.bare) for finding in self.findings}
        return curves | {BARE: mean(list(bare.values()), axis=0)[None]}

    def thirds_by_seed(self, score: str) -> dict[str, np.ndarray]:
        """[seeds, 3] for each of those curves."""
        return {name: thirds(curves, score) for name, curves in self.curves(score).items()}

    def thirds(self, score: str) -> dict[str, np.ndarray]:
        return {name: seeds.mean(axis=0) for name, seeds in self.thirds_by_seed(score).items()}

    @property
    def first_task(self) -> dict[str, list[Finding]]:
        """Each series' runs on it."""
        runs = [finding for finding in self.findings if finding.subject.task == self.tasks[0]]
        return grouped(runs, lambda finding: finding.subject.series)


def panels(findings: list[Finding]) -> list[Panel]:
    series = list(grouped(findings, lambda finding: finding.subject.series))
    by_panel = grouped(findings, lambda finding: finding.subject.panel)
    return [Panel(name, members, series) for name, members in by_panel.items()]


def whole_backbones(groups: list[Panel]) -> list[Panel]:
    """A panel of all its tasks, for each backbone that has several panels."""
    by_backbone = grouped(groups, lambda panel: panel.findings[0].subject.backbone)
    return [
        Panel(
            f"{name}, all tasks", [f for part in parts for f in part.findings], parts[0].all_series
        )
        for name, parts in by_backbone.items()
        if name and len(parts) > 1
    ]


def thirds(curves: np.ndarray, score: str = "") -> np.ndarray:
    """[seeds, 3]: the mean over each third of the blocks; NaN where a block's is undefined."""
    depth = curves.shape[1]
    which = (3 * (2 * np.arange(depth) + 1)) // (2 * depth)
    if score in _AGAINST_THE_LAST:
        which[-1] = -1
    parts = (curves[:, which == third] for third in range(3))
    return np.stack([p.mean(axis=1) if p.size else np.full(len(p), np.nan) for p in parts], axis=1)
