"""Score two runs on the same images, and test the difference.

An image that either run trained or validated on is left out, with its near-copies and its group. A
run that cross-validated answers for its own images with their stored predictions.

The paired test covers the classes that both runs know, since a new class would make any later run
look better. A second test lets both runs name only those classes. `--output` writes
`comparison.html` and `changes.csv`.
"""

import argparse
import json
from pathlib import Path

from pib_jax.commands import options
from pib_jax.data.reading import COLUMN_KEYS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs=2, metavar="RUN", help="the earlier run, and the later")
    add("--data", metavar="PATH", help="labelled images; default: the second run's data")
    add("--output", type=Path, metavar="DIR", help="also write a page, and every changed label")
    add("--json", action="store_true", help="print the result as JSON")
    options.add_reading(parser, (*COLUMN_KEYS, "group", "exclude"))
    options.add_restore(parser)


def run(args: argparse.Namespace) -> None:
    from pib_jax.data import catalog
    from pib_jax.store.run_folder import RunFolder

    for path in args.runs:
        RunFolder(path).require_finished()
    if args.data:
        catalog.locate(args.data)

    from pib_jax.analysis import compare_page
    from pib_jax.analysis.comparing import compare
    from pib_jax.analysis.pairing import pair

    if args.output:
        compare_page.check_output(args.output)
    first, second = (options.open_run(path, args) for path in args.runs)
    record, text = compare(pair(first, second, args.data), args.output)
    print(json.dumps(record) if args.json else text)
