"""Search settings, run the best over several seeds, and write the tables.

Any config key applies to all runs, and the `suite.*` keys say what varies. A suite may have up to
100,000 runs. Search runs have a seed of their own, and never score the test split. A tie goes to
the lower learning rate. With `recipe=release`, or with `train.learning_rate` set, no rate is
searched unless you set `suite.learning_rates`.

Under the `tuned` recipe, a task's first run makes the automatic choices and the others take them,
so all methods get the same budget. Each row is its own method on the whole backbone:
`train.keep_probe` and `train.use_clock` are off and `model.blocks` is 0, unless you set them.

The same command resumes, and so does `--workdir` alone. The folder remembers the plan and the
defaults of its first command. It never supplies code, so give `--extension` again, and any
`suite.slurm` that has commands. A failed run is recorded in its `failure.json`, the rest go on, and
the exit status is 1. The next command retries all that did not diverge.

A later command may add tasks, methods, seeds and grid values. Any other change is refused, and so
are changed data and an edited extension file. To drop something, delete `suite.json` and give the
command that you want; finished runs are found again.

`--dry_run` downloads and writes nothing. It estimates the hours from this machine's speed, or for
Slurm jobs with GPUs it forecasts them for H100s.
"""

import argparse
import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from pib_jax.commands import options
from pib_jax.errors import RunError, UserError

if TYPE_CHECKING:
    from pib_jax.suite.folder import SuiteFolder
    from pib_jax.suite.plan import Plan
    from pib_jax.suite.results import Results

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser, required=False)
    add = parser.add_argument
    add(
        "--workdir",
        type=Path,
        default="runs/suite",
        metavar="DIR",
        help="the suite's folder (default: %(default)s)",
    )
    add("--dry_run", action="store_true", help="list the runs and estimate the hours")
    add("--no_estimate", action="store_true", help="with --dry_run, leave out the hours")
    add("--tables_only", action="store_true", help="write the tables of what has finished")


def run(args: argparse.Namespace) -> None:
    from pib_jax.config.files import find_config, parse_overrides, read_command
    from pib_jax.data import catalog
    from pib_jax.data.benchmarks import preparation
    from pib_jax.engine import gpus, runtime
    from pib_jax.pipeline.data import other_tests
    from pib_jax.suite import sameness
    from pib_jax.suite.executors import Assignment, Executor
    from pib_jax.suite.folder import SuiteFolder
    from pib_jax.suite.planning import make_plan, presentation
    from pib_jax.suite.reuse import FinishedRuns

    folder = SuiteFolder(args.workdir)
    if args.tables_only:  # Of the stored plan, only the baseline, names and label may change.
        given = parse_overrides(args.overrides)
        changes = {"baseline": given.get("suite.baseline", ""), **presentation(given)}
        _tables(folder, folder.extended_by(dataclasses.replace(folder.plan(), **changes)))
        return
    bundled = folder.bundled()
    if args.config:
        command = read_command(args.config, args.overrides)
        given, bundled = command.settings(bundled), command.to_store(bundled)
    elif folder.started:
        given = folder.own_settings(parse_overrides(args.overrides))
    else:
        raise UserError("A new suite needs --config=FILE[:ARG], such as --config=vtab.")
    reusable = FinishedRuns(given.get("suite.reuse", ()))
    asked, executor = make_plan(folder.with_own_defaults(given)), Executor.from_settings(given)
    plan = folder.extended_by(asked)
    cells = folder.to_run(plan, asked)
    for task in asked.tasks.values():
        others = other_tests(plan.settings.get("data.other_tests", ()), task)
        for source in (task, *others.values()):
            catalog.locate(source, plan.settings.get("data.root", ""))
        unset = given.get("recipe", "paper") == "paper" and "data.augment" not in given
        if unset and Path(task, "train800.txt").is_file():
            logger.warning(
                "%s looks like a VTAB-1k task, but as a plain folder it does not get VTAB-1k's "
                "settings. For those, name it as vtab/TASK, and set data.root to the folder above.",
                task,
            )
    sameness.require_same_code(folder, plan)
    sameness.require_same_pixels(folder, plan, cells)
    if args.dry_run:
        from pib_jax.suite.estimate import dry_run

        for line in dry_run(folder, plan, cells, executor, reusable, not args.no_estimate):
            print(line)
        return
    executor.check()
    runtime.prepare_process(given.get("train.deterministic", False), not executor.in_this_process)
    if executor.in_this_process:
        gpus.require_if_asked()

    from pib_jax.suite.worker import Worker

    worker = Worker(folder, plan)
    worker.check(cells)
    folder.save(plan, given, bundled)
    worker.reuse(cells, reusable)
    folder.forget_failures(plan, cells)
    if gpus.slurm_gave_gpus():
        sources = dict.fromkeys(plan.tasks[c.task] for c in cells if folder.pending(plan, c))
        preparation.warn_of_idle_gpus(sources, plan.settings.get("data.root", ""))
    if not executor.in_this_process:
        worker.fetch(cells)
    open_cells, ended = [cell for cell in cells if folder.pending(plan, cell)], ""
    if executor.in_this_process:
        worker.work(open_cells)
    elif open_cells:
        del worker  # It holds the backbone.
        files = [*(args.extension or ()), *([find_config(args.config)] if args.config else ())]
        files = [path.absolute() for path in files]
        ended = executor.run(Assignment(folder.path.absolute(), open_cells, files))
    outcomes = [o for o in _tables(folder, plan).outcomes() if o.trial.cell in cells]
    if lost := [outcome for outcome in outcomes if not outcome.result]:
        failure = lost[0].failure
        cause = failure["message"].strip() if failure else ended or "Its process ended."
        raise RunError(
            f"{len(lost)} of {len(outcomes)} runs have no result; report.html lists them. The same "
            f"command retries all that did not diverge. The first is {lost[0].trial}: {cause}"
        )


def _tables(folder: "SuiteFolder", plan: "Plan") -> "Results":
    from pib_jax.suite import report, tables
    from pib_jax.suite.results import Results

    results = Results(folder, plan)
    report.write_all(results, folder.path)
    print(tables.as_text(results))
    logger.info("The tables are in %s; open report.html.", folder.path)
    return results
