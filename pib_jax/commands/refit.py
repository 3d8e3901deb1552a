"""Repeat a run on all of its images, and keep its calibration."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run's work directory")
    add("--workdir", type=Path, required=True, metavar="DIR", help="for the new run")
    add("--data", metavar="PATH", help="the run's data, if it has moved")
    add("--backbone", metavar="PATH", help="the run's backbone, if it has moved")


def run(args: argparse.Namespace) -> int:
    from pib_jax.engine import gpus, runtime
    from pib_jax.evaluation.summary import summarise
    from pib_jax.store.run_folder import RunFolder

    (source := RunFolder(args.run)).require_finished()
    runtime.prepare_process(source.settings()["train.deterministic"])

    from pib_jax.pipeline import refit
    from pib_jax.pipeline.request import finished_result, locate_run
    from pib_jax.pipeline.run import train

    moved = {"data.source": args.data, "model.backbone": args.backbone}
    given = refit.settings_for(source) | {name: path for name, path in moved.items() if path}
    config, folder = locate_run(given, args.workdir)
    if not (result := finished_result(config, folder)):
        gpus.require_if_asked()
        result = train(config, folder).result
    print(summarise(result, folder.path))
    return 0
