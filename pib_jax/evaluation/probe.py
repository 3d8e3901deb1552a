"""A linear probe: logistic regression on fixed features."""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from pib_jax.data.dataset import Source
from pib_jax.data.pool import one_thread_each
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine, Predictions
from pib_jax.evaluation.scores import Scores, mcnemar
from pib_jax.store.result import Probe, ProbeComparison
from pib_jax.structs import Tree

logger = logging.getLogger(__name__)

USUAL_C = 0.1
SEARCHED_C = (USUAL_C, 1.0, 0.01)  # The first wins a tie.
_WORTH_THREADS = 5_000_000  # With fewer values, BLAS's threads mostly wait for each other.
_ABSENT_BIAS = -10.0  # Below the others, for a class that the training split lacks.


def fit_probe(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    c: float = USUAL_C,
    balanced: bool = False,
) -> Tree:
    """A head's `kernel` and `bias`. `c` is the inverse L2 weight, on standardised features.

    With `balanced`, every class weighs the same, as it does in balanced batches.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    kernel = np.zeros((features.shape[1], classes), np.float32)
    bias = np.full(classes, _ABSENT_BIAS, np.float32)
    present = np.unique(labels)
    bias[present] = 0
    if len(present) > 1:
        mean, spread = features.mean(axis=0), features.std(axis=0)
        spread = np.maximum(spread, 0.1 * spread.mean() + 1e-12)  # Spares near-constant channels.
        threads = one_thread_each() if features.size < _WORTH_THREADS else nullcontext()
        with threads, warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            fit = LogisticRegression(max_iter=300, class_weight="balanced" if balanced else None)
            # scikit-learn 1.10 replaced C with its inverse.
            fit.set_params(**{"alpha": 1 / c} if "alpha" in fit.get_params() else {"C": c})
            fit.fit((features - mean) / spread, labels)
        columns = present[-len(fit.coef_) :]  # Two classes get one row, for the second.
        kernel[:, columns] = (fit.coef_ / spread).T
        bias[columns] = fit.intercept_ - mean @ kernel[:, columns]
    return {"kernel": kernel, "bias": bias}


def choose_probe(
    train: Predictions,
    val: Predictions | None,
    balanced: bool,
    searched: Sequence[float] = SEARCHED_C,
) -> tuple[float, Tree]:
    """The `c` that does best on the validation images, or without any the first; and its head."""
    classes = train.logits.shape[1]
    heads = {
        c: fit_probe(train.features, train.labels, classes, c, balanced)
        for c in (searched if val else searched[:1])
    }
    return max(heads.items(), key=lambda item: _scores(item[1], val).accuracy if val else 0)


def run_probe(
    engine: Engine,
    loading: Loading,
    train: Source,
    val: Source | None,
    test: Source | None,
    balanced: bool,
    testing: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> tuple[Probe, Tree]:
    """The baseline that tuning has to beat, and its head. It is scored on `test`, within
    `testing`, or else on `val`."""
    bare, blank = engine.bare()

    def embed(source: Source, split: str) -> Predictions:
        batches = loading.batches(source, f"Linear probe, {split}", keep=split != "test")
        return bare.predict_all(blank, batches)

    training, validation = embed(train, "train"), None if val is None else embed(val, "val")
    c, head = choose_probe(training, validation, balanced)
    val_scores = _scores(head, validation) if validation else None
    if val_scores:
        logger.info("A linear probe scores %.1f%% on the validation images.", val_scores.accuracy)
    with testing():
        final = val_scores if test is None else _scores(head, embed(test, "test"))
    assert final
    record = Probe(
        c=c,
        val_accuracy=val_scores.accuracy if val_scores else None,
        split="val" if test is None else "test",
        accuracy=final.accuracy,
        balanced_accuracy=final.summary()["balanced_accuracy"],
        wrong=np.flatnonzero(~final.right).tolist(),
    )
    if val_scores:
        record["val_loss"] = val_scores.calibrated_loss
        record["val_wrong"] = np.flatnonzero(~val_scores.right).tolist()
    return record, head


def paired_test(
    tuned: Scores, probe_wrong: list[int], groups: np.ndarray | None
) -> tuple[int, int, float]:
    """`mcnemar` against a probe that missed these images."""
    right = np.ones(len(tuned.labels), bool)
    right[probe_wrong] = False
    return mcnemar(tuned.right, right, groups)


def against_probe(probe: Probe, tuned: Scores) -> ProbeComparison:
    wins, losses, p_value = paired_test(tuned, probe["wrong"], tuned.groups)
    return ProbeComparison(
        c=probe["c"],
        val_accuracy=probe["val_accuracy"],
        split=probe["split"],
        accuracy=probe["accuracy"],
        balanced_accuracy=probe["balanced_accuracy"],
        only_tuned_right=wins,
        only_probe_right=losses,
        p_value=p_value,
    )


def head_logits(head: Tree, features: np.ndarray) -> np.ndarray:
    return features @ head["kernel"] + head["bias"]


def _scores(head: Tree, images: Predictions) -> Scores:
    return Scores(head_logits(head, images.features), images.labels)
