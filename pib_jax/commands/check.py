"""Read a data set fully, and say what is in it and what is wrong with it.

The exit status is 2 if an image is unreadable, and otherwise 0.
"""

import argparse

from pib_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="PATH",
        help="class folders, a CSV manifest, list files, a task such as vtab/dtd, or tfds:NAME",
    )
    parser.add_argument("--root", default="", help="where benchmark data lies (data.root)")
    parser.add_argument("--split-seed", type=int, default=0, help="as data.split_seed")
    parser.add_argument("--val-fraction", type=float, help="default: as --config=folder chooses")
    parser.add_argument("--test-fraction", type=float, help="likewise")
    parser.add_argument("--workers", type=int, default=0, help="decoders (default: one per core)")
    parser.add_argument("--all", action="store_true", help="list every duplicate and tiny class")


def run(args: argparse.Namespace) -> int:
    from pib_jax.data import catalog, report
    from pib_jax.data.inspection import inspect_listing
    from pib_jax.data.splits import SplitRule, held_out_share

    listing = catalog.read_listing(args.source, args.root)
    given = args.val_fraction, args.test_fraction
    rule = SplitRule(args.split_seed, *(held_out_share(listing) if f is None else f for f in given))
    found = inspect_listing(listing, rule, workers=args.workers, fresh=True)
    print(report.describe(found, None if args.all else 20))
    if found.unreadable:
        name, cause = next(iter(found.unreadable.items()))
        raise UserError(
            f"{len(found.unreadable):,} image(s) cannot be read, such as {name}: {cause}. "
            "Repair or remove them, or train with data.skip_unreadable=True."
        )
    return 0
