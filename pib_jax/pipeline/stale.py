"""Whether a finished run's backbone and other test sets are still those that it reports on."""

import json
import logging

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import updated
from pib_jax.data import cache, catalog
from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.errors import UserError
from pib_jax.models.weights import locate
from pib_jax.models.weights.checkpoint import CheckpointFiles
from pib_jax.pipeline.data import open_data, other_tests
from pib_jax.store.result import Result
from pib_jax.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


def local_fingerprint(config: ConfigDict) -> str | None:
    """Of a backbone that is given by its path. It takes JAX only once for the same files."""
    name, heads = config.model.backbone, config.model.heads

    def load() -> np.ndarray:
        from pib_jax.models.backbone import load_backbone

        return np.array(load_backbone(name, heads).fingerprint)

    if not locate.is_path(name):
        return None
    files = CheckpointFiles.at(locate.locate(name))
    stamps = [*map(cache.file_stamp, files.weights), files.config, heads]
    return str(cache.cached(f"backbone|{json.dumps(stamps)}", load))


def require_same_backbone(config: ConfigDict, folder: RunFolder, result: Result) -> None:
    if local_fingerprint(config) not in (None, result["backbone"]["fingerprint"]):
        raise folder.another_run("the weights of model.backbone, which have been replaced")


def require_same_other_tests(config: ConfigDict, folder: RunFolder, result: Result) -> None:
    scored = result.get("other_tests", {})
    for name, source in other_tests([*scored], config.data.source).items():
        if source in TASKS or source in catalog.BUILT_IN or source.startswith(catalog.TFDS_PREFIX):
            continue
        if not catalog.source_path(source).exists():
            logger.warning("%s is not here, so whether it has changed was not checked.", source)
            continue
        other = updated(config, {"data.source": source, "data.target": result["target"]})
        now = open_data(other, classes=result["classes"])
        if now.fingerprint != scored[name]["fingerprint"]:
            raise UserError(
                f"data.other_tests: {source} has changed since {folder.path} was scored on it. "
                "Give it to `pib evaluate` as --data; or delete the run's result.json and repeat "
                "this command, which only scores the saved weights."
            )
