"""Set a threshold for a recall, or the limit for foreign images.

The class to catch becomes the label when its probability reaches the threshold. Otherwise the
likeliest other class does. A foreign image is always caught. A run stores one such operating point,
which `predict`, the Python model and later exports apply. Accuracies elsewhere still go by the
likeliest class.

`--recall` is a promise about new images, which holds with the given confidence (Wilks's tolerance
limit). The validation images or the folds choose the threshold, and a group counts as one image. A
point whose recall is less than 10 points above its false alarms is refused without `--force`.

`--miss_cost` picks the threshold with the least expected cost, by Bayes's rule after Platt's
scaling. It assumes that defects are as common in use as in the images that choose it.

`--group` also fits a threshold to the groups' mean probabilities. Without one, a group is caught if
any of its images is, which keeps the recall and raises more false alarms.

`--foreign` also gives the mark to a run that lacks it, such as a suite's. It needs ten independent
validation images, and 45 to promise 5%.
"""

import argparse
import dataclasses
import json
import logging
from pathlib import Path

from pib_jax.commands import options

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's work directory")
    add("--of", metavar="CLASS", help="the class to catch; alone, it shows what each recall costs")
    add("--all_but", metavar="CLASS", help="catch every class but this")
    add("--recall", metavar="SHARE", help="the share to catch, such as 0.95")
    add("--confidence", default="0.9", help="the chance that the recall holds (default: 0.9)")
    add("--at", metavar="PROBABILITY", help="set the threshold by hand, such as 0.2")
    add("--miss_cost", metavar="COST", help="choose the threshold by cost: that of a miss")
    add("--alarm_cost", metavar="COST", help="the cost of a false alarm (default: 1)")
    add("--calibration", metavar="PATH", help="labelled images to choose on; default: validation")
    add("--group", metavar="PATTERN", help="also set a threshold for groups (default: data.group)")
    add("--force", action="store_true", help="keep a point that is hardly better than guessing")
    add("--clear", action="store_true", help="go back to naming the likeliest class")
    add(
        "--foreign",
        metavar="SHARE",
        help="the largest share of normal images to mark, such as 0.05",
    )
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
    if args.recall or args.at or args.miss_cost:
        logger.info("The run now applies this threshold. An earlier export does not: export again.")
