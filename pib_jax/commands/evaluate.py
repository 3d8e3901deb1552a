"""Score a finished run, on its own data or on other data."""

import argparse
import json
from pathlib import Path

from pib_jax.commands import options
from pib_jax.data.reading import COLUMN_KEYS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's work directory")
    parser.add_argument("--split", default="test", choices=("train", "val", "trainval", "test"))
    parser.add_argument("--data", metavar="PATH", help="other data; classes are matched by name")
    parser.add_argument("--root", metavar="DIR", help="data.root, if benchmark data has moved")
    parser.add_argument(
        "--skip_unreadable", action="store_true", help="leave out broken files of --data"
    )
    parser.add_argument(
        "--present_classes",
        action="store_true",
        help="choose only among the classes that the images have",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write a score page")
    options.add_reading(parser, (*COLUMN_KEYS, "group", "exclude"))
    options.add_restore(parser)


def run(args: argparse.Namespace) -> int:
    from pib_jax.data import catalog
    from pib_jax.store.run_folder import RunFolder

    RunFolder(args.run).require_finished()
    if args.data:
        catalog.locate(args.data, args.root or "")

    from pib_jax.evaluation.summary import over_groups
    from pib_jax.evaluation.threshold_text import of_cost
    from pib_jax.targets.rates import show

    more = {"data.root": args.root, "data.skip_unreadable": args.skip_unreadable}
    trained = options.open_run(args.run, args, **more)
    score = trained.evaluate(
        trained.dataset(args.data), args.split, args.report, args.present_classes
    )
    if args.json:
        print(json.dumps(score))
    else:
        print(
            "Accuracy {accuracy:.2f}% on {images} {split} images of {data} (95% interval "
            "{interval[0]:.1f} to {interval[1]:.1f}{0}); balanced {balanced_accuracy:.2f}%".format(
                over_groups(score["groups"], score["images"]), **score
            )
        )
        if "operating_point" in score:
            print(f"At the operating point: {of_cost(score['operating_point'])}")
        if "foreign" in score:
            print(f"Marked foreign: {show(score['foreign'])}")
    return 0
