"""Show why images got their labels: heat maps, and the nearest training images.

It writes `explanations.html`, `explanations.csv` and `heat_maps/`, for up to 500 images. A map is
no finer than a patch. It is scaled to its own peak, so it is bright somewhere even for a class that
is absent. For several labels it shows the likeliest one, and for a number the evidence for a higher
value.
"""

import argparse
import logging
from pathlib import Path

from pib_jax.commands import options
from pib_jax.config.values import Key

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's work directory")
    add("images", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER", help="the images")
    add("--output", type=Path, required=True, metavar="DIR", help="for the page and the heat maps")
    add("--label", metavar="CLASS", help="the class to explain; default: each image's own label")
    add("--nearest", default="3", metavar="K", help="training images to show (default: 3)")
    options.add_restore(parser)


def run(args: argparse.Namespace) -> None:
    from pib_jax.data.images import ImageError
    from pib_jax.data.readers.text import class_number
    from pib_jax.store.run_folder import RunFolder

    (folder := RunFolder(args.run)).require_finished()
    paths, labels = options.find_some_images(args.images), None
    if args.label is not None:
        labels = [class_number(args.label, folder.result()["classes"])] * len(paths)

    from pib_jax.analysis import explain

    nearest = Key(0, "", least=0, most=explain.MOST_NEAREST).check("--nearest", args.nearest)
    explain.check_request(args.output, len(paths))
    trained = options.open_run(args.run, args)
    if lack := trained.lacks():
        logger.warning("%s", lack)
    unreadable: list[ImageError] = []
    found = trained.predictor.explain(paths, lambda _, why: unreadable.append(why), labels, nearest)
    if found:
        print(explain.write(trained, found, args.output))
    options.refuse_unreadable(unreadable, len(paths))
