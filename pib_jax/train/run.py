"""One run from end to end: checks, training, the test score and `result.json`."""

import contextlib
import importlib.metadata
import logging
import os
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import pib_jax
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.errors import RunError, UserError
from pib_jax.models.backbone import Backbone, load_backbone
from pib_jax.storage import atomic_path
from pib_jax.train import assemble, auto, baseline, loop, verdict
from pib_jax.train.devices import (
    Devices,
    all_hosts_or_none,
    is_primary,
    require_same_on_all_hosts,
    true_on_all_hosts,
)
from pib_jax.train.feed import TrainFeed
from pib_jax.train.run_folder import RUN_FORMAT, RunFolder, defining
from pib_jax.train.runtime import peak_host_memory_mb

logger = logging.getLogger(__name__)


def train(
    config: ConfigDict,
    workdir: Path | str,
    *,
    data: Dataset | Listing | None = None,
    backbone: Backbone | None = None,
) -> dict[str, Any]:
    """Starts or resumes the run, and returns its result. A finished run is only read.

    `data` and `backbone` spare loading what the config names, where the caller has them.
    """
    began, folder = time.perf_counter(), RunFolder(workdir)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(folder.unlock)
        with all_hosts_or_none():
            devices = Devices.choose(config.train.devices)
            assemble.check_early(config, devices)
            if not folder.differences(config) and folder.finished:
                return folder.read("result.json")
            if folder.started and is_primary():
                folder.lock()
            # What does not fit the backbone is refused before the data is fetched or read.
            if "model.backbone" not in config.auto:
                backbone = backbone or load_backbone(config.model.backbone, config.model.heads)
                assemble.check_fit(config, backbone, devices)
            config, dataset = auto.settle(config, folder, data)
            if config.auto:
                logger.info("%s", auto.describe(config, dataset))
            backbone = backbone or load_backbone(config.model.backbone, config.model.heads)
            job = make_job(config, dataset, backbone, devices)
            inputs = _describe_inputs(job, dataset)
            if is_primary():
                folder.claim(config, inputs, dataset.split_record)
                _record_seen(folder, dataset)
        identity = [dataset.fingerprint, backbone.fingerprint, _precision(job), defining(config)]
        require_same_on_all_hosts(identity, "data, backbone, precision or settings")
        devices.connect()
        job = _with_the_hosts_attention(job, dataset)
        if folder.finished:
            return folder.read("result.json")
        _introduce(job, dataset, folder)
        with explain_out_of_memory():
            probe = _before_tuning(job, dataset, folder)
            outcome = loop.fit(job, folder)
            # A caller that holds the data will score it again, so its pixels are worth keeping.
            scored, headline = verdict.score(job, dataset, outcome, keep=dataset is data)
        result = scored | _describe_run(job, outcome, began) | inputs
        result["probe"] = probe and headline and baseline.against_probe(probe, headline)
        if is_primary():
            if config.train.report and headline:
                split = str(baseline.judged_on(job, dataset))
                verdict.write_page(folder, result, headline, dataset, split)
            folder.write("result.json", result)
        return {"format_version": RUN_FORMAT, **result}


def make_job(
    config: ConfigDict, dataset: Dataset, backbone: Backbone, devices: Devices
) -> loop.Job:
    """Everything that can be refused is refused here, before anything compiles."""
    split = config.data.train_split
    if split not in dataset.splits:
        raise UserError(f"{dataset.name} has no {split} split. Use data.train_split=train.")
    if len(dataset.classes) < 2:
        raise UserError(f"{dataset.name} has only the class {dataset.classes[0]!r}; it takes two.")
    source, val = dataset.splits[split], dataset.splits.get("val") if split == "train" else None
    engine = assemble.build_engine(config, backbone, len(dataset.classes), devices)
    spec, feed = assemble.build_step_spec(config, engine.model), TrainFeed(config, engine, source)
    hyper = assemble.build_hyper(config, spec, config.train.epochs * feed.steps_per_epoch)
    return loop.Job(config, engine, spec, hyper, feed, source, val)


def _with_the_hosts_attention(job: loop.Job, dataset: Dataset) -> loop.Job:
    """Every host must run the same program, so one that cannot use cuDNN decides for all."""
    fused = job.engine.model.tuning.attention == "cudnn"
    if true_on_all_hosts(fused) == fused:
        return job
    logger.warning("Using XLA's slower attention, because another host does.")
    config = assemble.without_cudnn(job.config)
    return make_job(config, dataset, job.engine.backbone, job.engine.devices)


@contextlib.contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise RunError(
            "The device ran out of memory. Add --config.train.remat=True, which recomputes "
            "activations and gives the same result, or lower train.batch_size in a new --workdir."
        ) from None


def peak_memory_mb(devices: Devices) -> int:
    """On an accelerator, its own peak; on a CPU, this process's."""
    if statistics := devices.local[0].memory_stats():
        return int(statistics["peak_bytes_in_use"]) >> 20
    return peak_host_memory_mb()


def describe_machine(devices: Devices) -> dict[str, Any]:
    packages = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "pillow")
    return {
        "versions": {
            "pib_jax": pib_jax.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in packages},
        },
        "hardware": {
            "platform": devices.platform,
            "device": devices.name,
            "hosts": jax.process_count(),
            "cpu_cores": os.cpu_count(),
        },
    }


def _describe_inputs(job: loop.Job, dataset: Dataset) -> dict[str, Any]:
    model, backbone = job.engine.model, job.engine.backbone
    return {
        "classes": list(dataset.classes),
        "data": {
            "name": dataset.name,
            "variant": dataset.variant,
            "official": dataset.official,
            "fingerprint": dataset.fingerprint,
            "images": {name: len(split) for name, split in dataset.splits.items()},
        },
        "backbone": {
            "name": job.config.model.backbone,
            "licence": backbone.licence,
            "fingerprint": backbone.fingerprint,
            "pixel_mean": list(model.pixel_mean),
            "pixel_std": list(model.pixel_std),
        },
    }


def _record_seen(folder: RunFolder, dataset: Dataset) -> None:
    seen = [digests for split, digests in dataset.contents.items() if split != "test"]
    if seen and not folder.seen.is_file():
        with atomic_path(folder.seen) as scratch, scratch.open("wb") as file:
            np.save(file, np.unique(np.concatenate(seen)))


def _introduce(job: loop.Job, dataset: Dataset, folder: RunFolder) -> None:
    config, devices = job.config, job.engine.devices
    logger.info(
        "%s on %s: %d training images, %d classes, %s at %d px, %s on %d x %s. Writing to %s.",
        *(config.method, dataset.name, len(job.train), len(dataset.classes)),
        *(config.model.backbone, config.data.image_size, _precision(job)),
        *(devices.count, devices.name, folder.path),
    )
    model, own = job.engine.model, job.engine.backbone.pixels
    if own not in (None, (model.pixel_mean, model.pixel_std)):
        logger.warning(
            "Pixels are scaled with mean and std %s, not the checkpoint's %s.",
            *((model.pixel_mean, model.pixel_std), own),
        )
    if dataset.variant.startswith("vtab-1k") and not config.data.source.startswith("vtab/"):
        logger.warning(
            "This looks like a VTAB-1k task, but as a plain folder it does not get VTAB-1k's "
            "settings. For those, use --config=vtab:TASK with data.root."
        )
    if job.val is None and config.train.select == "best":
        logger.warning("There is no validation split to choose by, so the last epoch is kept.")


def _precision(job: loop.Job) -> str:
    return np.dtype(job.engine.model.tuning.dtype).name


def _before_tuning(job: loop.Job, dataset: Dataset, folder: RunFolder) -> dict[str, Any] | None:
    """Says how long the run will take, and returns the linear probe's record if it has one."""
    # Hosts must do the same work, and only one of them writes the record.
    if jax.process_count() == 1 and (folder.path / "probe.json").is_file():
        return folder.read("probe.json")
    if job.config.auto:
        logger.info("%s", baseline.forecast(job, dataset))
    if not baseline.wants_probe(job, dataset):
        return None
    probe = baseline.run_probe(job, dataset)
    if is_primary():
        folder.write("probe.json", probe)
    return probe


def _describe_run(job: loop.Job, outcome: loop.Outcome, began: float) -> dict[str, Any]:
    config, devices, progress = job.config, job.engine.devices, outcome.progress
    sizes = {
        part: sum(leaf.size for leaf in jax.tree.leaves(tree))
        for part, tree in outcome.selected.items()
    }
    rate = progress.timed_images / progress.timed_seconds if progress.timed_images else None
    return {
        "method": config.method,
        "recipe": config.recipe,
        "seed": config.seed,
        "epochs": config.train.epochs,
        "learning_rate": config.train.learning_rate,
        "image_size": config.data.image_size,
        "trainable_parameters": sum(sizes.values()),
        "parameters_by_partition": sizes,
        "precision": _precision(job),
        "attention": job.engine.model.tuning.attention,
        "devices": devices.count,
        "resumed_from_step": outcome.resumed_from_step,
        "train_images_per_second": rate,
        "seconds": round(time.perf_counter() - began, 1),
        "peak_memory_mb": peak_memory_mb(devices),
        **describe_machine(devices),
    }
