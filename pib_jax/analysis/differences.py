"""One number for each score and seed, and how surely two series differ in it."""

import numpy as np
from scipy import stats

from pib_jax.analysis.charts import TITLES, title_of
from pib_jax.analysis.findings import Finding, Panel

METHOD = (
    "Intervals are Student's, paired where both methods have the same seeds and otherwise Welch's. "
    "They cover the chance in training alone, and are not corrected for the number of scores. "
    "Trajectory and CKA leave out the last block, where both are 1."
)
_LEAST_SEEDS = 3


def share_kept(finding: Finding, accuracy: float) -> float:
    """In percent of the run's accuracy on the same images, undamaged."""
    clean = finding.robustness["clean", 0]
    return 100 * accuracy / clean if clean else np.nan


def summaries(panel: Panel) -> dict[str, dict[str, np.ndarray]]:
    """By title and series, a value for each seed."""
    found = {
        f"{title_of(panel, score)}, late third": {
            series: thirds[:, 2] for series, thirds in panel.thirds_by_seed(score).items()
        }
        for score in TITLES
    }

    def damaged(finding: Finding) -> float:
        return float(np.mean([v for key, v in finding.robustness.items() if key[0] != "clean"]))

    name = panel.percent_name
    within = name if name.isupper() else name.lower()
    robustness = {
        f"{name} on clean images, %": lambda finding: finding.robustness["clean", 0],
        f"{name} on damaged images, %": damaged,
        f"Share of the clean {within} that is kept, %": lambda f: share_kept(f, damaged(f)),
    }
    for title, value in robustness.items() if panel.findings[0].robustness else ():
        found[title] = {series: panel.by_seed(series, value) for series in panel.series}
    return found


def interval(
    ours: np.ndarray, base: np.ndarray, paired: bool, exact: bool
) -> tuple[float, float] | None:
    """Of the difference in means, at 95%. An `exact` base is one value that has no seed."""
    if min(len(ours), _LEAST_SEEDS if exact else len(base)) < _LEAST_SEEDS:
        return None
    samples = [ours - base] if paired or exact else [ours, base]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    gap, total = float(ours.mean() - base.mean()), variances.sum()
    if not total:
        return gap, gap
    freedom = 1 / (np.square(variances / total) / [len(s) - 1 for s in samples]).sum()
    reach = float(stats.t.isf(0.025, freedom) * total**0.5)
    return gap - reach, gap + reach
