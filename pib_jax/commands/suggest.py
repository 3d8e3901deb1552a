"""Pick the unlabelled images that would teach a run most, with a page to label them on."""

import argparse
from pathlib import Path

from pib_jax.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's work directory")
    add("images", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER")
    add("--count", default="50", metavar="N", help="how many images to pick (default: 50)")
    add("--output", type=Path, required=True, metavar="DIR")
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
