"""`pib suggest`: the images to label next, and the tables through which their labels train."""

import contextlib
import logging
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pib_jax import outputs
from pib_jax.analysis import labelling_page, teaching
from pib_jax.config.values import Key
from pib_jax.data.checks.scan import scan
from pib_jax.data.dataset import ArraySource, Dataset, InRange, StoredSource
from pib_jax.data.images import ImageError
from pib_jax.data.readers import labelling
from pib_jax.data.table import SPLITS
from pib_jax.errors import UserError
from pib_jax.evaluation.inference import Classified, Images, OnUnreadable, Predictor, path_of
from pib_jax.pages import text
from pib_jax.pages.cells import printable
from pib_jax.pipeline.restore import TrainedRun

logger = logging.getLogger(__name__)

_OWN_TABLES = (labelling.LABELLED, labelling.HARD_CASES)


class Suggestion(NamedTuple):
    number: int  # The image's place among those given.
    path: str | None  # None for an image in memory.
    guesses: tuple[str, ...]  # The likeliest classes in order; or the prediction, as text, first.
    why: str


def check_request(count: object, output: Path | None, images: Images) -> int:
    """Before any long work. Returns the count as a number."""
    if not len(images):
        raise UserError("There are no images to choose from.")
    if output:
        if not all(map(path_of, images)):
            raise UserError("A table can only name files. Give paths, or leave out `output`.")
        outputs.check(output, labelling.PAGE, labelling.TO_LABEL, *_OWN_TABLES)
        for path in labelling.tables_in(output):
            outputs.check_file(path)  # Its labels would be taken for those of the new images.
    return int(Key(0, "", least=1, most=teaching.MOST_CHOSEN).check("count", count))


def suggest(
    run: TrainedRun, images: Images, count: int, on_unreadable: OnUnreadable
) -> list[Suggestion]:
    numbers = _new_to(run, images, on_unreadable)

    def unreadable(number: int, error: ImageError) -> None:
        on_unreadable(numbers[number], error)

    if not (rows := list(run.predictor.classify([images[n] for n in numbers], unreadable))):
        raise UserError("None of these images is both readable and new to the run.")
    if len(rows) < count:
        logger.warning("Only %d of the images are new, so all of those are suggested.", len(rows))
    features = np.stack([row.features for row in rows])
    known = bank.features if (bank := run.predictor.bank) else features[:0]
    target = run.predictor.target
    chances = target.doubts(np.stack([row.probabilities for row in rows]))
    sizes = np.ones(chances.shape[1])
    if target.has_classes:
        sizes = run.folder.images.class_sizes(len(run.classes))
    chosen = (rows[index] for index in teaching.choose(features, chances, known, sizes, count))
    return [_described(run.predictor, sizes, numbers[row.number], images, row) for row in chosen]


def write(run: TrainedRun, found: Sequence[Suggestion], output: Path) -> str:
    """Returns what to do next. Paths are absolute, since a browser saves the table elsewhere."""
    paths = [str(Path(one.path or "").absolute()) for one in found]
    rows = [[path, "", one.guesses[0], one.why] for path, one in zip(paths, found, strict=True)]
    text.write_csv(output / labelling.TO_LABEL, labelling.COLUMNS, rows)
    for name in _OWN_TABLES:
        outputs.remove(output, name)
    command = ["pib", f"--config=folder:{output}", *_write_labelled(run, output, paths)]
    if pixel_range := run.settings["data.pixel_range"]:
        command.append(f"--config.data.pixel_range={','.join(map(str, pixel_range))}")
    target = run.predictor.target
    if target.measure != "accuracy":
        command.append(f"--config.data.target={target.name}")
    if grades := run.settings["data.grades"]:
        command.append(f"--config.data.grades={','.join(grades)}")
    guesses = [one.guesses for one in found]
    labelling_page.write(output / labelling.PAGE, rows, guesses, target, pixel_range)
    with_old = " and the run's" * (output / labelling.LABELLED).exists()
    return (
        f"Label the {len(found):,} image(s) on {output / labelling.PAGE}, and save its table into "
        f"that folder; or fill in {output / labelling.TO_LABEL}.\n"
        f"Then train on them{with_old}: {shlex.join(command)}"
    )


def _new_to(run: TrainedRun, images: Images, on_unreadable: OnUnreadable) -> list[int]:
    """One of each picture that the run has no label for, in any split."""
    source: StoredSource = ArraySource(images, np.zeros(len(images), int))
    if pixel_range := run.settings["data.pixel_range"]:
        source = InRange(source, pixel_range)
    key = f"suggest|{source.name(0)}|{pixel_range}"
    (facts, errors), split = scan(source, key, run.loading.workers), run.folder.images.split()
    for number, cause in errors.items():
        on_unreadable(number, ImageError(source.name(number), cause))
    labelled = np.isin(facts["digest"], np.union1d(split.seen, split.held_out["content"]))
    if labelled.any():
        logger.info("Passing over %d image(s) that the run has labels for.", labelled.sum())
    usable = _can_be_listed([source.name(number) for number in range(len(source))])
    numbers = np.flatnonzero(~labelled & usable & (facts["width"] > 0))
    return sorted(numbers[np.unique(facts["pixels"][numbers], return_index=True)[1]].tolist())


def _can_be_listed(paths: Sequence[str]) -> np.ndarray:
    """Whether a table's cell gives each path back. It holds UTF-8, in lines that end alike."""
    fits = np.array([printable(path).strip() == path and "\r" not in path for path in paths], bool)
    if not fits.all():
        logger.warning(
            "Leaving out %d file(s) whose names a table cannot hold, such as %a. Rename them.",
            *((~fits).sum(), paths[int(fits.argmin())]),
        )
    return fits


def _described(
    model: Predictor, sizes: np.ndarray, number: int, images: Images, row: Classified
) -> Suggestion:
    why = "is unlike the training images" * bool(row.foreign)
    why = why or model.target.why_ask(row.probabilities, sizes)
    answers, chances = model.answers, model.answers.probabilities(row.probabilities)
    guesses = sorted(chances, key=lambda name: -chances[name])[: labelling_page.MOST_BUTTONS]
    if not model.target.has_classes:
        guesses.insert(0, answers.text(row.label))
    why = why or "stands for a kind of image that has few labels"
    return Suggestion(number, path_of(images[number]), tuple(guesses), why)


def _write_labelled(run: TrainedRun, output: Path, new: Sequence[str]) -> list[str]:
    """The run's own images in their splits, if they are files. Returns the flags that they need."""
    dataset: Dataset | None = None
    with contextlib.suppress(UserError):
        dataset = run.dataset()
    if dataset is None or not all(Path(path).is_file() for path in dataset.table["path"]):
        logger.warning("The run's own images are not at hand as files, so no table lists them.")
        return []
    table = dataset.table[np.isin(dataset.table["base_split"], SPLITS)]
    table = table[_can_be_listed(table["path"].tolist())]
    header = ["path", "label", "split", *["group"] * bool(dataset.group_name)]
    hard = (table["split"] == "train") & (table["fold"] < 0) & bool(dataset.folds)
    for name, some in zip(_OWN_TABLES, (table[~hard], table[hard]), strict=True):
        rows = (
            {"path": str(Path(path).absolute()), "label": label, "split": split, "group": group}
            for label, (path, split, group) in zip(
                dataset.answers(some), some[["path", "base_split", "group"]].tolist(), strict=True
            )
        )
        if len(some):
            text.write_csv(output / name, header, rows)
    pattern = run.settings["data.group"]  # Unlike the column, it finds the new images' groups too.
    fits = dataset.group_name.startswith("match of ") and all(re.search(pattern, p) for p in new)
    return [f"--config.data.group={pattern}"] * fits
