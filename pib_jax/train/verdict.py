"""The score of a run that has trained, and its page."""

import logging
from typing import Any

from pib_jax.data.dataset import Dataset, Source
from pib_jax.train import baseline, loop, scores, summary
from pib_jax.train.feed import eval_loader, with_progress
from pib_jax.train.run_folder import RunFolder

logger = logging.getLogger(__name__)


def score(
    job: loop.Job, dataset: Dataset, outcome: loop.Outcome, keep: bool
) -> tuple[dict[str, Any], scores.Scores | None]:
    """The one time that the test split meets the model. Also returns the headline's scores."""

    def predict(source: Source, label: str) -> scores.Scores:
        loader = eval_loader(job.config, job.engine, source, keep)
        return job.engine.score(outcome.selected, with_progress(loader, label))

    temperature, headline, test = 1.0, None, {}
    if job.val is not None:
        val = outcome.validation or predict(job.val, "Calibration")
        temperature = scores.fit_temperature(val.logits, val.labels)
        headline = val.at(temperature)
    if baseline.judged_on(job, dataset) == "test":
        logger.info("Scoring %d test images.", len(dataset.splits["test"]))
        headline = predict(dataset.splits["test"], "Test").at(temperature)
        test = headline.summary()
    progress = outcome.progress
    return {
        "val_accuracy": progress.selected and progress.selected["val_accuracy"],
        **{
            f"test_{name}": test.get(name) for name in ("accuracy", "interval", "balanced_accuracy")
        },
        "test_images": test.get("images", 0),
        "selected_epoch": progress.selected_epoch,
        "temperature": temperature,
    }, headline


def write_page(
    folder: RunFolder, result: dict[str, Any], headline: scores.Scores, dataset: Dataset, split: str
) -> None:
    from pib_jax.train.score_page import write_score_page

    title, notes = summary.page_text(result, dataset.name, split, own_data=True)
    page = folder.path / "report.html"
    write_score_page(page, title, notes, headline, dataset.classes, dataset.splits[split])
