"""Say how a data set is read, and what is wrong with it.

Every file is either used or counted under a reason. Training runs the same checks first, apart from
`--deep`. The exit status is 2 if an image is unreadable.

The check warns if one picture has two labels or lies in two splits; if a file's format or size
alone gives its label away; if most images are nearly black; if frames or bands are dropped; if a
twentieth of the images have very different proportions; and if a class has fewer than five training
images.

`--output` writes `images.csv`, with the `path`, `label`, `split`, `group` and `fold` that a run
would use. An image that is left out has its reason under `left_out`. You can correct this table and
give it as the data: its column `root` leads to the images.

`--deep` also embeds every image, and ranks the labels by how strongly a cross-validated linear
discriminant disputes them (confident learning). It writes `report.html` with pictures,
`suspects.csv` (`path`, `label`, `suggested`, their two probabilities and `split`) and
`duplicates.csv` (`path`, `group`, `split` and `label`). It judges the labels of classes and grades
only.
"""

import argparse
from pathlib import Path

from pib_jax.commands import options
from pib_jax.config.build import build_config, flatten
from pib_jax.config.keys import KEYS
from pib_jax.data import reading
from pib_jax.errors import UserError

_IMAGES = "images.csv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="PATH",
        help="class folders, a table, list files, a task such as vtab/dtd, or tfds:NAME",
    )
    parser.add_argument("--root", default="", help="where benchmark data lies (data.root)")
    parser.add_argument("--split_seed", type=int, default=0, help="the seed of a drawn split")
    parser.add_argument(
        "--val_fraction", type=float, help="the share of validation images (default: as a run)"
    )
    parser.add_argument(
        "--test_fraction", type=float, help="the share of test images (default: as a run)"
    )
    parser.add_argument(
        "--cross_validate", metavar="FOLDS", help="the number of folds (default: as a run)"
    )
    parser.add_argument(
        "--workers", type=int, default=0, help="decoding threads (default: one per core)"
    )
    parser.add_argument("--all", action="store_true", help="list every duplicate and file left out")
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="for images.csv, and the files of --deep"
    )
    options.add_reading(parser, (*reading.KEYS, "target"))
    deep = parser.add_argument_group("near-copies and wrong labels")
    deep.add_argument(
        "--deep", action="store_true", help="also look for wrong labels, with a backbone"
    )
    deep.add_argument("--backbone", default="dinov2_s14", help="for --deep (default: %(default)s)")
    deep.add_argument("--image_size", help="for --deep (default: 112 for DINOv2, or else 224)")


def run(args: argparse.Namespace) -> None:
    from pib_jax import outputs
    from pib_jax.data import catalog
    from pib_jax.data.benchmarks.tasks import canonical_source
    from pib_jax.data.checks import report
    from pib_jax.data.inspection import inspect_listing
    from pib_jax.data.splits import SplitRule
    from pib_jax.pages.text import write_csv
    from pib_jax.pipeline.data import usual_share
    from pib_jax.targets import form_of

    if args.output:
        outputs.check(args.output, _IMAGES)
    elif args.deep:
        raise UserError("--deep needs --output=DIR, for its page and its tables.")
    size = args.image_size and KEYS["data.image_size"].check("--image_size", args.image_size)
    keys = options.reading_settings(args)
    form = form_of(keys.pop("data.target", "auto"))
    how = reading.Reading(**{k.removeprefix("data."): one for k, one in keys.items()}, form=form)
    listing = catalog.read_listing(args.source, args.root, reading=how)
    given = args.val_fraction, args.test_fraction
    share = usual_share(canonical_source(args.source), listing)
    asked = {
        "val_fraction": given[0],
        "test_fraction": given[1],
        "cross_validate": args.cross_validate,
    }
    as_run = flatten({"recipe": "tuned", "data": {"source": args.source, **asked}})
    folds = build_config(as_run).data.cross_validate
    share *= not folds
    rule = SplitRule(args.split_seed, *(share if f is None else f for f in given))
    if args.deep:
        from pib_jax.engine import runtime

        runtime.prepare_process()

        from pib_jax.analysis.audit import audit

        found, more = audit(listing, rule, folds, args.output, args.backbone, size, args.workers)
    else:
        found, more = (
            inspect_listing(listing, rule, workers=args.workers, fresh=True, folds=folds),
            [],
        )
    if args.output:
        write_csv(
            args.output / _IMAGES, report.IMAGE_COLUMNS, report.image_rows(found, args.output)
        )
    print(report.describe(found, None if args.all else 20, more))
    if found.unreadable:
        raise UserError(
            f"{len(found.unreadable):,} image(s) cannot be read, such as {found.unreadable[0]}. "
            "Repair or remove them, or train with data.skip_unreadable=True."
        )
