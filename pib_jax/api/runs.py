"""From a caller's settings to a finished run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pib_jax.config.build import flatten, full_name
from pib_jax.config.files import Command
from pib_jax.config.presets import Settings
from pib_jax.data.dataset import Listing
from pib_jax.data.given import PathLike, given_path
from pib_jax.data.readers.arrays import IN_MEMORY, same_groups
from pib_jax.engine import gpus
from pib_jax.pipeline.request import finished_result, open_request
from pib_jax.pipeline.restore import TrainedRun, restore
from pib_jax.pipeline.run import train
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.tracking import Callback


def named_in_full(settings: Mapping[str, Any]) -> Settings:
    return {full_name(name): value for name, value in flatten(settings).items()}


def trained(
    given: Settings,
    workdir: PathLike | None,
    listing: Listing | None,
    callback: Callback | None = None,
) -> TrainedRun:
    request = open_request(Command(given), None if workdir is None else given_path(workdir))
    if listing is not None and request.moved:
        before = request.folder.settings()["data.source"]
        if before.startswith(IN_MEMORY) and not same_groups(before, request.config.data.source):
            raise request.folder.another_run("the groups of its images")
    # The model must survive a change of directory.
    request = dataclasses.replace(request, folder=RunFolder(request.folder.path.absolute()))
    if finished_result(request, listing):
        return restore(request.folder.path)
    gpus.require_if_asked()
    return train(request, listing, callback)
