"""A refit: a finished run, repeated on all of its images, with that run's calibration."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import flatten
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.data.dataset import Subset
from pib_jax.errors import UserError
from pib_jax.evaluation.probe import choose_probe
from pib_jax.pipeline.request import run_config
from pib_jax.store.result import Refit
from pib_jax.store.run_folder import LOCATIONS, RunFolder, defining
from pib_jax.train.loop import Job


def settings_for(source: RunFolder) -> Settings:
    """The source's own, and as many epochs as it kept."""
    source.require_finished()
    result, old = source.result(), source.settings()
    if result["val_accuracy"] is None:
        raise UserError(
            f"{source.path} had no validation images, so it has no calibration to keep."
        )
    if old["data.shots"]:
        raise UserError(f"{source.path} has data.shots, so its calibration would not fit a refit.")
    settings = old | {"auto": (), "data.folds": 0, "train.select": "last", "train.probe": False}
    settings["train.refit_of"] = str(source.path.absolute())
    settings["train.devices"] = KEYS["train.devices"].default
    images = result["data"]["images"]  # As many passes over more images take more steps.
    more = sum(images.get(split, 0) for split in ("train", "val", "test")) / images["train"]
    settings["train.steps"] = round(old["train.steps"] * more)
    if source.kept_probe():
        settings["train.probe_only"] = True
    elif (kept := result["selected_epoch"]) < result["epochs"]:
        settings |= {"train.epochs": max(kept, 1), "train.steps": 0, "train.shorten_to": 1.0}
        settings["train.solve_head"] = False  # That came after the epoch that it kept.
        settings |= {} if kept else {"train.learning_rate": 0.0}  # It kept its starting weights.
    return settings


def check_settings(config: ConfigDict) -> None:
    """A temperature and thresholds hold only for the same training."""
    if config.train.refit_of:
        wanted = defining(flatten(run_config(settings_for(RunFolder(config.train.refit_of)))))
        for name in wanted.keys() - LOCATIONS:
            if config[name] != wanted[name]:
                raise UserError(
                    f"A refit repeats its run, but {name} differs. Use `pib refit RUN`, and leave "
                    "train.refit_of out."
                )


def with_same_probe(config: ConfigDict, job: Job) -> Job:
    """A probe's penalty sets the scale of its logits, so it is chosen on the source's split."""
    if not (config.train.refit_of and config.train.probe_only):
        return job
    sizes = RunFolder(config.train.refit_of).result()["data"]["images"]
    rows = np.split(np.arange(sizes["train"] + sizes["val"]), [sizes["train"]])
    bare, blank = job.engine.bare()
    train, val = (
        bare.predict_all(blank, job.loading.batches(Subset(job.feed.source, part), "Linear probe"))
        for part in rows
    )
    c, _ = choose_probe(train, val, job.start.balanced)
    return dataclasses.replace(job, start=job.start._replace(probe_c=(c,)))


def describe(source: RunFolder) -> Refit:
    result = source.result()
    return Refit(
        run=str(source.path),
        test_accuracy=result["test_accuracy"],
        test_images=result["test_images"],
    )
