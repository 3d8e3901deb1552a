"""The arithmetic of the tables: means over tasks, paired intervals and outliers."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scipy import stats

from pib_jax.data.benchmarks.tasks import BENCHMARKS, VTAB_GROUPS

_FALSE_MARKS = 0.04  # The most cells of normal scores that get an outlier's mark.
_LEAST_OUTLYING = 3  # Points. A seed that is nearer hardly moves the mean.


class Difference(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # None with a single pair.


def mean_rows(tasks: Sequence[str]) -> dict[str, list[list[str]]]:
    """Each mean that these tasks allow, as the groups of tasks whose means it averages.

    A benchmark's or a group's name is used only where all of its tasks are there.
    """
    groups: dict[str, list[str]] = {}
    for task, group in VTAB_GROUPS.items():
        groups.setdefault(group.capitalize(), []).append(task)
    rows = {name: [group] for name, group in groups.items() if set(group) <= set(tasks)}
    if len(rows) == len(groups):
        rows["Mean of the 3 groups"] = list(groups.values())
    for name, members in BENCHMARKS.items():
        if set(members) < set(tasks):
            rows[f"Mean of {name.upper()}'s {len(members)} tasks"] = [list(members)]
    if len(tasks) > 1:
        rows[f"Mean of the {len(tasks)} tasks"] = [list(tasks)]
    return rows


def mean_of(groups: list[list[str]], scores: Mapping[str, float]) -> float | None:
    """None while a task is missing."""
    if not all(task in scores for group in groups for task in group):
        return None
    return statistics.fmean(statistics.fmean(scores[task] for task in group) for group in groups)


def paired_difference(ours: Mapping[int, float], base: Mapping[int, float]) -> Difference | None:
    """Over the seeds that both have, with Student's 95% interval."""
    gaps = [ours[seed] - base[seed] for seed in ours if seed in base]
    if len(gaps) < 2:
        return Difference(gaps[0], None) if gaps else None
    mean, error = statistics.fmean(gaps), statistics.stdev(gaps) / len(gaps) ** 0.5
    low, high = stats.t.interval(0.95, len(gaps) - 1)
    return Difference(mean, (mean + float(low) * error, mean + float(high) * error))


def outliers(scores: Mapping[int, float]) -> list[int]:
    """Seeds over 3 points from the others' mean that Grubbs's test rejects, in its t form."""
    found, count = [], len(scores)
    for seed, score in scores.items() if count > 2 else ():
        others = [value for other, value in scores.items() if other != seed]
        error = statistics.stdev(others) * (count / (count - 1)) ** 0.5
        limit = stats.t.isf(_FALSE_MARKS / (2 * count), count - 2) * error
        if abs(score - statistics.fmean(others)) > max(_LEAST_OUTLYING, limit):
            found.append(seed)
    return found
