"""Repeat a run on all of its images, and score that by cross-validation."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run's work directory")
    add("--workdir", type=Path, required=True, metavar="DIR", help="for the new run")
    add(
        "--cross_validate",
        metavar="FOLDS",
        help="default: 5; 0 takes a fifth of the time, and gives no score",
    )
    add("--data", metavar="PATH", help="the run's data, if it has moved")
    add("--backbone", metavar="PATH", help="the run's backbone, if it has moved")


def run(args: argparse.Namespace) -> None:
    from pib_jax.engine import gpus, runtime
    from pib_jax.evaluation.summary import summarise
    from pib_jax.pipeline.parents import copied_if_whole
    from pib_jax.store.run_folder import RunFolder

    (source := RunFolder(args.run)).require_finished()
    if not args.cross_validate and copied_if_whole(source, copy := RunFolder(args.workdir)):
        print(summarise(copy.result(), copy.path))
        return
    runtime.prepare_process(source.settings()["train.deterministic"])

    from pib_jax.config.files import Command
    from pib_jax.pipeline.request import finished_result, open_request
    from pib_jax.pipeline.run import train

    given = {"train.refit_of": args.run, "data.source": args.data, "model.backbone": args.backbone}
    given["data.cross_validate"] = args.cross_validate
    request = open_request(Command({k: one for k, one in given.items() if one}), args.workdir)
    if not (result := finished_result(request)):
        gpus.require_if_asked()
        result = train(request).result
    print(summarise(result, request.folder.path))
