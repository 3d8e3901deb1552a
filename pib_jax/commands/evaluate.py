"""Score a finished run, on its own data or on other data.

With `--data`, the main score leaves out the images that the model has seen, their near-copies, and
their groups. A run keeps no pixels, so near-copies are found only while its own images are still in
place. Otherwise only exact copies are, and the score says so.

A run that cross-validated gives its stored predictions for `--split=val`, and for `test` if it has
no test split. `--group` adds a score with one verdict for each group. It takes a pattern, the run's
column of groups, or `own` for the groups that the run found.

In that score, a group is to be caught if any of its images is labelled so, and otherwise it has
their rarest label. A group with an image in another split does not count.
"""

import argparse
import json
from pathlib import Path

from pib_jax.commands import options
from pib_jax.data.reading import COLUMN_KEYS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's work directory")
    add(
        "--split",
        default="test",
        choices=("train", "val", "trainval", "test"),
        help="default: test",
    )
    add("--data", metavar="PATH", help="other labelled images; classes are matched by name")
    add("--root", metavar="DIR", help="where benchmark data lies, if it has moved")
    add("--skip_unreadable", action="store_true", help="leave out broken files of --data")
    add(
        "--present_classes",
        action="store_true",
        help="choose only among the classes that the images have",
    )
    add("--regions", metavar="PATH", help="score the heat maps against a table of boxes, or masks")
    add("--json", action="store_true", help="print the result as JSON")
    add("--report", type=Path, metavar="FILE.html", help="also write a score page")
    options.add_reading(parser, (*COLUMN_KEYS, "group", "exclude"))
    options.add_restore(parser)


def run(args: argparse.Namespace) -> None:
    from pib_jax.data import catalog
    from pib_jax.evaluation.score_text import describe_score
    from pib_jax.store.run_folder import RunFolder

    RunFolder(args.run).require_finished()
    if args.data:
        catalog.locate(args.data, args.root or "")
    more = {"data.root": args.root, "data.skip_unreadable": args.skip_unreadable}
    trained = options.open_run(args.run, args, **more)

    from pib_jax.pipeline.scoring import evaluate

    dataset = trained.dataset_to_score(args.data, None, args.split)
    group = vars(args)["data.group"]
    score = evaluate(
        trained, dataset, args.split, args.report, args.present_classes, group, args.regions
    )
    print(json.dumps(score) if args.json else describe_score(score, trained.predictor.target))
