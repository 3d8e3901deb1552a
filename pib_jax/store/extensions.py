"""A run's copies of the extension files that it was trained with."""

import logging
from pathlib import Path

from pib_jax.config.extensions import SOURCES, sources_of
from pib_jax.config.presets import METHODS, Settings
from pib_jax.models.published import BACKBONES
from pib_jax.storage import atomic_path
from pib_jax.store.result import ExtensionRecord, Inputs

logger = logging.getLogger(__name__)


def keep_copies(run: Path, settings: Settings) -> dict[str, ExtensionRecord]:
    records = {}
    for name, source in sources_of(settings).items():
        copy = f"extensions/{source.sha256[:8]}/{source.path.name}"
        with atomic_path(run / copy) as scratch:
            scratch.write_bytes(source.content)
        records[name] = ExtensionRecord(copy=copy, sha256=source.sha256)
    return records


def edited(run: Path, inputs: Inputs) -> dict[Path, Path]:
    """Each loaded file that differs from the run's, and the run's own copy of it."""
    return {
        SOURCES[name].path: run / record["copy"]
        for name, record in inputs.get("extensions", {}).items()
        if name in SOURCES and SOURCES[name].sha256 != record["sha256"]
    }


def warn_if_edited(run: Path, inputs: Inputs) -> None:
    """Only a warning, since an edit may well leave the run's own part of the file alone."""
    for name in (inputs.get("extensions", {}).keys() - SOURCES.keys()) & {*METHODS, *BACKBONES}:
        copy = run / inputs["extensions"][name]["copy"]
        logger.warning("This run has a %s of its own, not ours. Give --extension=%s.", name, copy)
    for path, copy in edited(run, inputs).items():
        logger.warning(
            "%s differs from the file that this run was trained with, so its scores may differ "
            "too. The run's own copy is %s. To train with the new code, use a new --workdir.",
            *(path, copy),
        )
