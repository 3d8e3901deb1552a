"""Pick the images to label next, and write a page to label them on.

It prefers images that the model doubts and that resemble many others, above all those of rare
classes (greedy transductive design, Yu et al., 2006). It skips labelled images and copies, and
picks at most 1,000, from a weighted draw of 3,000.

The folder gets `to_label.html` and `to_label.csv`, whose `model_guess` is the likeliest class,
whatever threshold the run has. The run's own labels go in `labelled.csv`, and those of its images
that only trained and were never scored in `hard_cases.csv`.

Once the new labels are in, train on that folder. An image without a label is left out, and a new
name adds a class. The new images only train, since hard cases would bias a score.
"""

import argparse
from pathlib import Path

from pib_jax.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's work directory")
    add("images", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER", help="the unlabelled images")
    add("--count", default="50", metavar="N", help="how many images to pick (default: 50)")
    add("--output", type=Path, required=True, metavar="DIR", help="for the page and its tables")
    options.add_restore(parser)


def run(args: argparse.Namespace) -> None:
    from pib_jax.data.images import ImageError
    from pib_jax.store.run_folder import RunFolder

    RunFolder(args.run).require_finished()
    paths = options.find_some_images(args.images)

    from pib_jax.analysis import suggest

    count = suggest.check_request(args.count, args.output, paths)
    trained = options.open_run(args.run, args)
    unreadable: list[ImageError] = []
    found = suggest.suggest(trained, paths, count, lambda _, why: unreadable.append(why))
    print(suggest.write(trained, found, args.output))
    options.refuse_unreadable(unreadable, len(paths))
