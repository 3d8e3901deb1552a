"""Score two runs on the images that neither has learnt from."""

import argparse
import json
import logging
from pathlib import Path

from pib_jax.commands import options
from pib_jax.data.reading import COLUMN_KEYS

logger = logging.getLogger(__name__)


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
    from pib_jax.analysis.compare import compare

    if args.output:
        compare_page.check_output(args.output)
    first, second = (options.open_run(path, args) for path in args.runs)
    comparison = compare(first, second, args.data)
    record = comparison.record()
    print(json.dumps(record) if args.json else compare_page.as_text(record))
    if args.output:
        logger.info("Wrote %s.", compare_page.write(comparison, record, args.output))
