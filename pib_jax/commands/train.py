"""Train a model. The same command again resumes it.

A resumed run ends with the same batches, logs and weights as an unbroken one. On a GPU, that holds
to the last bit only with `train.deterministic=True`. For a finished run, the command checks that
the data is unchanged and prints the summary again.

A run saves every `train.save_seconds`, and after Ctrl-C, SIGTERM or Slurm's pre-emption. A second
Ctrl-C stops it at once. After an error, or a loss that is not finite, it keeps the last whole
epoch. A kill during a save leaves the previous checkpoint whole.
"""

import argparse
import json
import logging
import time
from pathlib import Path

from pib_jax.commands import options
from pib_jax.errors import UserError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        "--workdir",
        type=Path,
        metavar="DIR",
        help="the run's folder (default: a new one under runs/)",
    )
    parser.add_argument("--show_config", action="store_true", help="print the settings, and stop")
    hosts = parser.add_argument_group("several hosts (start one process on each)")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--processes", type=int, default=1, help="the number of hosts")
    hosts.add_argument("--process_id", type=int, default=0, help="this host's number, from 0")


def run(args: argparse.Namespace) -> None:
    began = time.perf_counter()
    from pib_jax.data import catalog
    from pib_jax.data.benchmarks import preparation
    from pib_jax.engine import gpus, runtime
    from pib_jax.evaluation.summary import summarise
    from pib_jax.pipeline.request import finished_result, open_request, read_command

    request = open_request(read_command(args.config, args.overrides), args.workdir)
    config, folder, given = request.config, request.folder, request.given
    if args.show_config:
        print(json.dumps(config.to_dict(), indent=2))
        if config.auto and not folder.started:
            logger.info("The keys that `auto` lists are null here. The run chooses them.")
        return
    if (
        config.model.prompts == "none"
        and given.get("model.prompt_length")
        and "model.prompts" not in given
    ):
        logger.info("%s has no prompts; --config.model.prompts=deep adds them.", config.method)
    if result := finished_result(request):
        logger.info("This run is finished. To train again, choose another --workdir.")
        print(summarise(result, folder.path))
        return
    catalog.locate(config.data.source, config.data.root)
    gpus.require_plugin_in_allocation()
    runtime.prepare_process(config.train.deterministic)
    if args.coordinator:
        runtime.join_hosts(args.coordinator, args.processes, args.process_id)
    elif args.processes != 1:
        raise UserError("--processes needs --coordinator=HOST:PORT.")
    gpus.require_if_asked()
    if gpus.slurm_gave_gpus():
        preparation.warn_of_idle_gpus([config.data.source], config.data.root)
    if args.process_id:
        logging.getLogger("pib_jax").setLevel(logging.WARNING)

    from pib_jax.pipeline.run import train

    result = train(request, began=began).result
    if not args.process_id:
        print(summarise(result, folder.path))
