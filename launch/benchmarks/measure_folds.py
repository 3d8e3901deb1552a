"""How often cross-validation's interval and a promised recall hold, for docs/results.md.

python launch/benchmarks/measure_folds.py                # Simulated features, 200 draws of each.
python launch/benchmarks/measure_folds.py CELLS          # A probe on real features.
python launch/benchmarks/measure_folds.py CELLS DRAWS    # Whole runs that tune.

CELLS has the solar cells in VTAB-style lists, and any grade above 0 is a defect. The truth is
what the model of all a draw's images does on many others.
"""

import dataclasses
import functools
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import pib_jax
from pib_jax.data.catalog import open_dataset
from pib_jax.data.cross_validation import USUAL_FOLDS, with_folds
from pib_jax.data.dataset import ArraySource, Dataset
from pib_jax.data.table import FOLDS, new_table
from pib_jax.evaluation import operating_point
from pib_jax.evaluation.out_of_fold import folded_probe, unflattered
from pib_jax.evaluation.probe import SEARCHED_C, best_penalty, head_logits
from pib_jax.targets import Criterion
from pib_jax.targets.classification import Classification

RECALL, CONFIDENCE, DRAWS, WIDTH, REAL_IMAGES = 0.9, 0.9, 200, 64, 300
DEFECTS = operating_point.Positives(0, all_but=True)


class Images(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray


class Outcome(NamedTuple):
    covered: bool
    error: float  # Of the score, in points,
    error_of_best: float  # and of the best candidate's own score.
    recall: float  # At the threshold, on new images.
    false_alarms: float


@dataclasses.dataclass(frozen=True)
class Parts:
    """Photos of a part share `alike` of their noise, and how plain its defect is."""

    sizes: tuple[int, ...]  # The parts of each class, the sound ones first.
    most_photos: int
    alike: float
    signal: float

    def __call__(self, rng: np.random.Generator) -> tuple[Images, Images]:
        return self._draw(rng, 1), self._draw(rng, 50)

    def _draw(self, rng: np.random.Generator, times: int) -> Images:
        kinds = np.repeat(range(len(self.sizes)), np.multiply(self.sizes, times))
        shared = self.alike**0.5 * rng.normal(size=(len(kinds), WIDTH))
        shared[range(len(kinds)), kinds] += (
            self.signal * (kinds > 0) * rng.gamma(6, 1 / 6, len(kinds))
        )
        groups = np.repeat(range(len(kinds)), rng.integers(1, self.most_photos + 1, len(kinds)))
        own = (1 - self.alike) ** 0.5 * rng.normal(size=(len(groups), WIDTH))
        return Images(shared[groups] + own, kinds[groups], groups)


SIMULATED = {
    "120 parts of 1 to 8 photos, 40 defective": Parts((80, 40), 8, 0.6, 3.0),
    "The same, with photos nearly alike": Parts((80, 40), 8, 0.95, 3.0),
    "The same, with four kinds of defect": Parts((80, 16, 10, 8, 6), 8, 0.6, 4.0),
    "230 single photos, 30 defective": Parts((200, 30), 1, 0.0, 3.0),
    "The same, with labels that mean nothing": Parts((200, 30), 1, 0.0, 0.0),
}


def folds_of(images: Images, classes: tuple[str, ...]) -> Dataset:
    names = [str(row) for row in range(len(images.labels))]
    digests = [row.tobytes()[:16] for row in images.features]
    table = new_table(
        names,
        label=images.labels,
        group=images.groups,
        given_group="part",
        digest=digests,
        split="train",
    )
    whole = Dataset(
        "parts", classes, "arrays", ArraySource(names, images.labels), table, is_own=True
    )
    return with_folds(whole, USUAL_FOLDS, 0)


def with_a_probe(known: Images, new: Images) -> Outcome:
    target = Classification(tuple(map(str, range(known.labels.max() + 1))))
    dataset, train = folds_of(known, target.names), (known.features, known.labels)
    rows, fold, balanced = dataset.rows[FOLDS], dataset.table["fold"], Criterion(balanced=True)
    logits = {c: folded_probe(target, train, fold, USUAL_FOLDS, c, True).logits for c in SEARCHED_C}
    probes = {
        c: balanced(target.score(one, rows["label"], rows["group"])) for c, one in logits.items()
    }
    probes = {c: dataclasses.replace(one, folds=USUAL_FOLDS) for c, one in probes.items()}
    best = best_penalty(probes)
    scores = unflattered(
        probes[best], rows["fold"], lambda among: probes[best_penalty(probes, among)]
    )
    scores = scores.at(scores.best_temperature())
    head = target.fit_head(*train, best, True)
    truth = balanced(target.score(head_logits(head, new.features), new.labels)).at(
        scores.temperature
    )
    asked = DEFECTS, RECALL, CONFIDENCE, target.names
    misses = operating_point.check_enough(scores.labels, scores.groups, *asked)
    point = {
        "name": "0",
        "all_but": True,
        "log_odds": operating_point.choose(scores, DEFECTS, misses),
    }
    caught = DEFECTS.among(operating_point.labels_at(truth, point, target.names))
    low, high = scores.interval
    errors = (one.merit - truth.merit for one in (scores, probes[best]))
    return Outcome(low <= truth.merit <= high, *errors, *shares(caught, new.labels))


def shares(caught: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    return float(caught[labels > 0].mean()), float(caught[labels == 0].mean())


def repeated(draw: Callable[[np.random.Generator], tuple[Images, Images]]) -> list[Outcome]:
    return [with_a_probe(*draw(np.random.default_rng([1, seed]))) for seed in range(DRAWS)]


def from_pool(pool: Images, rng: np.random.Generator) -> tuple[Images, Images]:
    """Whole groups, until there are enough images."""
    rank = rng.permutation(pool.groups.max() + 1)[pool.groups]
    drawn = rank <= np.sort(rank)[REAL_IMAGES - 1]
    return Images(*(one[drawn] for one in pool)), Images(*(one[~drawn] for one in pool))


def cells(task: str) -> Images:
    """With their paths in the features' place."""
    table = (table := open_dataset(task).table)[table["split"] != ""]
    return Images(table["path"], np.minimum(table["label"], 1), table["group"])


def embedded(pool: Images) -> Images:
    with tempfile.TemporaryDirectory() as run:
        bare = {"backbone": "dinov2_s14", "image_size": 112, "probe_only": True}
        model = pib_jax.fit([*pool.features[:40]], pool.labels[:40], workdir=run, **bare)
        return pool._replace(features=model.embed([*pool.features]))


def with_tuning(known: Images, new: Images) -> Outcome:
    small = {"backbone": "dinov2_s14", "blocks": 6, "mean_token": True, "image_size": 56}
    plan = {"steps": 150, "augment": "flip", "train": {"probe": False, "report": False}}
    with tempfile.TemporaryDirectory() as run:
        data = [*known.features], known.labels
        model = pib_jax.fit(*data, groups=known.groups, workdir=run, **small, **plan)
        headline, recall = model.result["headline"], model.evaluate([*new.features], new.labels)
        model.threshold(RECALL, all_but=0, force=True)
        caught = np.array(model.predict([*new.features])) != "0"
    (low, high), truth = headline["interval"], recall[headline["measure"]]
    return Outcome(
        low <= truth <= high, headline["value"] - truth, np.nan, *shares(caught, new.labels)
    )


def report(name: str, outcomes: Sequence[Outcome]) -> None:
    covered, error, of_best, recall, alarms = np.array(outcomes, float).T
    print(
        f"{name}, {len(outcomes)} draws: the interval covers {covered.mean():.1%}, and the promise "
        f"holds in {(recall >= RECALL).mean():.1%}. The score is off by {error.mean():+.1f} (the "
        f"best candidate's by {of_best.mean():+.1f}). Mean recall {recall.mean():.1%}, false "
        f"alarms {alarms.mean():.1%}.",
        flush=True,
    )


def main(task: str = "", draws: str = "") -> None:
    if draws:
        pool, outcomes = cells(task), []
        for seed in range(int(draws)):
            outcomes.append(with_tuning(*from_pool(pool, np.random.default_rng(seed))))
            report("Tuning on solar cells", outcomes)
    elif task:
        report(
            "A probe on solar cells", repeated(functools.partial(from_pool, embedded(cells(task))))
        )
    else:
        for name, parts in SIMULATED.items():
            report(name, repeated(parts))


if __name__ == "__main__":
    main(*sys.argv[1:])
