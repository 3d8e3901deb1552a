"""pib_jax from Python: `fit`, `load` and `pretrained`.

A mistake in the input raises `pib_jax.UserError`. A run that fails for another known reason, such
as a loss that diverges, raises `pib_jax.RunError`.

The library leaves the process's environment and logging alone. Its messages appear after
`logging.basicConfig(level="INFO")`. It keeps compiled steps between processes only if you set
`JAX_COMPILATION_CACHE_DIR`, and it keeps Pillow's limit of 179 megapixels.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from pib_jax.api.model import Model, Prediction
from pib_jax.api.own_loop import pretrained
from pib_jax.api.runs import named_in_full, trained
from pib_jax.config.build import flatten
from pib_jax.data.given import Images, PathLike, given_path, require_paths, source_or_listing
from pib_jax.data.readers.arrays import source_name
from pib_jax.data.reading import NONE
from pib_jax.errors import UserError
from pib_jax.pipeline.restore import restore
from pib_jax.store.tracking import Callback

__all__ = ["Model", "Prediction", "fit", "load", "pretrained"]


def fit(
    data: PathLike | Images | tuple[Images, Sequence[Any]],
    labels: Sequence[Any] | np.ndarray | None = None,
    *,
    groups: Sequence[Any] | np.ndarray | None = None,
    workdir: PathLike | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Model:
    """Trains a model, as `pib --config=folder:DATA` does. The same call again resumes it.

    If the data has changed, a new run starts in a new folder; with a `workdir`, an error says what
    has changed. Images that are given in memory are not stored with the run.

    Args:
        data: Anything that `data.source` takes; or images, with their `labels`.
        labels: One for each image, in order. Names and integers are classes, which are named by
            their text. Floats are numbers to predict. Lists of names, or rows of 0, 1 and NaN, are
            several labels. The setting `target` overrules that.
        groups: A value for each image, such as its patient. Images that share one stay in one
            split. The setting `group` takes these too, or a column's name or a pattern.
        workdir: By default a folder under `runs/`, named for the data and the settings.
        callback: Is called after each epoch with its row of `metrics.jsonl`.
        settings: Config keys, by the end of their name (`epochs=5`) or in full, as
            `train={"epochs": 5}`.
    """
    if groups is not None and settings.get("group") is not None:
        raise UserError("`group` and `groups` mean the same. Give one of them.")
    groups = settings.pop("group", None) if groups is None else groups
    if isinstance(groups, str | os.PathLike):
        groups, settings["group"] = None, groups
    source, listing = source_or_listing(data, labels, groups)
    if listing is not None:
        source = source_name(listing)
    given = named_in_full(settings)
    if listing is not None and given.get("data.group") not in (None, "", NONE):
        require_paths(listing)
    given = {"recipe": "tuned", **given, "data.source": source or ""}
    return Model(trained(given, workdir, listing, callback), listing)


def load(run: PathLike, *, backbone: PathLike | None = None, precision: str | None = None) -> Model:
    """Opens a finished run. Models on the same backbone share one copy of its weights.

    Args:
        run: The run's folder.
        backbone: Where the run's backbone now lies, if it has moved.
        precision: `float32`, `bfloat16` or `auto`; by default the run's setting.
    """
    overrides = {"model.backbone": backbone, "train.precision": precision}
    return Model(restore(given_path(run).absolute(), flatten(overrides), one_device=True))
