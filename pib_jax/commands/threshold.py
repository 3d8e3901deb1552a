"""Ask a run for a recall, or set its limit for foreign images; or show both."""

import argparse
import json
from pathlib import Path

from pib_jax.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's work directory")
    add("--recall", metavar="SHARE", help="how many to catch, such as 0.95")
    add("--of", metavar="CLASS", help="the class to catch")
    add("--all_but", metavar="CLASS", help="catch every class but this")
    add("--confidence", default="0.9", help="the chance that the recall holds (default: 0.9)")
    add("--force", action="store_true", help="keep a point that is hardly better than guessing")
    add("--clear", action="store_true", help="go back to naming the likeliest class")
    add("--foreign", metavar="SHARE", help="the most real images to mark foreign, such as 0.05")
    add("--data", metavar="PATH", help="the run's data, if it has moved")
    add("--json", action="store_true", help="print the result as JSON")
    options.add_restore(parser)


def run(args: argparse.Namespace) -> None:
    from pib_jax.evaluation.threshold_text import in_full
    from pib_jax.pipeline import rules
    from pib_jax.store.run_folder import RunFolder

    (folder := RunFolder(args.run)).require_finished()
    wanted = args.recall, args.of, args.all_but, args.confidence, args.foreign, args.clear
    if args.clear or {args.recall, args.of, args.all_but, args.foreign} != {None}:
        from pib_jax.pipeline.thresholds import ThresholdRequest, set_thresholds

        request = ThresholdRequest(*wanted, args.force)
        set_thresholds(options.open_run(args.run, args, sets_thresholds=True), request, args.data)
    else:
        rules.require_present(folder)
    _, thresholds = rules.stored(folder, folder.result()["model"]["sha256"])
    print(json.dumps(thresholds) if args.json else in_full(thresholds))
