"""Label images with a finished run: one CSV row per image."""

import argparse
import logging
import sys
from contextlib import nullcontext
from pathlib import Path

from pib_jax import outputs
from pib_jax.commands import options
from pib_jax.config.values import Key
from pib_jax.pages.cells import csv_line
from pib_jax.pages.text import excel, spreadsheet

logger = logging.getLogger(__name__)

COLUMNS = ("path", "label", "confidence")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's work directory")
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--output", type=Path, metavar="FILE.csv", help="default: standard output")
    add = parser.add_argument
    add("--top_k", default="3", metavar="K", help="classes per image (default: 3)")
    add("--unsure", metavar="LIMIT", help="add a column that marks confidence below this, 0 to 1")
    add("--per_class", action="store_true", help="add a column with each class's probability")
    add("--excel", action="store_true", help="keep names such as 007 or 1-2 as text in Excel")
    options.add_restore(parser)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from pib_jax.data.images import ImageError
    from pib_jax.evaluation.threshold_text import of_point
    from pib_jax.store.run_folder import RunFolder

    top_k = Key(0, "", least=1).check("--top_k", args.top_k)
    share = Key(0.0, "", least=0, most=1)
    limit = None if args.unsure is None else share.check("--unsure", args.unsure)
    RunFolder(args.run).require_finished()
    paths = options.find_some_images(args.images)
    if args.output:
        outputs.check_file(args.output)

    trained = options.open_run(args.run, args)
    unreadable: list[ImageError] = []
    classes, marks, foreign = trained.classes, bool(trained.predictor.detector), 0
    target, cell = trained.predictor.target, excel if args.excel else spreadsheet
    header = ["path", *target.columns(top_k)]
    if limit is not None:
        header.insert(len(COLUMNS), "unsure")
    header += ["foreign"] * marks
    header += [spreadsheet(f"p({name})") for name in classes if args.per_class]
    if lack := trained.lacks():
        logger.warning("%s", lack)
    if point := trained.predictor.thresholds["operating_point"]:
        logger.info("%s", of_point(point))
    with outputs.text_file(args.output) if args.output else nullcontext(sys.stdout) as file:
        file.write("\ufeff" * args.excel)  # Without the mark, Excel does not read UTF-8.
        file.write(csv_line(header, str))
        rows = trained.predictor.classify(paths, lambda _, error: unreadable.append(error))
        for one in tqdm(rows, total=len(paths), unit="image", leave=False, disable=None):
            chances = one.probabilities
            values = [str(paths[one.number]), *target.cells(chances, one.label, top_k)]
            row = [cell(value) if isinstance(value, str) else f"{value:.6f}" for value in values]
            if limit is not None:
                row.insert(len(COLUMNS), str(chances[one.label] < limit).lower())
            row += [str(one.foreign).lower()] * marks
            row += [f"{p:.6f}" for p in chances] if args.per_class else []
            file.write(csv_line(row, str))
            foreign += bool(one.foreign)
    if args.output:
        logger.info("Wrote %d rows to %s.", len(paths) - len(unreadable), args.output)
    if foreign:
        logger.info("%d image(s) are marked foreign: they are unlike the training images.", foreign)
    options.refuse_unreadable(unreadable, len(paths))
