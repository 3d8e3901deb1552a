"""Your own images: `--config=folder:PATH`, for class folders, a table or list files."""

from ml_collections import ConfigDict

from pib_jax.config import default_config


def get_config(path: str) -> ConfigDict:
    config = default_config()
    config.data.source = path
    config.recipe = "tuned"  # It chooses the split, backbone, image size, batch and steps.
    return config
