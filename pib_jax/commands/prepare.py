"""Download and build benchmark data.

A task that fails does not stop the others, and the same command again redoes only that one. Files
that you fetch by hand go in `--manual_dir`, which also works for any file whose link is dead.

A download that breaks, or is silent for `$HF_HUB_DOWNLOAD_TIMEOUT` (10) seconds, resumes from
`ROOT/downloads/NAME/*.partial`, even after a kill. A file is used only once its checksum is right.
If EuroSAT's own host fails, the same archive comes from `torchgeo/eurosat` on the Hugging Face Hub.
A `tfds:NAME` with several configs, without checksums or on Google Drive is fetched by TFDS itself,
and cannot resume.

`--copy_to` writes only the images that a task uses, as `vtab-eurosat.pib.zip` and so on. A copy has
the fingerprint of its original.
"""

import argparse
import sys
from pathlib import Path

from pib_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="+",
        metavar="TASK_OR_BENCHMARK",
        help="a benchmark (vtab, fgvc or hta), a task such as vtab/dtd, or tfds:NAME",
    )
    parser.add_argument(
        "--root",
        default="",
        help="where the data goes (data.root; default: $TFDS_DATA_DIR or ~/tensorflow_datasets)",
    )
    parser.add_argument(
        "--manual_dir", type=Path, help="files fetched by hand (default: ROOT/downloads/manual)"
    )
    parser.add_argument(
        "--copy_to",
        type=Path,
        metavar="DIR",
        help="also write each task as one lossless file; DIR then serves as data.root elsewhere",
    )
    parser.add_argument("--dry_run", action="store_true", help="only say what would be fetched")


def run(args: argparse.Namespace) -> None:
    from pib_jax.data.benchmarks import preparation
    from pib_jax.data.readers.tfds import data_dir

    sources, folder = preparation.expand(args.names), data_dir(args.root)
    if args.copy_to:
        preparation.check_copyable(sources)
    print(preparation.plan(sources, folder, args.manual_dir), flush=True)
    if args.dry_run:
        return
    failed = []
    for source in sources:
        try:
            outcome = preparation.prepare(source, folder, args.manual_dir, args.copy_to)
        except (UserError, OSError) as error:
            print(error, file=sys.stderr)
            outcome = "FAILED"
            failed.append(source)
        print(f"{source}: {outcome}", flush=True)
    if failed:
        raise UserError(
            f"{len(failed)} of {len(sources)} task(s) failed: {', '.join(failed)}. "
            "Follow the advice above and run the same command again; finished tasks are kept."
        )
