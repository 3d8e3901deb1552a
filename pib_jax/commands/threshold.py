"""Show what each recall costs, set a threshold, or set the limit for foreign images."""

import argparse
import dataclasses
import json
from pathlib import Path

from pib_jax.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's work directory")
    add("--of", metavar="CLASS", help="the class to catch; alone, it shows what each recall costs")
    add("--all_but", metavar="CLASS", help="catch every class but this")
    add("--recall", metavar="SHARE", help="how many to catch, such as 0.95")
    add("--confidence", default="0.9", help="the chance that the recall holds (default: 0.9)")
    add("--at", metavar="PROBABILITY", help="or catch from this probability on, such as 0.2")
    add("--miss_cost", metavar="COST", help="or keep the total cost least, if a miss costs this")
    add("--alarm_cost", metavar="COST", help="and a false alarm this (default: 1)")
    add("--calibration", metavar="PATH", help="labelled images to choose on; default: validation")
    add("--group", metavar="PATTERN", help="also for one verdict a group; default: data.group")
    add("--force", action="store_true", help="keep a point that is hardly better than guessing")
    add("--clear", action="store_true", help="go back to naming the likeliest class")
    add("--foreign", metavar="SHARE", help="the most real images to mark foreign, such as 0.05")
    add("--data", metavar="PATH", help="the run's data, if it has moved")
    add("--json", action="store_true", help="print the result as JSON")
    options.add_restore(parser)


def run(args: argparse.Namespace) -> None:
    from pib_jax.data import catalog
    from pib_jax.evaluation.threshold_text import in_full
    from pib_jax.pipeline import rules
    from pib_jax.pipeline.threshold_request import ThresholdRequest
    from pib_jax.store.run_folder import RunFolder

    (folder := RunFolder(args.run)).require_finished()
    flags = (getattr(args, field.name) for field in dataclasses.fields(ThresholdRequest))
    if (request := ThresholdRequest(*flags)).calibration:
        catalog.locate(args.calibration, "")
    if request.asks_anything:
        from pib_jax.pipeline.thresholds import set_thresholds

        set_thresholds(options.open_run(args.run, args, sets_thresholds=True), request, args.data)
    else:
        rules.require_present(folder)
    _, thresholds = rules.stored(folder, folder.result()["model"]["sha256"])
    print(json.dumps(thresholds) if args.json else in_full(thresholds))
