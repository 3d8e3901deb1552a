"""Repeat a run on all of its images, and score that by cross-validation.

The new run trains for as many epochs as the old one kept, which with five folds takes about seven
times the steps. It has its own score, calibration and limit for foreign images. Set any threshold
again. It keeps the old run's choice between the probe and tuning, which can flatter its score
slightly.

With `--cross_validate=0` it has no score or calibration, a threshold needs `--calibration` images,
and a tuned model has no limit for foreign images. A run that has already trained on every image is
only copied. One that kept the weights of `train.init_from` unchanged is refused.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run's work directory")
    add("--workdir", type=Path, required=True, metavar="DIR", help="for the new run")
    add(
        "--cross_validate",
        metavar="FOLDS",
        help="the number of folds (default: 5); 0 is five times as fast, and gives no score",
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
