"""Label images, with a CSV row for each image or group.

The columns are `path`, `label` and its calibrated `confidence`; the next likeliest classes as
`label_2`, `confidence_2` and so on; and `foreign`, which is `true` for an image unlike the training
images. For several labels, `label` is a list such as `miner; rust`, and `confidence` is that of the
least sure decision. For a number, `low` and `high` are the ends of its 90% interval. Under a
threshold, `label` need not be the likeliest class.

An unreadable file gets no row, and neither does its group. The other rows are still written, and
the exit status is 2. A name that a spreadsheet would run as a formula gets a leading apostrophe.
With `--excel`, other programs see `007` as `="007"`.

With `--group`, images share a row if the pattern's brackets match the same text. The columns
`group` and `images` then take the place of `path`. The pattern is searched in the path below the
folder that you give, or in a file's own name; if it matches nowhere, from one folder higher.
"""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pib_jax import outputs
from pib_jax.commands import options
from pib_jax.config.values import Key
from pib_jax.errors import UserError
from pib_jax.pages.cells import csv_line, rounded
from pib_jax.pages.text import excel, spreadsheet

if TYPE_CHECKING:
    from pib_jax.evaluation.inference import Predictor

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's work directory")
    parser.add_argument(
        "images", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER", help="the images"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE.csv", help="the table (default: standard output)"
    )
    add = parser.add_argument
    add("--group", metavar="PATTERN", help=r"one row for each group, as with '(part\d+)_'")
    add("--top_k", default="3", metavar="K", help="classes per image (default: 3)")
    add("--unsure", metavar="LIMIT", help="add a column that marks confidence below this, 0 to 1")
    add("--per_class", action="store_true", help="add a column with each class's probability")
    add("--excel", action="store_true", help="keep names such as 007 or 1-2 as text in Excel")
    options.add_restore(parser)


def run(args: argparse.Namespace) -> None:
    from pib_jax.data.images import ImageError
    from pib_jax.evaluation.by_group import of_files
    from pib_jax.evaluation.threshold_text import of_point
    from pib_jax.store.run_folder import RunFolder

    top_k = Key(0, "", least=1).check("--top_k", args.top_k)
    share = Key(0.0, "", least=0, most=1)
    limit = None if args.unsure is None else share.check("--unsure", args.unsure)
    RunFolder(args.run).require_finished()
    paths = options.find_some_images(args.images)
    groups = of_files(args.group, args.images, paths) if args.group else None
    if args.output:
        outputs.check_file(args.output)

    trained = options.open_run(args.run, args)
    unreadable: list[ImageError] = []
    predictor, cell = trained.predictor, excel if args.excel else spreadsheet
    marks, written, foreign, rule = bool(predictor.detector), 0, 0, predictor.answers
    names = [*rule.names] * rule.has_probabilities
    if (limit is not None or args.per_class) and not names:
        raise UserError("--unsure and --per_class need probabilities. Go by `low` and `high`.")
    listed = names if args.per_class or rule.lists_all else []
    header = ["group" if groups else "path", "label", "confidence", *["images"] * bool(groups)]
    header += ["unsure"] * (limit is not None) + rule.columns(top_k) + ["foreign"] * marks
    header += [spreadsheet(f"p({name})") for name in listed]
    if lack := trained.lacks():
        logger.warning("%s", lack)
    thresholds = predictor.thresholds
    if point := thresholds.get("group_point") if groups else thresholds["operating_point"]:
        logger.info("%s", of_point(point))
    with outputs.text_file(args.output) if args.output else nullcontext(sys.stdout) as file:
        file.write("\ufeff" * args.excel)  # Without the mark, Excel does not read UTF-8.
        file.write(csv_line(header, str))
        for name, size, one in _answers(predictor, paths, groups, unreadable):
            values, answer = one.probabilities, one.label
            confidence = rule.confidence(values, answer)
            cells = [rule.text(answer), *rule.more(values, answer, top_k).values()]
            # A number stays a number, even for Excel.
            row: list[Any] = [
                cell(text) if isinstance(text, str) and names else text for text in cells
            ]
            unsure = [] if limit is None else [str(confidence < limit).lower()]
            row[1:1] = [confidence, *[size] * bool(groups), *unsure]
            row += [str(one.foreign).lower()] * marks + (values.tolist() if listed else [])
            file.write(csv_line([cell(name), *map(rounded, row)], str))
            written, foreign = written + 1, foreign + bool(one.foreign)
    if args.output:
        logger.info("Wrote %d rows to %s.", written, args.output)
    if foreign:
        unit = "group(s)" if groups else "image(s)"
        logger.info("%d %s are marked foreign: they are unlike the training images.", foreign, unit)
    if groups and (lost := len(set(groups)) - written):
        logger.warning("%d group(s) have an unreadable image, and so no verdict.", lost)
    options.refuse_unreadable(unreadable, len(paths))


def _answers(
    predictor: "Predictor", paths: list[Path], groups: list[str] | None, unreadable: list[Any]
) -> Iterator[tuple[str, int, Any]]:
    """For each row: its name, its number of images, and its answer."""
    from tqdm import tqdm

    def note(_: int, error: Exception) -> None:
        unreadable.append(error)

    rows = tqdm(
        predictor.classify(paths, note), total=len(paths), unit="image", leave=False, disable=None
    )
    if groups:
        return predictor.combine(rows, groups)
    return ((str(paths[one.number]), 1, one) for one in rows)
