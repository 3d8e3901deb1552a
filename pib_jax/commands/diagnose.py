"""Measure what each layer of finished runs keeps and drops, and write a report.

Runs that differ only in their seed become one line with a band, and the bare backbone is the
reference. Suites are grouped by method, backbone and VTAB group. Those under different protocols
are never averaged together.

The statistics are streamed, so memory does not grow with the number of images. No score depends on
`--batch_size` or on the number of devices. A run that cross-validated and has no test split is
measured on training images.
"""

import argparse
import dataclasses
import logging
from pathlib import Path

from pib_jax.config.keys import KEYS
from pib_jax.errors import UserError
from pib_jax.pages.names import shown_paths

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="runs on the same data, or suites")
    add(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="for the report, tables and figures",
    )
    add("--split", choices=("train", "val", "test"), help="default: test, if the runs scored it")
    add("--images", metavar="N", help="a seeded sample of that split (default: all of it)")
    add("--train_images", metavar="N", help="the most images for the class means (default: 5000)")
    add("--robustness_images", metavar="N", help="the images to corrupt; 0 is off (default: 256)")
    add("--layers", metavar="1,4,8", help="the blocks of the attention figures (default: four)")
    add("--labels", metavar="TEXT", help="names for the figures, as 'vpt=VPT; pib_routed=Ours'")
    add("--seed", help="the seed of the sample and the corruptions (default: 0)")
    add("--batch_size", metavar="N", help="changes memory and speed only (default: 32)")
    add("--devices", metavar="N", help="how many to use (default: all)")
    add(
        "--precision",
        choices=KEYS["train.precision"].choices,
        help="the precision to compute in (default: float32)",
    )
    add("--backbone", metavar="PATH", help="the runs' backbone, if it has moved")
    add("--data", metavar="PATH", help="the runs' data, if it has moved")
    add("--root", metavar="DIR", help="where benchmark data lies, if it has moved")


def run(args: argparse.Namespace) -> None:
    from pib_jax.analysis import subjects
    from pib_jax.analysis.options import Options
    from pib_jax.engine import runtime
    from pib_jax.suite.folder import SuiteFolder

    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Options)}
    options = Options(**{name: value for name, value in given.items() if value is not None})
    suites = [path for path in args.runs if SuiteFolder(path).started]
    if suites and len(suites) < len(args.runs):
        raise UserError(f"{suites[0]} is a suite. Give suites or single runs, not both.")
    chosen = subjects.from_suite(_final_runs(suites)) if suites else subjects.from_runs(args.runs)
    options.check_output(args.output)
    runtime.prepare_process()

    from pib_jax.analysis.diagnose import diagnose

    print(diagnose(chosen, args.output, options))


def _final_runs(paths: list[Path]) -> list[tuple[Path, str, str, str]]:
    """Of the tasks that every method has finished, so that the curves average the same runs."""
    from pib_jax.suite.folder import SuiteFolder
    from pib_jax.suite.results import Results

    found, protocols = [], set()
    for folder in map(SuiteFolder, paths):
        results = Results(folder, plan := folder.plan())
        protocols.add((plan.protocol, plan.keeps_last))
        for task in plan.tasks:
            done = [run for cell in plan.cells([task]) for run in results.finished(cell)]
            if len(done) < len(plan.columns) * len(plan.seeds):
                logger.warning("Leaving out %s, where some final runs have no result.", task)
                continue
            found += [(folder, trial, result, results.baseline) for trial, result in done]
    # Suites on other backbones or tasks share their series, under one protocol. Otherwise the
    # folder tells them apart.
    places = [
        (r["backbone"]["fingerprint"], r["image_size"], t.cell, t.seed) for _, t, r, _ in found
    ]
    names = dict(zip((SuiteFolder(path).path for path in paths), shown_paths(paths), strict=True))
    clash, runs = len(set(places)) < len(places) or len(protocols) > 1, []
    for folder, trial, _, baseline in found:
        columns = trial.cell.column, trial.cell.column._replace(method=baseline)
        name, base = (f"{names[folder.path]}: " * clash + column.name for column in columns)
        runs.append((folder.run(trial).path, trial.cell.task, name, base))
    if not runs:
        raise UserError(f"{paths[0]} has no finished task. Repeat its command to resume it.")
    return runs
